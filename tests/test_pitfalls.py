"""The faults that any op can have, ruled out for every case on both backends."""

from contextlib import nullcontext, suppress
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)
from torch.utils.flop_counter import FlopCounterMode

from slotfuse import use_backend
from slotfuse.testing import (
    all_cases,
    as_tuple,
    assert_close,
    assert_identical,
    map_tensors,
    results,
    seeded_cotangents,
)

CASES = all_cases()
pytestmark = pytest.mark.usefixtures("nan_filled_allocations", "scans_in_chunks")


@pytest.fixture(params=CASES, ids=lambda case: case.name)
def case(request):
    return request.param


@pytest.fixture
def tiny(case, device):
    return case.inputs(device, **case.tiny)


def differentiable(case):
    leaves = case.leaves(case.make(**case.tiny))
    return any(isinstance(x, torch.Tensor) and x.requires_grad for x in leaves.values())


with_gradients = pytest.mark.parametrize(
    "case", list(filter(differentiable, CASES)), ids=lambda case: case.name
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_matches_the_definition(case, dtype, backend, device):
    inputs = case.inputs(device, dtype)
    actual = case.check(inputs)
    with use_backend("reference"):
        for i, output in enumerate(as_tuple(case.op(**inputs))):
            assert actual[f"output {i}"].dtype == output.dtype


@pytest.mark.parametrize(
    "case", [case for case in CASES if case.toolkit == "triton"], ids=lambda case: case.name
)
def test_the_main_case(case, device):
    """A model's head sizes and dtype, and so the tile settings that it really gets."""
    with use_backend("kernel"):
        case.check(case.inputs(device, torch.bfloat16, **case.probes[0]))


@pytest.mark.parametrize(
    ("case", "sizes"),
    [
        pytest.param(case, sizes, id=f"{case.name}-{sizes}")
        for case in CASES
        for sizes in ({"B": 0}, *case.awkward)
    ],
)
def test_awkward_sizes(case, sizes, backend, device):
    case.check(case.inputs(device, **sizes))


@with_gradients
def test_gradcheck(case, backend, device):
    leaves = case.leaves(case.inputs(device, torch.float64, **case.tiny))
    names = [k for k, v in leaves.items() if isinstance(v, torch.Tensor) and v.requires_grad]

    def op(*tensors):
        return case.op(**leaves | dict(zip(names, tensors, strict=True)))

    assert torch.autograd.gradcheck(op, [leaves[name] for name in names], fast_mode=True)


def cut_from_nan(tensor):
    """The same values with NaN on every side, and so starting off any alignment."""
    if not tensor.is_floating_point():
        return tensor
    buffer = tensor.new_full([size + 2 for size in tensor.shape], torch.nan)
    return buffer[(slice(1, -1),) * tensor.ndim].copy_(tensor)


def transposed(tensor):
    order = list(reversed(range(tensor.ndim)))
    return tensor.permute(order).contiguous().permute(order)


def every_other(tensor):
    return torch.stack([tensor, torch.zeros_like(tensor)], -1)[..., 0]


@pytest.mark.parametrize("layout", [cut_from_nan, transposed, every_other])
def test_strided_inputs_and_gradients(case, layout, backend, tiny):
    inputs = map_tensors(lambda _, tensor: layout(tensor), tiny)
    case.check(inputs, cotangents=lambda outputs: list(map(layout, seeded_cotangents(outputs))))


def test_expanded_inputs_and_gradients(case, backend, tiny):
    def of_a_weighted_sum(outputs):
        return [x[:1].expand_as(x) if x.ndim else x for x in seeded_cotangents(outputs)]

    inputs = map_tensors(lambda k, x: x[:1].expand_as(x) if k in case.batched else x, tiny)
    case.check(inputs, cotangents=of_a_weighted_sum)


@with_gradients
def test_a_plain_sum_of_one_output_leaves_the_others_unused(case, backend, tiny):
    def sum_of(used, outputs):
        return [x.new_ones(()).expand_as(x) if i == used else None for i, x in enumerate(outputs)]

    typical = case.expected(tiny)
    for used in range(sum(name.startswith("output") for name in typical)):
        cotangents = partial(sum_of, used)
        actual, expected = case.run(tiny, cotangents=cotangents), case.expected(tiny, cotangents)
        for name in expected:  # some of these gradients are exactly zero
            scale = expected[name].abs() + typical[name].abs()
            assert_close(actual[name], expected[name], name=name, scale=scale)


def test_nothing_is_overwritten_and_reruns_are_identical(case, backend, tiny):
    leaves = case.leaves(tiny)
    tensors = [x for x in leaves.values() if isinstance(x, torch.Tensor)]
    before = [x.detach().clone() for x in tensors]
    outputs = as_tuple(case.op(**leaves))
    assert all(map(torch.equal, outputs, as_tuple(case.op(**leaves))))
    if outputs := [x for x in outputs if x.requires_grad]:
        cotangents, wanted = seeded_cotangents(outputs), [x for x in tensors if x.requires_grad]
        backward = partial(torch.autograd.grad, outputs, wanted, cotangents, retain_graph=True)
        assert all(map(torch.equal, backward(), backward()))
        assert all(map(torch.equal, cotangents, seeded_cotangents(outputs)))
    assert all(map(torch.equal, tensors, before))


def test_a_sample_of_nan_leaves_the_others_alone(case, backend, tiny):
    def spoil(name, tensor):
        if name in case.batched and tensor.is_floating_point():
            return torch.cat([torch.full_like(tensor[:1], torch.nan), tensor[1:]])
        return tensor

    clean, spoilt = case.run(tiny), case.run(map_tensors(spoil, tiny))
    for name in clean:
        by_sample = name.startswith("output") and not case.is_loss
        if by_sample or name.removeprefix("d_") in case.batched:
            assert len(clean[name]) > 1
            assert torch.equal(clean[name][1:], spoilt[name][1:]), name


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_costs_no_accuracy(case, dtype, backend, device, tiny):
    actual = case.run(tiny, torch.autocast(device.type, dtype)(case.op))
    # A loss multiplies in autocast's dtype, as the linear layer that it stands for would.
    case.judge(
        case.cast(tiny, device, dtype) if case.is_loss else tiny, actual, case.expected(tiny)
    )


@with_gradients
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["kernel", "reference"])
def test_checkpointing_after_use_backend_has_exited(case, name, reentrant, tiny):
    def checkpointed(**leaves):
        def op(*values):
            return case.op(**dict(zip(leaves, values, strict=True)))

        with use_backend(name):
            return checkpoint(op, *leaves.values(), use_reentrant=reentrant)

    with use_backend(name):
        plain = case.run(tiny)
    with use_backend("reference" if name == "kernel" else "kernel"):
        found = case.check(tiny, checkpointed)
    if not reentrant:
        assert_identical(found, plain)


@with_gradients
@pytest.mark.parametrize("counted_pass", [0, 1], ids=["forward", "recomputation"])
def test_a_checkpoint_with_flops_counted_in_one_pass(case, counted_pass, tiny):
    """That pass cannot read values, and must still keep the same tensors as the other."""
    contexts = [nullcontext(), nullcontext()]
    contexts[counted_pass] = FlopCounterMode(display=False)
    with use_backend("reference"):
        case.check(
            tiny, partial(checkpoint, case.op, use_reentrant=False, context_fn=lambda: contexts)
        )


@pytest.mark.parametrize(  # a decode step writes to its cache, and is not for training
    "case", [case for case in CASES if case.name != "decode_step"], ids=lambda case: case.name
)
@pytest.mark.parametrize("tiled", [False, True])
def test_a_selective_checkpoint_that_keeps_everything(case, tiled, tiny, monkeypatch):
    """It refuses to go on if any tensor that it kept has been changed in place."""
    if tiled:
        monkeypatch.setattr("slotfuse.reference.graph._CPU_TILE", 8)
    contexts = create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_SAVE)
    leaves, witness = case.leaves(tiny), torch.ones((), requires_grad=True)

    def op():  # the witness makes even an op without a gradient run again
        return *as_tuple(case.op(**leaves)), witness.sin()

    with use_backend("reference"):
        *outputs, last = checkpoint(op, use_reentrant=False, context_fn=lambda: contexts)
        found = results(leaves, outputs, seeded_cotangents(outputs))
        if not any(x.requires_grad for x in outputs):
            last.backward()
    case.judge(tiny, found, case.expected(tiny))


def test_inference_mode(case, backend, tiny):
    with torch.inference_mode():
        outputs = as_tuple(case.op(**map_tensors(lambda _, x: x.clone(), tiny)))
    assert all(map(torch.equal, outputs, as_tuple(case.op(**tiny))))


@with_gradients
def test_a_second_derivative_is_right_or_refused_by_a_triton_kernel(case, backend, device):
    def penalised(op):
        def with_gradients_as_outputs(**leaves):
            outputs = [x for x in as_tuple(op(**leaves)) if x.requires_grad]
            wanted = [x for x in leaves.values() if isinstance(x, torch.Tensor) and x.requires_grad]
            cotangents = seeded_cotangents(outputs)
            return torch.autograd.grad(outputs, wanted, cotangents, create_graph=True)

        return with_gradients_as_outputs

    inputs = case.inputs(device, torch.float64, **case.tiny)
    expected = case.run(map_tensors(lambda _, x: x.cpu(), inputs), penalised(case.definition))
    if backend == "kernel" and case.toolkit == "triton":
        with pytest.raises(RuntimeError, match="second derivative"):
            case.run(inputs, penalised(case.op))
    else:
        actual = case.run(inputs, penalised(case.op))
        for name in expected:
            torch.testing.assert_close(actual[name].cpu(), expected[name], msg=name)


def test_compiles_whole_with_dynamic_shapes(case, backend, device):
    torch.compiler.reset()
    compiler = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(case.op, fullgraph=True, dynamic=True, backend=compiler)
    for batch, stance in (
        (7, nullcontext),
        (9, partial(torch.compiler.set_stance, "fail_on_recompile")),
    ):
        with stance():
            case.check(case.inputs(device, **case.tiny | {"B": batch}), compiled)


@pytest.mark.slow
def test_compiles_with_inductor(case, backend, device):
    torch.compiler.reset()
    case.check(case.inputs(device), torch.compile(case.op, fullgraph=True, dynamic=True))


def test_opcheck(case, tiny):
    calls = {}

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "slotfuse":
                calls.setdefault(op, (args, not torch._C._current_autograd_node()))
            return op(*args, **kwargs or {})

    with use_backend("kernel"), Recorder():
        case.check(tiny)
    assert calls
    for op, (args, is_forward) in calls.items():
        torch.library.opcheck(
            op,
            [
                x.detach().requires_grad_(is_forward and x.requires_grad)
                if isinstance(x, torch.Tensor)
                else x
                for x in args
            ],
            # Outputs kept for the backward have unwritten padding, which cannot be compared.
            # The test above covers compilation.
            test_utils=("test_schema", "test_autograd_registration", "test_faketensor"),
        )


def backward_pass_of(case, inputs):
    """The op's backward pass as a function of the outputs' gradients, and such gradients."""
    leaves = case.leaves(inputs)
    outputs = [x for x in as_tuple(case.op(**leaves)) if x.requires_grad]
    wanted = [x for x in leaves.values() if isinstance(x, torch.Tensor) and x.requires_grad]
    backward = partial(torch.autograd.grad, outputs, wanted, retain_graph=True)
    return backward, list(seeded_cotangents(outputs))


@with_gradients
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_a_backward_pass_under_vmap(case, device):
    with use_backend("reference"):
        backward, cotangents = backward_pass_of(
            case, case.inputs(device, torch.float64, **case.tiny)
        )
    found = torch.vmap(backward)([torch.stack([x, -x]) for x in cotangents])
    torch.testing.assert_close(found, [torch.stack([x, -x]) for x in backward(cotangents)])


@with_gradients
@pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # forward mode calls it
def test_a_backward_pass_in_forward_mode_loses_no_tangent(case, backend, device):
    backward, cotangents = backward_pass_of(case, case.inputs(device, torch.float64, **case.tiny))

    def tangents():
        with forward_ad.dual_level():
            duals = [forward_ad.make_dual(-x, x) for x in cotangents]
            return [forward_ad.unpack_dual(x).tangent for x in backward(duals)]

    if backend == "kernel" and case.toolkit == "triton":
        with pytest.raises(RuntimeError, match="second derivative"):
            tangents()
    else:
        with suppress(NotImplementedError) if "swiglu" in case.name else nullcontext():  # as F.silu
            torch.testing.assert_close(tangents(), backward(cotangents))


def test_a_lazily_negated_view(case, backend, tiny):
    def negated_twice(_, x):  # as the imaginary part of a conjugate is
        return torch._neg_view(-x) if x.is_floating_point() else x

    case.check(map_tensors(negated_twice, tiny))


@with_gradients
def test_a_gradient_of_lazy_zeros(case, backend, tiny):
    found = case.run(tiny, lambda **inputs: tuple(x.sgn() for x in as_tuple(case.op(**inputs))))
    assert not any(x.any() for name, x in found.items() if name.startswith("d_"))


def test_meta_tensors_give_the_shapes(case, tiny):
    leaves = case.leaves(map_tensors(lambda _, x: x.to("meta"), tiny))
    outputs = as_tuple(case.op(**leaves))
    actual = results(leaves, outputs, list(map(torch.empty_like, outputs)))
    for name, real in case.run(tiny).items():
        assert (actual[name].shape, actual[name].dtype) == (real.shape, real.dtype), name


def test_a_wrong_tensor_is_refused(case, tiny):
    names = [name for name, x in tiny.items() if isinstance(x, torch.Tensor)]
    for name in names:
        if tiny[name].is_floating_point():
            with pytest.raises(TypeError, match=r"dtype.*got torch\.int8"):
                case.op(**tiny | {name: tiny[name].to(torch.int8)})
        if len(names) > 1 and name in case.activations:
            with pytest.raises(ValueError, match="meta"):
                case.op(**tiny | {name: tiny[name].to("meta")})
