"""Patched models with what wraps, copies, saves and loads a model."""

import copy
import functools
import io
import pickle

import accelerate
import peft
import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from cdm_samples import parametrize
from loading_routes import each_route
from parity import assert_all_close, gradients, unsettle
from patch_samples import (
    CDM,
    CONVEYER,
    FIELD,
    FIXTURES,
    TOKENS,
    assert_same_outcome,
    doubted,
    imported,
    only,
    outcome,
    text_of,
)
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from with_pytorch import data_parallel_replica

from slotfuse import patch, unpatch
from slotfuse.nn.fusion import can_capture
from slotfuse.patching import classes
from slotfuse.testing import assert_close

family, source, model = FIXTURES


def our_loss(model, tokens=TOKENS, **options):
    torch.manual_seed(1)
    return model(tokens, **{"targets": tokens} | options)


def operators(model):
    """Those of a forward pass, by name."""
    names = []

    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            names.append(str(operator))
            return operator(*args, **kwargs or {})

    with Listing(), torch.no_grad():
        our_loss(model)
    return names


@pytest.fixture
def accelerator(request):
    return accelerate.Accelerator(cpu=True, mixed_precision=request.param)


@pytest.mark.parametrize("accelerator", ["no", "bf16"], indirect=True)
@pytest.mark.parametrize("when", ["before prepare", "while prepared", "after unwrapping"])
def test_accelerate_leaves_nothing_behind(family, model, accelerator, when):
    expected, never_wrapped = outcome(family, model), copy.deepcopy(model)
    patch(never_wrapped)
    steps = {
        "before prepare": accelerator.prepare,
        "while prepared": lambda model: accelerator.unwrap_model(model, keep_fp32_wrapper=False),
        "after unwrapping": lambda model: model,
    }
    for name, step in steps.items():
        if name == when:
            assert not doubted(patch(model))
        model = step(model)
    assert operators(model) == operators(never_wrapped)
    assert can_capture(model) == can_capture(never_wrapped)
    unpatch(model)
    assert_same_outcome(outcome(family, model), expected)
    assert b"patching" not in pickle.dumps(model)


@only(CDM)
@pytest.mark.parametrize("accelerator", ["bf16"], indirect=True)
def test_the_mixed_precision_wrapper_follows_patch_and_unpatch(model, accelerator):
    """`unwrap_model` keeps this wrapper by default, and a deep copy shares it."""
    patched_first = copy.deepcopy(model)
    patch(patched_first)
    model, patched_first = map(accelerator.unwrap_model, accelerator.prepare(model, patched_first))
    expected, twin = CDM.loss(model), copy.deepcopy(model)
    assert not doubted(patch(model))
    assert operators(model) == operators(patched_first)
    assert model(TOKENS)[0].dtype == torch.float32
    for either in model, patched_first:
        unpatch(either)
    for either in model, patched_first, twin:
        assert torch.equal(CDM.loss(either), expected)


@pytest.mark.parametrize("patched_first", [False, True])
def test_accelerates_hooks_on_every_module(family, model, patched_first):
    expected, never_wrapped = outcome(family, model), copy.deepcopy(model)
    patch(never_wrapped)
    if patched_first:
        patch(model)
    for module in model.modules():
        add_hook_to_module(module, ModelHook())
    assert not doubted(patch(model))
    assert_close(our_loss(model), our_loss(never_wrapped))
    unpatch(model)
    assert_same_outcome(outcome(family, model), expected)
    patch(model)
    remove_hook_from_module(model, recurse=True)
    assert operators(model) == operators(never_wrapped)


def _in_a_closure(forward):
    return lambda *args, **kwargs: forward(*args, **kwargs)


def _in_a_default(forward):
    return lambda idx, call=forward, **kwargs: call(idx, **kwargs)


class _InAnObject:
    def __init__(self, forward):
        self.inner = forward

    def __call__(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


@only(CDM)
@pytest.mark.parametrize(
    "wrap",
    [
        _in_a_closure,
        _in_a_default,
        _InAnObject,
        functools.partial,
        torch.enable_grad(),
        functools.partial(torch.compile, backend="eager"),
    ],
    ids=["closure", "default", "object", "partial", "decorator", "compile"],
)
def test_a_wrapper_of_forward_follows_patch_and_unpatch(model, wrap):
    expected = CDM.loss(model)
    model.forward = wrap(model.forward)
    with torch.compiler.set_stance("force_eager"):
        assert not doubted(patch(model))
        assert our_loss(model).dim() == 0
        unpatch(model)
        assert torch.equal(CDM.loss(model), expected)


@only(CDM)
@pytest.mark.parametrize("bound", [True, False])
def test_a_wrapper_that_cannot_follow_is_refused_before_anything_changes(model, bound):
    def wrap_as_a_script_would():
        forward, first = (model.forward, ()) if bound else (type(model).forward, (model,))
        wrapper = "lambda *args, **kwargs: forward(*first, *args, **kwargs)"
        model.forward = eval(wrapper, {"forward": forward, "first": first})

    wrap_as_a_script_would()
    assert "replaced on the instance" in patch(model).left_alone[""]
    del model.forward
    patch(model)
    wrap_as_a_script_would()
    with pytest.raises(ValueError, match=r"the model has a wrapper .* in a global variable"):
        unpatch(model)
    assert our_loss(model).isfinite()


@pytest.mark.parametrize("patched_first", [False, True])
def test_peft(family, model, patched_first):
    targets = ["q_proj", "v_proj", "write_proj", "qkv", "w_up", "adapter_out.proj", "gate.proj"]
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)

    def adapted(model):
        torch.manual_seed(2)
        return peft.get_peft_model(model, copy.deepcopy(config))

    expected = outcome(family, adapted(copy.deepcopy(model)))
    if patched_first:
        patch(model)
    wrapped = adapted(model)
    assert not doubted(patch(wrapped))
    assert_same_outcome(outcome(family, wrapped), expected)
    merged = wrapped.merge_and_unload()
    assert operators(merged) == operators(family.ours_like(merged))
    unpatch(merged)
    assert_close(family.loss(merged), expected["loss"])


def test_a_replica_of_data_parallel(model):
    patch(model)
    replica = data_parallel_replica(model)
    assert_all_close(gradients(model, our_loss(replica)), gradients(model, our_loss(model)))


@pytest.mark.parametrize("patched_first", [False, True])
def test_distributed_data_parallel(family, model, group_of_one, patched_first):
    ours = family.ours_like(model)
    if patched_first:
        patch(model)
    wrapped = nn.parallel.DistributedDataParallel(model)
    assert not doubted(patch(wrapped))
    for _ in range(2):  # the second step raises if the first left a parameter without a gradient
        assert_same_outcome(gradients(model, our_loss(wrapped)), gradients(ours, our_loss(ours)))


@pytest.mark.parametrize("patched_first", [False, True])
def test_fully_shard(family, model, group_of_one, patched_first):
    ours, mesh, own_class = family.ours_like(model), init_device_mesh("cpu", (1,)), type(model)
    expected = gradients(ours, our_loss(ours))
    if patched_first:
        patch(model)
    for module in [*getattr(model, "blocks", ()), model]:
        scalars = {parameter for parameter in module.parameters() if parameter.dim() == 0}
        fully_shard(module, mesh=mesh, ignored_params=scalars)
    assert not doubted(patch(model))
    actual = gradients(model, our_loss(model))
    assert_same_outcome({n: x.full_tensor() if x.dim() else x for n, x in actual.items()}, expected)
    assert "" in unpatch(model)
    assert type(model).__bases__ == (FSDPModule, own_class)
    if family is not CONVEYER:  # whose original has no forward for FSDP to hook
        assert_close(family.loss(model), family.loss(ours))


@only(CONVEYER)
@pytest.mark.parametrize("patched_first", [False, True])
def test_a_parametrization_can_be_added_and_removed(model, patched_first):
    own_class = type(model.final_norm)
    if patched_first:
        patch(model)
    parametrize(model, "final_norm")
    expected = CONVEYER.loss(model)
    for change in patch, unpatch, patch:
        change(model)
        assert_close(CONVEYER.loss(model), expected)
    nn.utils.parametrize.remove_parametrizations(model.final_norm, "weight")
    assert "final_norm" in unpatch(model)
    assert type(model.final_norm) is own_class
    assert_close(CONVEYER.loss(model), expected)


def saved(model):
    file = io.BytesIO()
    torch.save(model, file)
    return io.BytesIO(file.getvalue())


def saved_and_loaded(model):
    file = saved(model)
    classes._MADE_HERE.clear()  # as in another process
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_patched_and_has_its_own_weights(family, model, duplicate):
    own_class, unpatched = type(model), outcome(family, model)
    patch(model)
    twin, expected = duplicate(model), our_loss(model)
    unsettle(model)
    assert type(twin) is type(model)
    assert len(list(twin.parameters())) == len(list(model.parameters()))
    assert torch.equal(our_loss(twin), expected)
    unpatch(twin)
    assert type(twin) is own_class
    assert_same_outcome(outcome(family, twin), unpatched)


@only(CDM)
def test_a_saved_model_does_not_hide_an_edit_made_since(source, tmp_path, monkeypatch):
    model = CDM.build(imported(text_of(source), tmp_path / "mine.py", monkeypatch))
    patch(model)
    file = saved(model)
    edited = imported(text_of(source, "F.silu(", "F.softplus("), tmp_path / "mine.py", monkeypatch)
    with pytest.warns(UserWarning, match="FFN is not the code that was patched"):
        loaded = torch.load(file, weights_only=False)
    assert_close(CDM.loss(loaded), CDM.loss(CDM.build(edited)))


def assert_is_the_saved_model(family, loaded, model):
    expected = outcome(family, model)
    assert_same_outcome(outcome(family, loaded), expected)
    assert loaded.to("cpu") is loaded  # which raises for a buffer that is still on the meta device
    unpatch(loaded)
    assert_same_outcome(outcome(family, loaded), expected)


@each_route
@pytest.mark.usefixtures("nan_filled_allocations")
def test_patch_and_then_load(family, source, model, load, tmp_path, request):
    def build():
        built = family.build(source)
        assert not doubted(patch(built))
        if "accelerate_dispatch" in request.node.name and family is not FIELD:
            built.tie()  # under init_empty_weights, the original's __init__ fails to
        return built

    patch(unsettle(model))
    assert_is_the_saved_model(family, load(build, model, tmp_path).train(), model)


def test_load_and_then_patch(family, source, model):
    with torch.device("meta"):
        empty = family.build(source)
    empty.load_state_dict(model.state_dict(keep_vars=True), assign=True)
    assert not doubted(patch(empty))
    assert_is_the_saved_model(family, empty, model)


@only(CONVEYER)
@pytest.mark.usefixtures("nan_filled_allocations")
def test_tables_that_a_loader_has_spoiled_are_reported(model):
    reason = patch(model.to_empty(device="cpu")).left_alone[""]
    assert "its tau_schedule holds other values" in reason


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_is_ignored_as_in_our_own_model(family, model, side):
    ours, mask = family.ours_like(model), torch.tensor([[1] * 7, [1] * 4 + [0] * 3])
    mask = mask if side == "right" else mask.flip(1)
    expected = gradients(ours, our_loss(ours, attention_mask=mask))
    patch(model)
    other_pads = TOKENS.masked_fill(mask == 0, 10)
    assert_all_close(gradients(model, our_loss(model, other_pads, attention_mask=mask)), expected)
