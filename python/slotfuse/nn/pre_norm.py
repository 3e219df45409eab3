"""Norms that feed a matrix product: on the fused ops, and straight into the product's dtype."""

from torch import Tensor, nn

from slotfuse.nn.norm import RMSNorm
from slotfuse.nn.projections import is_plain, product_dtype
from slotfuse.ops.norm import add_rms_norm, rms_norm


def is_plain_norm(norm: nn.Module) -> bool:
    """Whether `norm` is a plain RMSNorm, PyTorch's or ours, with a weight over one dimension."""
    if not (is_plain(norm, nn.RMSNorm) or is_plain(norm, RMSNorm)):
        return False
    return isinstance(norm.weight, Tensor) and norm.weight.dim() == 1


def normalize(norm: nn.RMSNorm, x: Tensor) -> Tensor:
    """``norm(x)``."""
    if is_plain_norm(norm):
        return rms_norm(x, norm.weight, norm.eps, out_dtype=product_dtype(x))
    return norm(x)


def add_normalize(norm: nn.RMSNorm, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """``norm(x + residual)``, and the sum."""
    if is_plain_norm(norm):
        return add_rms_norm(x, residual, norm.weight, norm.eps, out_dtype=product_dtype(residual))
    total = x + residual
    return norm(total), total
