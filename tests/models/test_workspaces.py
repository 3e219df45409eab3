"""What outlives a call to `generate` is used again, is never stale, and is in no one's way."""

import copy
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
from parity import LoRA
from replaying import replaying
from serving_samples import MODELS, cdm, conveyer, logits_of, tokens
from torch import nn

from slotfuse.models import decoding
from slotfuse.nn import projections
from slotfuse.testing import assert_close


@pytest.fixture(params=[cdm, conveyer])
def build(request):
    return request.param


@pytest.fixture
def graphs(device):
    """Steps are replayed: on a GPU from real graphs."""
    if device.type == "cuda":
        yield
    else:
        with replaying():
            yield


def last_linear(model):
    *_, (name, layer) = (x for x in model.blocks[0].named_modules() if isinstance(x[1], nn.Linear))
    return f"blocks.0.{name}", layer


def fused_optimizer_step(model):
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    torch.optim.AdamW(model.parameters(), 0.1, fused=True).step()


def other_weights(model):
    names = dict(model.named_parameters(remove_duplicate=False))
    return {name: 0.7 * x if name in names else x for name, x in model.state_dict().items()}


def write_through_data(model):
    for parameter in model.parameters():
        parameter.data.mul_(-1.2)


def assign_data(model):
    for parameter in model.parameters():
        parameter.data = -1.2 * parameter.data


def change_eps(model):
    for module in model.modules():
        if isinstance(module, nn.RMSNorm):
            module.eps = 0.5


def add_adapter(model):
    name, layer = last_linear(model)
    model.set_submodule(name, LoRA(layer).to(layer.weight))


CHANGES = {
    "a fused optimizer": fused_optimizer_step,
    "load_state_dict": lambda model: model.load_state_dict(other_weights(model)),
    "assign=True": lambda model: model.load_state_dict(other_weights(model), assign=True),
    "a write through .data": write_through_data,
    "new .data": assign_data,
    "to": lambda model: model.to(torch.bfloat16).to(torch.float64),
    "a child's to": lambda model: model.blocks.to(torch.bfloat16).to(torch.float64),
    "a setting": change_eps,
    "a hook": lambda model: last_linear(model)[1].register_forward_hook(lambda _, x, y: -y),
    "an adapter": add_adapter,
    "fewer blocks": lambda model: model.blocks.pop(-1),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_kept_graph_is_never_stale(build, change, graphs, device):
    model, prompts = build().to(device), tokens(2, 2, device=device)
    before = logits_of(model, prompts, 3)
    change(model)
    after = logits_of(model, prompts, 3)
    decoding.release(model)
    assert_close(after, logits_of(model, prompts, 3), 1e-9)
    assert not torch.allclose(after, before)


def test_later_calls_capture_nothing_whatever_their_weights_prompts_and_options(build):
    model = build()
    with replaying() as counts:
        with torch.inference_mode():
            model.generate(tokens(2, 2), 3)
        write_through_data(model)
        model.generate(tokens(2, 9), 5, 0.5, top_p=0.5, end_token=[1], prompt_lengths=[9, 1])
        next(model.stream(tokens(2, 1), 9, 0, cache=model.new_cache(), seed=1))
        model.generate(tokens(2, 1), 2, logits_processor=lambda _, logits: -logits)
    assert counts.captures == 1


def test_a_change_of_autocast_is_followed(build, graphs, device):
    model, prompts = build().float().to(device), tokens(2, 2, device=device)
    wide = logits_of(model, prompts, 3)
    with torch.autocast(device.type, torch.bfloat16):
        narrow = logits_of(model, prompts, 3)
    assert torch.equal(narrow, narrow.bfloat16().float())
    assert_close(logits_of(model, prompts, 3), wide)


def test_the_autocast_that_accelerate_leaves_applies(build):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    model, prompts = build().float(), tokens(2, 2)
    with torch.autocast("cpu", torch.bfloat16):
        expected = logits_of(model, prompts, 3)
    try:
        accelerator = Accelerator(cpu=True, mixed_precision="bf16")
        model = accelerator.unwrap_model(accelerator.prepare(model))
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert torch.equal(logits_of(model, prompts, 3), expected)


def test_weights_that_were_nan_leave_nothing_behind(build, graphs, device):
    model, prompts = build().to(device), tokens(2, 5, device=device)
    good, expected = copy.deepcopy(model.state_dict()), logits_of(model, prompts[:, :1], 3)
    next(model.parameters()).data.fill_(torch.nan)
    model.generate(prompts, 4, logits_processor=lambda _, logits: logits.nan_to_num())
    model.load_state_dict(good)
    assert_close(logits_of(model, prompts[:, :1], 3), expected)


def test_copies_and_pickles_hold_none_of_it(build, graphs, device):
    model, prompts = build().to(device), tokens(2, 2, device=device)
    size, names = len(pickle.dumps(model)), list(model.state_dict())
    expected = model.generate(prompts, 4, 0)
    assert (len(pickle.dumps(model)), list(model.state_dict())) == (size, names)
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        write_through_data(model)
        assert torch.equal(twin.generate(prompts, 4, 0), expected)


@pytest.mark.parametrize("end", ["del", "to", "release"])
def test_it_is_freed_without_the_garbage_collector(build, graphs, device, end):
    model, prompts = build().to(device), tokens(2, 2, device=device)
    cache = model.new_cache()
    model.generate(prompts, 4)
    gc.disable()
    try:
        next(model.stream(prompts, 9, cache=cache))
        (kept,) = map(weakref.ref, decoding.workspace._idle[model])
        if end == "del":
            del model
        else:
            model.float() if end == "to" else decoding.release(model)
        assert kept() is None
    finally:
        gc.enable()


def test_only_a_few_workspaces_are_kept():
    model = cdm()
    model.generate(tokens(1, 1), 1)
    assert model not in decoding.workspace._idle  # none where nothing can be captured
    with replaying():
        for batch in range(1, 8):
            model.generate(tokens(batch, 1), 1)
    assert len(decoding.workspace._idle[model]) == decoding.workspace.MAX_IDLE


@pytest.mark.parametrize(("name", "max_new"), [("cdm", 1), ("cdm", 2), ("conveyer", 5)])
def test_a_cpu_copies_no_weights_where_that_would_not_pay(name, max_new):
    model, prompts = MODELS[name](), tokens(2, 5)
    with replaying():
        expected = logits_of(model, prompts, max_new)
    with mock.patch.object(projections, "stack_weights", side_effect=AssertionError):
        torch.testing.assert_close(logits_of(model, prompts, max_new), expected)


@pytest.mark.gpu
def test_a_graph_outlives_others_and_an_emptied_allocator(build):
    model, prompts = build().float().cuda(), tokens(2, 2, device="cuda")
    expected = model.generate(prompts, 30, 0)
    build().float().cuda().generate(prompts, 5)
    torch.cuda.empty_cache()
    torch.full((2**24,), torch.nan, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.equal(model.generate(prompts, 30, 0), expected)
