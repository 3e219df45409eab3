"""Reference for `rms_norm` and `add_rms_norm`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from slotfuse.backend import can_read
from slotfuse.precision import wide_dtype
from slotfuse.torch_internals import in_forward_mode, in_function_transform, running_checkpoint

# Second derivatives raise a row's mean square to the power -2.5, which float32 must still hold.
_ORDINARY_MEAN = 2.0**32


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, out_dtype: torch.dtype) -> Tensor:
    x = x.to(wide_dtype(x, weight))
    y = _normalised(x, eps)
    if weight is not None:
        # In place, autograd would keep a copy, and vmap could not batch the weight alone.
        tracked = torch.is_grad_enabled() or in_function_transform()
        y = y * weight if tracked else y.mul_(weight)
    return y.to(out_dtype)


def _normalised(x: Tensor, eps: float) -> Tensor:
    # Ordinary rows can skip the factor's passes over x. A checkpoint's two runs must take the same
    # branch, even if only one of them can read x.
    if can_read(x) and x.numel() and running_checkpoint() is None:
        x = x.view_as(x)  # autograd then adds in the order of the other branch, bit for bit
        mean = _mean_square(x).add_(eps)
        least, most = mean.detach().aminmax()
        if least.item() > 1 / _ORDINARY_MEAN and most.item() < _ORDINARY_MEAN:
            return x * mean.rsqrt_()
    factor = _range_factor(x.detach(), eps)
    x = x * factor
    return x * _mean_square(x).add_(factor * eps * factor).rsqrt_()


def _mean_square(x: Tensor) -> Tensor:
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    if traced or in_function_transform() or in_forward_mode():
        return (x * x).sum(-1, keepdim=True).div_(x.shape[-1])
    return (_MeanSquare.apply if x.requires_grad else _read_mean_square)(x)


def _read_mean_square(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1])


class _MeanSquare(torch.autograd.Function):
    """One pass over x each way. The second derivative of `vector_norm` is NaN at a row of zeros."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return _read_mean_square(x)

    @staticmethod
    def backward(ctx: Any, d_mean: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return x * (d_mean * (2 / x.shape[-1]))


def _range_factor(x: Tensor, eps: float) -> Tensor:
    """The power of two that brings each row near 1. It rounds nothing, and cancels in the norm."""
    peak = x.abs().amax(-1, keepdim=True).clamp_min(eps**0.5)
    most = 1022 if x.dtype == torch.float64 else 126
    return peak.log2().floor().clamp(-most, most).neg().exp2()


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    dropout: float,
    out_dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    total = F.dropout(x, dropout) + residual
    return rms_norm(total, weight, eps, out_dtype), total
