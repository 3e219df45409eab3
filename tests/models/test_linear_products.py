"""oneDNN's products are PyTorch's. Here it takes every size, on whichever CPU has it."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from small_models import small_cdm, small_conveyer
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import slotfuse
from slotfuse import linear_products, logit_chunks
from slotfuse.reuse import linear, reused, times_matrix
from slotfuse.testing import assert_close

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The shapes of the operands of each call of oneDNN."""
    seen, product = [], linear_products.onednn_linear

    def watched(x, weight, bias):
        assert weight.is_contiguous() or weight.T.is_contiguous()
        seen.append((x.shape, weight.shape))
        return product(x, weight, bias)

    settings = {"_ONEDNN_IS_FASTER": True, "_LARGE_WEIGHT": 1, "_LEAST_INPUTS": 1}
    for name, value in (settings | {"_OUTPUTS_AT_ONCE": 4, "onednn_linear": watched}).items():
        monkeypatch.setattr(linear_products, name, value)
    return seen


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def derivatives(function, inputs, order=1):
    """The result, and the gradients of its sum of squares, `order` times over."""
    found = last = [function(*inputs)]
    for left in reversed(range(order)):
        total = sum(x.square().sum() for x in last)
        last = torch.autograd.grad(total, inputs, create_graph=left > 0)
        found = [*found, *last]
    return found


def assert_as_in_float64(ours, definition, inputs, order=1):
    wide = [x.detach().double().requires_grad_() for x in inputs]
    pairs = zip(derivatives(ours, inputs, order), derivatives(definition, wide, order), strict=True)
    for actual, expected in pairs:
        assert_close(actual, expected)


@given(st.integers(1, 3), st.integers(1, 150), st.integers(2, 9), st.booleans(), st.integers(1, 2))
def test_a_layer_and_its_derivatives(calls, batch, length, outputs, sums, order):
    def twice(product, mark):
        def function(x, weight, bias):
            weight = mark(weight)
            return product(x, weight, bias) * product(x.flip(1), weight, None)

        return function

    def transposed(x, weight, bias):
        return times_matrix(x, weight) + (0 if bias is None else bias)

    calls.clear()
    mark = (lambda weight: reused(weight, saves_memory=True)) if sums else torch.clone
    inputs = leaves((batch, length, 5), (outputs, 5), (outputs,))
    assert_as_in_float64(twice(linear, mark), twice(F.linear, torch.clone), inputs, order)
    assert_as_in_float64(
        twice(transposed, lambda weight: mark(weight.T)),
        twice(F.linear, torch.clone),
        inputs,
        order,
    )
    assert len(calls) >= 12


def test_ever_new_lengths_come_in_few_shapes(calls):
    weight = torch.randn(3, 2, requires_grad=True)
    for length in range(256, 512, 3):
        linear(torch.randn(length, 2, requires_grad=True), weight).sum().backward()
    assert len(set(calls)) == 3 * 8


@pytest.mark.parametrize("view", [lambda w: w[:, :5], lambda w: w[:, ::2], lambda w: w[:1, :5]])
def test_a_weight_with_gaps_stays_with_pytorch(calls, view):
    x, weight = torch.randn(4, 5), view(torch.randn(3, 10)).expand(3, 5)
    assert torch.equal(linear(x, weight), F.linear(x, weight))
    assert not calls


@pytest.mark.parametrize(
    "context",
    [
        lambda: torch.backends.mkldnn.flags(False, allow_tf32=None),
        lambda: torch.autocast("cpu"),
        lambda: FlopCounterMode(display=False),
    ],
)
def test_it_is_left_out_where_pytorch_must_take_the_product(calls, context):
    x, weight = leaves((4, 5), (3, 5))
    with context():
        found, expected = derivatives(linear, [x, weight]), derivatives(F.linear, [x, weight])
    torch.testing.assert_close(found, expected)
    assert not calls


def test_transforms_and_the_compiler_see_the_product():
    x, weight = leaves((4, 5), (3, 5))
    torch.testing.assert_close(torch.func.jacfwd(linear)(x, weight)[0, :, 0], weight)
    torch.testing.assert_close(torch.func.jacrev(linear)(x, weight)[0, :, 0], weight)
    batched = torch.autograd.functional.jacobian(linear, (x, weight), vectorize=True)
    torch.testing.assert_close(batched[0][0, :, 0], weight)
    compiled = torch.compile(linear, backend="aot_eager", fullgraph=True)
    assert_as_in_float64(compiled, F.linear, [x, weight])


@pytest.mark.parametrize("rows", [4, 131])
@pytest.mark.parametrize("product", [linear, lambda x, weight: times_matrix(x, weight.T)])
def test_a_batch_of_gradients(rows, product):
    inputs, d_out = leaves((rows, 5), (3, 5)), torch.randn(2, rows, 3)
    found, expected = (
        torch.autograd.grad(each(*inputs), inputs, d_out, is_grads_batched=True)
        for each in (product, F.linear)
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("watched_pass", [0, 1])
def test_a_checkpoint_whose_passes_take_different_libraries(watched_pass):
    contexts = [nullcontext(), nullcontext()]
    contexts[watched_pass] = FlopCounterMode(display=False)

    def function(x, weight):
        return checkpoint(linear, x, weight, use_reentrant=False, context_fn=lambda: contexts)

    assert_as_in_float64(function, F.linear, leaves((4, 5), (3, 5)))


@pytest.mark.parametrize("length", [4, 131])
def test_the_output_can_be_edited_in_place(length):
    def edited(product):
        return lambda *inputs: product(*inputs).mul_(3)

    assert_as_in_float64(edited(linear), edited(F.linear), leaves((2, length, 5), (3, 5), (3,)))


def test_the_loss_in_chunks(calls, monkeypatch):
    monkeypatch.setattr(logit_chunks, "_SMALL_CHUNK_BYTES", 1)
    targets = torch.randint(11, (601,))
    assert_as_in_float64(
        lambda x, weight, bias: slotfuse.linear_cross_entropy(x, weight, targets, bias=bias),
        lambda x, weight, bias: F.cross_entropy(F.linear(x, weight, bias), targets),
        leaves((601, 5), (11, 5), (11,)),
    )
    assert len(calls) == 4 * (2 + 3)  # in each chunk, the weight's gradient comes in three parts


@pytest.mark.parametrize("build", [small_cdm, small_conveyer])
@pytest.mark.parametrize("layers", [1, 2])
def test_a_model_trains_as_without_it_and_repeats_its_bits(calls, build, layers):
    def gradients():
        torch.manual_seed(0)
        loss = model(tokens, targets=targets)
        return torch.cat([x.flatten() for x in torch.autograd.grad(loss, [*model.parameters()])])

    model, (tokens, targets) = build(n_layers=layers), build.tokens(2, 9, 8)
    with torch.backends.mkldnn.flags(False, allow_tf32=None):
        expected = gradients()
    assert_close(gradients(), expected)
    assert calls
    assert torch.equal(gradients(), gradients())
