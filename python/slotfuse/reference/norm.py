"""Reference for `rms_norm` and `add_rms_norm`."""

import torch
from torch import Tensor

from slotfuse.precision import wide_dtype, without_autocast
from slotfuse.torch_internals import in_function_transform


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, out_dtype: torch.dtype) -> Tensor:
    if x.is_cuda and has_one_dtype(x, weight, out_dtype):
        with without_autocast(x):
            return torch.rms_norm(x, x.shape[-1:], weight, eps)
    x = x.to(wide_dtype(x, weight))
    # A product and a sum: the gradients of pow and mean take more passes over x.
    y = x * (x * x).sum(-1, keepdim=True).div_(x.shape[-1]).add_(eps).rsqrt_()
    if weight is not None:
        # In place, autograd would keep a copy, and vmap could not batch the weight alone.
        tracked = torch.is_grad_enabled() or in_function_transform()
        y = y * weight if tracked else y.mul_(weight)
    return y.to(out_dtype)


def has_one_dtype(x: Tensor, weight: Tensor | None, out_dtype: torch.dtype) -> bool:
    """What PyTorch's fused kernel asks of a call."""
    return out_dtype == x.dtype and (weight is None or weight.dtype == x.dtype)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, out_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight, eps, out_dtype), total
