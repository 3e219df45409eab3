"""The gradient of a tensor that is used many times is summed in place, and is autograd's."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from slotfuse import reuse
from slotfuse.reuse import GradientSum, linear, reused

aten = torch.ops.aten


@pytest.fixture
def leaves():
    shapes = (2, 3, 4), (4, 4), (4,)
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def recurrence(x, weight, bias, step=linear):
    for _ in range(3):
        x = step(x, weight, bias).tanh()
    return x.sum() + weight.sin().sum()  # a use that knows nothing of the sum


@pytest.mark.parametrize("saves_memory", [False, True])
def test_first_and_second_derivatives(leaves, saves_memory):
    def function(x, weight, bias):
        return recurrence(x, reused(weight, saves_memory), bias)

    assert torch.autograd.gradcheck(function, leaves, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, leaves)


def test_small_products_are_joined_and_large_ones_accumulate(leaves, monkeypatch):
    def products():
        with FlopCounterMode(display=False, custom_mapping=mapping) as counter:
            recurrence(x.detach(), reused(weight), bias).backward()
        return [counter.get_flop_counts()["Global"].get(op, 0) for op in mapping]

    (x, weight, bias), mapping = leaves, dict.fromkeys([aten.mm, aten.addmm_], lambda *_, **__: 1)
    assert products() == [2 + 1, 0]
    monkeypatch.setattr(reuse, "_SMALL_OPERANDS_BYTES", 0)
    assert products() == [2 + 1, 2]


@pytest.mark.parametrize("earlier_pass", ["whole", "for other tensors", "failed"])
def test_a_backward_pass_leaves_nothing_for_the_next(leaves, earlier_pass):
    x, weight, bias = leaves
    expected = torch.autograd.grad(recurrence(*leaves), weight)
    start = x.clone()
    loss = recurrence(start, reused(weight), bias)
    if earlier_pass == "failed":
        with start.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
            loss.backward(retain_graph=True)
    else:
        torch.autograd.grad(loss, leaves if earlier_pass == "whole" else x, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, weight), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_each_use_under_a_checkpoint(leaves, reentrant):
    def step(*inputs):
        return checkpoint(linear, *inputs, use_reentrant=reentrant)

    x, weight, bias = leaves
    recurrence(x, reused(weight), bias, step).backward()
    expected = torch.autograd.grad(recurrence(*leaves), weight)[0]
    torch.testing.assert_close(weight.grad, expected)


def test_only_the_reused_tensor_itself_has_a_sum(leaves):
    weight = reused(leaves[1])
    assert GradientSum.of(weight) is not None
    assert GradientSum.of(weight.T) is GradientSum.of(leaves[1]) is None
    frozen = weight.detach()
    assert reused(frozen) is frozen
