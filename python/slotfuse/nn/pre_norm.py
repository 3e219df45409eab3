"""Norms that feed a matrix product: on the fused ops, and straight into the product's dtype."""

from collections.abc import Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from slotfuse.backend import takes_kernel
from slotfuse.nn.fusion import is_plain
from slotfuse.ops.norm import draw_seeds, rms_norm, seeded_add_rms_norm
from slotfuse.precision import product_dtype


class Stream(NamedTuple):
    """The residual stream ``residual + dropout(update)``, which the next norm has yet to add up."""

    residual: Tensor
    update: Tensor | None = None
    dropout: float = 0.0
    seed: Tensor | None = None  # from `dropout_seeds`

    def total(self) -> Tensor:
        """The stream as one tensor."""
        if self.update is None:
            return self.residual
        if self.dropout and takes_kernel("add_rms_norm", self.update):
            return self.rms_norm(None, None)[1]  # so that it drops the same elements as a norm
        return self.residual + F.dropout(self.update, self.dropout)

    def rms_norm(self, weight: Tensor | None, eps: float | None) -> tuple[Tensor, Tensor]:
        """The norm of the stream, and the stream as one tensor."""
        x, dtype = self.residual, product_dtype(self.residual)
        if self.update is None:
            return rms_norm(x, weight, eps, out_dtype=dtype), x
        return seeded_add_rms_norm(
            self.update, x, weight, eps, self.dropout, self.seed, dtype, feeds_product=True
        )

    def normalize(self, norm: nn.RMSNorm) -> tuple[Tensor, Tensor]:
        """As `rms_norm`, by a module, which is called unless it is plain."""
        if is_plain(norm, nn.RMSNorm):
            return self.rms_norm(norm.weight, norm.eps)
        total = self.total()
        return norm(total), total


def add_dropped(
    residual: Tensor, dropout: nn.Dropout, update: Tensor, seed: Tensor | None = None
) -> Stream:
    """``residual + dropout(update)``. The module is called unless it is plain."""
    if not is_plain(dropout, nn.Dropout):
        return Stream(residual, dropout(update))
    if dropout.training and dropout.p:
        return Stream(residual, update, dropout.p, seed)
    return Stream(residual, update)


def dropout_seeds(dropout: nn.Dropout, x: Tensor, count: int) -> Sequence[Tensor | None]:
    """Seeds for `count` calls of `add_dropped` in one launch, if `dropout` of `x` needs one."""
    if dropout.training and getattr(dropout, "p", 0) != 0 and takes_kernel("add_rms_norm", x):
        return draw_seeds(count, x.device).unbind()
    return [None] * count


def normalize(norm: nn.RMSNorm, x: Tensor) -> Tensor:
    """``norm(x)``."""
    return Stream(x).normalize(norm)[0]


def add_normalize(norm: nn.RMSNorm, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """``norm(x + residual)``, and the sum."""
    return Stream(residual, x).normalize(norm)
