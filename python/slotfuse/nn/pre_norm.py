"""Norms that feed a matrix product: on the fused ops, and straight into the product's dtype."""

from torch import Tensor, nn

from slotfuse.nn.fusion import is_plain
from slotfuse.nn.projections import product_dtype
from slotfuse.ops.norm import add_rms_norm, rms_norm


def normalize(norm: nn.RMSNorm, x: Tensor) -> Tensor:
    """``norm(x)``."""
    if is_plain(norm, nn.RMSNorm):
        return rms_norm(x, norm.weight, norm.eps, out_dtype=product_dtype(x))
    return norm(x)


def add_normalize(norm: nn.RMSNorm, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """``norm(x + residual)``, and the sum."""
    if is_plain(norm, nn.RMSNorm):
        return add_rms_norm(x, residual, norm.weight, norm.eps, out_dtype=product_dtype(residual))
    total = x + residual
    return norm(total), total
