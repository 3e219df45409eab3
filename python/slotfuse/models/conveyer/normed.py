"""A norm of the residual stream, and projections of it that do not keep it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slotfuse.nn.fusion import is_plain
from slotfuse.nn.pre_norm import add_normalize, normalize
from slotfuse.nn.projections import PackedLinear, Projection
from slotfuse.ops.norm import rms_norm

Stream = tuple[Tensor, ...]
"""The residual stream as one tensor, or as two terms that the next norm adds."""


@dataclass(frozen=True)
class Normed:
    """A layer's input `value`, and if it is known to be ``norm(stream)``, those two."""

    value: Tensor
    source: tuple[nn.RMSNorm, Tensor] | None = None

    def through(self, projection: Projection) -> Sequence[Tensor]:
        """``projection(value)``.

        The norm keeps the stream for the backward pass anyway. Making `value` from it again saves
        a tenth of a rollout's memory.
        """
        if (
            self.source is None
            or not isinstance(projection, PackedLinear)
            or projection.bias is not None
            or not projection.weight.requires_grad
            or not is_plain(self.source[0], nn.RMSNorm)
            or torch.compiler.is_compiling()
            or torch._C._are_functorch_transforms_active()
        ):
            return projection(self.value)
        norm, stream = self.source
        product = _ProjectNorm.apply(self.value, projection.weight, stream, norm.weight, norm.eps)
        return projection.separate(product)


def enter(norm: nn.RMSNorm, stream: Stream) -> tuple[Normed, Tensor]:
    """The norm of the stream, and the stream as one tensor."""
    if len(stream) == 1:
        value, total = normalize(norm, stream[0]), stream[0]
    else:
        value, total = add_normalize(norm, *stream)
    return Normed(value, (norm, total)), total


class _ProjectNorm(torch.autograd.Function):
    """``x @ weight.T`` for ``x = rms_norm(stream, scale, eps)``."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, stream: Tensor, scale: Tensor, eps: float | None
    ) -> Tensor:
        ctx.save_for_backward(weight, stream, scale)
        ctx.eps = eps
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        weight, stream, scale = ctx.saved_tensors
        x = rms_norm(stream, scale, ctx.eps, out_dtype=d_out.dtype)
        return d_out @ weight, d_out.flatten(0, -2).T @ x.flatten(0, -2), None, None, None
