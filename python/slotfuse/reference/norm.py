"""Reference for `rms_norm` and `add_rms_norm`."""

import torch
from torch import Tensor

from slotfuse.precision import wide_dtype, without_autocast


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, out_dtype: torch.dtype) -> Tensor:
    # PyTorch's op widens its sums by itself, but wants one dtype throughout.
    if out_dtype != x.dtype or (weight is not None and weight.dtype != x.dtype):
        wide = wide_dtype(x, weight)
        x, weight = x.to(wide), None if weight is None else weight.to(wide)
    with without_autocast(x):
        return torch.rms_norm(x, x.shape[-1:], weight, eps).to(out_dtype)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, out_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight, eps, out_dtype), total
