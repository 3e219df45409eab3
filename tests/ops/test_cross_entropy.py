"""The corners of `linear_cross_entropy` that the pitfall suite does not reach."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from slotfuse import linear_cross_entropy, logit_chunks, use_backend
from slotfuse.ops import cross_entropy
from slotfuse.precision import COLUMN_ALIGNMENT
from slotfuse.reference import cross_entropy as reference
from slotfuse.testing import TOLERANCE, assert_close, assert_identical, case_named
from slotfuse.triton_kernels import cross_entropy as kernels

CASE = case_named("linear_cross_entropy")
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
pytestmark = pytest.mark.usefixtures("nan_filled_allocations")


@pytest.fixture(autouse=True)
def _padded_and_in_three_chunks(monkeypatch):
    monkeypatch.setitem(COLUMN_ALIGNMENT, "cpu", 64)
    monkeypatch.setattr(logit_chunks, "count_chunks", lambda *_: 3)
    monkeypatch.setattr(kernels, "_chunking", lambda *_: kernels.Chunking(3))


@pytest.fixture(params=["kernel", "reference", "reference as on a GPU"])
def backend(request, monkeypatch):
    """On a GPU the fallback cannot read the targets, and masks the tokens that it would drop."""
    if request.param.endswith("GPU"):
        monkeypatch.setattr(reference, "can_read", lambda _: False)
    with use_backend(request.param.split()[0]):
        yield


@pytest.fixture
def inputs(device):
    return CASE.inputs(device, D=3)


@pytest.fixture
def products(monkeypatch):
    """The operands and the result of every matrix product."""
    seen = []

    def spy(function, *operands, out, **options):
        seen.append((*operands[-2:], out))
        return function(*operands, out=out, **options)

    for name in "mm", "addmm":
        monkeypatch.setattr(torch, name, partial(spy, getattr(torch, name)))
    return seen


@given(
    T=st.integers(0, 7),
    V=st.integers(1, 130),
    biased=st.booleans(),
    reduction=st.sampled_from(["mean", "sum"]),
    dtype=st.sampled_from(DTYPES),
)
def test_any_chunks_and_padding_give_the_definition(
    dtype, T, V, biased, reduction, backend, device
):
    sizes = {"T": T, "V": V, "biased": biased, "reduction": reduction}
    CASE.check(CASE.inputs(device, dtype, D=4, **sizes))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_replay_of_several_chunks_follows_new_inputs(dtype, backend, device):
    first, *others = (CASE.inputs(device, dtype, D=3) for _ in range(3))
    expected = CASE.check(first)
    for inputs in others:
        CASE.run(inputs)
    assert_identical(CASE.run(first), expected)


def test_the_largest_vocabulary(backend, device):
    CASE.check(CASE.inputs(device, B=1, T=3, D=2, V=262_144))


@pytest.mark.parametrize("ignore_index", [0, 36, -1, 2**40])
def test_an_ignored_token_may_hold_anything(ignore_index, inputs, backend):
    targets = inputs["targets"]
    targets[targets == ignore_index] = -100
    expected, ignored = CASE.expected(inputs), targets == -100
    inputs["hidden"][ignored], targets[ignored] = torch.nan, ignore_index
    CASE.judge(inputs, CASE.run(inputs | {"ignore_index": ignore_index}), expected)


def test_int32_targets(inputs, backend):
    CASE.check(inputs | {"targets": inputs["targets"].int()})


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_without_a_target_everything_is_zero(reduction, inputs, backend):
    inputs["targets"].fill_(-100)
    assert not any(x.any() for x in CASE.run(inputs | {"reduction": reduction}).values())


BAD_TARGETS = [37, 63, -1, 2**32 + 1, -(2**62)]  # 63 is padding, and 2^32 + 1 is 1 as an int32


@pytest.mark.parametrize("target", BAD_TARGETS)
def test_a_target_out_of_range_raises_on_a_cpu(target):
    inputs = CASE.inputs("cpu")
    inputs["targets"][1, 3] = target
    with pytest.raises(ValueError, match=f"targets .* must be from 0 to 36, got {target}"):
        CASE.op(**inputs)


@pytest.mark.parametrize("target", BAD_TARGETS)
def test_a_target_out_of_range_gives_nan_elsewhere(target, inputs, backend, monkeypatch):
    monkeypatch.setattr(cross_entropy, "can_read", lambda _: False)
    inputs["targets"][1, 3] = target
    found = CASE.run(inputs)
    for spoilt in found["output 0"], found["d_hidden"][1, 3], found["d_weight"], found["d_bias"]:
        assert spoilt.isnan().all()


def test_a_bias_of_minus_infinity_rules_columns_out(backend, device):
    inputs = CASE.inputs(device, T=2, D=3, V=9000)
    inputs["bias"][:8500] = -torch.inf
    inputs["targets"][:, 0] = 8700
    CASE.check(inputs)


@pytest.mark.parametrize("shift", [-1e4, 1e4])
def test_logits_far_from_zero(shift, backend, device):
    inputs = CASE.inputs(device, torch.float64, D=3)
    inputs["bias"] += shift
    inputs["hidden"] *= 300
    CASE.check(inputs)


@pytest.mark.parametrize("trained", list(itertools.product([False, True], repeat=3)), ids=str)
def test_a_frozen_input_costs_no_product(trained, inputs, backend, products):
    expected = CASE.expected(inputs, lambda outputs: [torch.ones_like(outputs[0])])
    names = list(itertools.compress(["hidden", "weight", "bias"], trained))
    leaves = [inputs[name].requires_grad_() for name in names]
    loss = CASE.op(**inputs)
    assert_close(loss, expected["output 0"])
    if leaves:
        found = torch.autograd.grad(loss, leaves)
        for name, gradient in zip(names, found, strict=True):
            assert_close(gradient, expected[f"d_{name}"], name=name)
    assert len(products) == 3 * (1 + sum(trained[:2]))


def test_a_cpu_makes_no_logits_for_ignored_tokens(products):
    inputs = CASE.inputs("cpu")
    with use_backend("reference"):
        CASE.op(**inputs)
    assert sum(len(logits) for *_, logits in products) == (inputs["targets"] != -100).sum()


def test_no_gradient_is_taken_under_no_grad(inputs, backend, products):
    with torch.no_grad():
        CASE.op(**CASE.leaves(inputs))
    assert len(products) == 3


def test_products_are_aligned_and_share_one_chunk_of_logits(backend, device, products):
    inputs = CASE.inputs(device, B=1, T=24, D=8, V=257)
    inputs["targets"].clamp_(min=0)
    CASE.run(inputs)
    assert all(max(x.stride()) % 8 == 0 for product in products for x in product)
    logits = [out for *_, out in products if out.shape[1] == 320]
    assert [x.untyped_storage().nbytes() for x in logits] == [8 * 320 * 4] * 3
    assert len({x.data_ptr() for x in logits}) == 1


def test_an_aligned_weight_is_not_copied(backend, device, products):
    inputs = CASE.inputs(device, torch.bfloat16, V=40)
    CASE.op(**inputs)
    assert products[0][1].data_ptr() == inputs["weight"].data_ptr()


@pytest.mark.parametrize(
    ("tokens", "width", "vocabulary", "chunks"),
    [(2560, 512, 4096, 1), (8192, 384, 50304, 4), (65536, 384, 50304, 25), (8192, 4096, 262144, 2)],
)
def test_chunks_are_bounded_unless_the_weight_is_larger(
    tokens, width, vocabulary, chunks, monkeypatch
):
    monkeypatch.undo()
    assert logit_chunks.count_chunks(tokens, width, 2 * vocabulary) == chunks


@pytest.mark.parametrize("loss_scale", [1, 2**10, 2**24])
def test_float16_keeps_the_gradients_of_rare_tokens(loss_scale, backend, device):
    inputs = CASE.inputs(device, T=8, D=4, V=64)
    inputs["targets"].clamp_(max=31)
    inputs["bias"][32:] = -14  # each of these has a probability near 2e-8
    inputs["hidden"] /= 100

    def scaled(outputs):
        return [torch.full_like(outputs[0], loss_scale)]

    actual = CASE.run(inputs, torch.autocast(device.type, torch.float16)(CASE.op), scaled)
    expected = CASE.expected(inputs, scaled)
    for name, rows in itertools.product(["d_weight", "d_bias"], [slice(32), slice(32, None)]):
        # Logits near -14 are themselves rounded by up to 2^-8.
        assert_close(actual[name][rows], expected[name][rows], 2**-8, name)


def test_float16_gradients_that_only_a_loss_scale_can_hold(backend, device):
    inputs = CASE.inputs(device, torch.float16, D=3, biased=False)
    inputs["weight"] *= 2**-13  # d_hidden is now near 1e-5, which is subnormal
    CASE.check(inputs, cotangents=lambda outputs: [torch.full_like(outputs[0], 2**12)])


@pytest.mark.parametrize("policy", [CheckpointPolicy.MUST_SAVE, CheckpointPolicy.MUST_RECOMPUTE])
def test_selective_checkpointing(policy, inputs, backend):
    contexts = partial(create_selective_checkpoint_contexts, lambda *_, **__: policy)
    checkpointed = partial(checkpoint, CASE.op, use_reentrant=False, context_fn=contexts)
    assert_identical(CASE.run(inputs, checkpointed), CASE.check(inputs))


@pytest.mark.filterwarnings("ignore:slotfuse.linear_cross_entropy falls back")
def test_gradients_for_each_sample_and_in_forward_mode(inputs):
    hidden, weight, targets = (inputs[name] for name in ("hidden", "weight", "targets"))

    def derivatives(loss):
        by_sample = torch.func.vmap(torch.func.grad(loss, 1), (0, None, 0))
        along = torch.func.jvp(lambda x: loss(x, weight, targets[0]), (hidden[0],), (hidden[1],))
        return by_sample(hidden, weight, targets), along[1]

    expected = derivatives(lambda x, w, t: F.cross_entropy(F.linear(x, w), t))
    for mine, other in zip(derivatives(linear_cross_entropy), expected, strict=True):
        assert_close(mine, other)


def test_a_tied_weight_is_counted_once_under_create_graph(inputs):
    weight, targets = inputs["weight"].requires_grad_(), inputs["targets"]
    with use_backend("reference"):
        loss = linear_cross_entropy(weight[targets.clamp_min(0)], weight, targets)
    (expected,) = torch.autograd.grad(loss, weight, retain_graph=True)
    assert_close(torch.autograd.grad(loss, weight, create_graph=True)[0], expected)


def test_uneven_batches_add_up_through_the_sum(inputs, backend):
    count = (inputs["targets"] != -100).sum()

    def in_two_parts(hidden, weight, targets, bias, reduction):
        parts = zip(hidden.split([1, 4], 1), targets.split([1, 4], 1), strict=True)
        sums = [linear_cross_entropy(x, weight, t, bias=bias, reduction="sum") for x, t in parts]
        return sum(sums) / count

    CASE.check(inputs, in_two_parts)


def test_the_loss_can_be_changed_in_place(inputs, backend):
    CASE.check(inputs, lambda **leaves: CASE.op(**leaves).mul_(4).div_(4))


def test_a_single_token_needs_no_leading_dimension(inputs, backend):
    CASE.check(inputs | {"hidden": inputs["hidden"][0, 0], "targets": inputs["targets"][0, 0]})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_compiles_under_autocast(dtype, inputs, backend, device):
    torch.compiler.reset()
    compiled = torch.compile(CASE.op, fullgraph=True, backend="aot_eager")
    actual = CASE.run(inputs, torch.autocast(device.type, dtype)(compiled))
    for name, expected in CASE.expected(inputs).items():
        assert actual[name].dtype == torch.float32
        assert_close(actual[name], expected, TOLERANCE[dtype], name)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"ignore_index": None}, TypeError, "ignore_index must be an int, got NoneType"),
        ({"ignore_index": 2**63}, ValueError, "ignore_index must fit in 64 bits"),
        ({"ignore_index": 2**32, "targets": torch.zeros(2, 5).int()}, ValueError, "in 32 bits"),
        ({"targets": torch.zeros(2, 5)}, TypeError, "targets must have dtype torch.int32 or"),
        ({"targets": torch.zeros(10).long()}, ValueError, r"targets must have shape .*\[2, 5\]"),
        ({"bias": torch.zeros(36)}, ValueError, r"bias must have shape \[V=37\]"),
    ],
)
def test_bad_arguments_are_refused(change, error, message):
    with pytest.raises(error, match=message):
        CASE.op(**CASE.inputs("cpu") | change)
