"""Gradients of a tensor that one forward pass uses many times, such as a weight in a recurrence.

Autograd makes a new tensor for the gradient of each use, and then adds it to the others in a launch
of its own. ``reused(x)`` is `x` with a `GradientSum`. A backward pass that looks for that sum adds
to it in place and returns None, and autograd collects it once, after the last use. All other code
can use the tensor as usual.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from slotfuse.backend import is_transformed
from slotfuse.linear_products import (
    add_weight_gradient,
    input_gradient,
    linear_output,
    suits_onednn,
)
from slotfuse.torch_internals import backward_pass_id

# Copying this much takes about as long as a launch. Smaller operands wait, and are joined for one
# product over all uses, which also fills a GPU better than theirs would.
_SMALL_OPERANDS_BYTES = 3.5 * 2**20


def reused(x: Tensor, saves_memory: bool = False) -> Tensor:
    """`x` with a `GradientSum`, or as it is wherever a tracer decides how gradients are added.

    `saves_memory` has every product taken at once; see `GradientSum.add_product`.
    """
    if is_transformed() or not (x.requires_grad and torch.is_grad_enabled()):
        return x
    return _Collect.apply(x, GradientSum(saves_memory))


@dataclass
class _Parts:
    total: Tensor | None = None
    waiting: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    def multiply(self) -> None:
        """Add the products that are waiting to the total."""
        if self.waiting:
            sides = zip(*self.waiting, strict=True)
            d_out, x = (torch.cat(side) if len(side) > 1 else side[0] for side in sides)
            self.total = add_weight_gradient(self.total, d_out, x)
            self.waiting = []


class GradientSum:
    """The gradient of a `reused` tensor, as far as the running backward pass has come."""

    def __init__(self, saves_memory: bool) -> None:
        self._saves_memory = saves_memory
        # A backward pass that fails, or is for other tensors, leaves parts that no other may see.
        self._passes: dict[int, _Parts] = defaultdict(_Parts)

    @staticmethod
    def of(x: Tensor) -> "GradientSum | None":
        """The sum of `x`, if `reused` returned that very tensor. Ask in the forward pass."""
        if torch.compiler.is_compiling():
            return None
        return getattr(x.grad_fn, "gradient_sum", None)

    def total(self, like: Tensor) -> Tensor:
        """The tensor to add to, which starts as zeros."""
        parts = self._passes[backward_pass_id()]
        if parts.total is None:
            parts.total = like.new_zeros(like.shape)
        return parts.total

    def add_product(self, d_out: Tensor, x: Tensor) -> None:
        """Add ``d_out.T @ x``. Small operands may be kept until the end, and must not change."""
        parts = self._passes[backward_pass_id()]
        parts.waiting.append((d_out, x))
        size = (d_out.numel() + x.numel()) * x.element_size()
        if self._saves_memory or size > _SMALL_OPERANDS_BYTES:
            parts.multiply()

    def take(self) -> Tensor | None:
        """The finished sum, or None if nothing was added."""
        parts = self._passes.pop(backward_pass_id(), _Parts())
        parts.multiply()
        return parts.total


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, which adds to the sum of a `reused` weight. That has the product's dtype."""
    if GradientSum.of(weight) is not None:
        return _Linear.apply(x.to(weight.dtype), weight, bias)
    if torch.is_grad_enabled() and suits_onednn(x, weight) and not is_transformed():
        return _Linear.apply(x, weight, bias)
    return linear_output(x, weight, bias)


def times_matrix(x: Tensor, matrix: Tensor) -> Tensor:
    """``x @ matrix``: `linear` for a weight that is stored as ``[in, out]``."""
    if torch.is_grad_enabled() and suits_onednn(x, matrix.T) and not is_transformed():
        return _TimesMatrix.apply(x, matrix)
    return input_gradient(x, matrix)


def weight_gradient(d_out: Tensor, x: Tensor, sum_: GradientSum | None) -> Tensor | None:
    """What the backward pass of ``F.linear(x, weight)`` returns for a weight with this sum."""
    d_out, x = d_out.reshape(-1, d_out.shape[-1]), x.reshape(-1, x.shape[-1]).to(d_out.dtype)
    if sum_ is None:
        return add_weight_gradient(None, d_out, x)
    sum_.add_product(d_out, x)
    return None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight_sum = GradientSum.of(weight)
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        # Autograd forbids edits in place to a view that was made in here, as logits may get.
        return linear_output(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (for_x, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            input_gradient(d_out, weight) if for_x else None,
            weight_gradient(d_out, x, ctx.weight_sum) if for_weight else None,
            d_out.sum_to_size(d_out.shape[-1]) if for_bias else None,
        )


class _TimesMatrix(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor) -> Tensor:
        ctx.matrix_sum = GradientSum.of(matrix)
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, matrix)
        return input_gradient(x, matrix).detach()

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (x, matrix), (for_x, for_matrix) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            linear_output(d_out, matrix) if for_x else None,
            weight_gradient(x, d_out, ctx.matrix_sum) if for_matrix else None,
        )


class _Collect(torch.autograd.Function):
    """Autograd runs this backward pass after that of every use, even if they all return None."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gradient_sum: GradientSum) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.gradient_sum = gradient_sum
        return x.detach()

    @staticmethod
    def backward(ctx: Any, others: Tensor | None) -> tuple[Tensor | None, None]:
        total = ctx.gradient_sum.take()
        if total is None or others is None:
            return others if total is None else total, None
        return total + others, None
