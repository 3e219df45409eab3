"""Reference for `rms_norm` and `add_rms_norm`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from slotfuse.backend import can_branch_on, can_read
from slotfuse.precision import as_dtype, wide_dtype, without_autocast
from slotfuse.reference.hand_derived import HandDerived

# A row whose mean square is within this factor of 1 cannot leave float32's range in either pass.
_ORDINARY_MEAN = 2.0**32


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, out_dtype: torch.dtype) -> Tensor:
    wide = wide_dtype(x, weight)
    weight = None if weight is None else as_dtype(weight, wide)
    return as_dtype(_NORM.apply((as_dtype(x, wide), weight), eps), out_dtype)


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    dropout: float,
    out_dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    total = (F.dropout(x, dropout) if dropout else x) + residual
    return rms_norm(total, weight, eps, out_dtype), total


def _definition(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    factor = _range_factor(x.detach(), eps)
    x = x * factor
    y = x * ((x * x).mean(-1, keepdim=True) + factor * eps * factor).rsqrt()
    return y if weight is None else y * weight


def _range_factor(x: Tensor, eps: float) -> Tensor:
    """The power of two that brings each row near 1. It rounds nothing, and cancels in the norm."""
    peak = x.abs().amax(-1, keepdim=True).clamp_min(eps**0.5)
    most = 1022 if x.dtype == torch.float64 else 126
    return peak.log2().floor().clamp(-most, most).neg().exp2()


def _forward(x: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor, Tensor | None]:
    """The norm, each row's inverse root mean square, and the factor that the row took before."""
    mean = factor = None
    # Ordinary rows can skip the factor's passes over x, and get the same bits.
    if can_branch_on(x) and x.numel():
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        mean = torch.full_like(norm, eps).addcmul_(norm, norm, value=1 / x.shape[-1])
    if mean is None or not _is_ordinary(mean, eps):
        factor = _range_factor(x, eps)
        x = x * factor
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        mean = torch.addcmul(factor * eps * factor, norm, norm, value=1 / x.shape[-1])
    inverse = mean.rsqrt()
    y = x * inverse
    if weight is not None:
        y = y.mul_(weight) if can_read(x) else y * weight
    return y, inverse, factor


def _is_ordinary(mean: Tensor, eps: float) -> bool:
    large_enough = eps > 1 / _ORDINARY_MEAN or mean.min().item() > 1 / _ORDINARY_MEAN
    return large_enough and mean.max().item() < _ORDINARY_MEAN


def _backward(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    inverse: Tensor,
    factor: Tensor | None,
    d_y: Tensor,
) -> tuple[Tensor, Tensor | None]:
    """With ``g = d_y * weight``, ``d_x = inverse * (g - x * inverse^2 * mean(g * x))``."""
    if factor is not None:
        x = x * factor
    products, d_weight = (d_y * x).contiguous(), None
    if weight is None:
        sums, d_x = products.sum(-1, keepdim=True), products.copy_(d_y)
    else:
        rows = products.view(-1, x.shape[-1])
        with without_autocast(x):
            d_weight, sums = rows.T.mv(inverse.reshape(-1)), rows.mv(weight).view(inverse.shape)
        d_x = torch.mul(d_y, weight, out=products)
    d_x.addcmul_(x, sums.mul_(inverse).mul_(inverse), value=-1 / x.shape[-1]).mul_(inverse)
    return d_x if factor is None else d_x.mul_(factor), d_weight


_NORM = HandDerived(_definition, _forward, _backward)
