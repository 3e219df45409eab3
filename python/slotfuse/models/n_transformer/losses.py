"""The losses on the field, which are added to the language model's."""

import torch.nn.functional as F
from torch import Tensor, nn

from slotfuse.models.n_transformer.geometry import (
    Adjacency,
    check_field,
    mean_edge_length,
    total_weight,
)
from slotfuse.ops.arguments import Arguments
from slotfuse.precision import wide_dtype, without_autocast
from slotfuse.reference.graph import unit_rows

_META_MARGIN = 0.3
_ANCHOR_EPS = 1e-4
_LEAST_NORM = 1e-12


class PFLosses(nn.Module):
    """Coherence and gauge terms, and three more that apply when their targets are given."""

    fused_methods = ("tv_loss", "incoh_loss")

    def __init__(
        self,
        lambda_coh: float = 0.5,
        lambda_gauge: float = 0.5,
        lambda_val: float = 0.2,
        lambda_self: float = 0.2,
        lambda_meta: float = 0.4,
    ) -> None:
        super().__init__()
        self.lambda_coh = lambda_coh
        self.lambda_gauge = lambda_gauge
        self.lambda_val = lambda_val
        self.lambda_self = lambda_self
        self.lambda_meta = lambda_meta

    @staticmethod
    def tv_loss(F_t: Tensor, A: Adjacency) -> Tensor:
        """The mean of ``A_ij |F_i - F_j|`` over the batch and all J * J pairs."""
        check_field("PFLosses.tv_loss", F_t, A)
        return _variations(F_t, A).mean()

    @staticmethod
    def incoh_loss(H_t: Tensor, F_t: Tensor) -> Tensor:
        """One minus the mean cosine between `H_t`, which is ``[B, k]``, and the mean node."""
        check = Arguments("PFLosses.incoh_loss")
        check.tensor("F_t", F_t, "B J k")
        check.tensor("H_t", H_t, "B k")
        return 1 - _cosines(H_t, F_t.mean(1)).mean()

    def forward(
        self,
        H_t: Tensor,
        F_t: Tensor,
        A_t: Adjacency,
        V_t: Tensor,
        a_t: Tensor,
        V_target: Tensor | None = None,
        a_target: Tensor | None = None,
        meta_pos: tuple[Tensor, Tensor] | None = None,
        meta_neg: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """The weighted sum. `meta_pos` are two fields to align, and `meta_neg` two to part."""
        loss = self.lambda_coh * self.tv_loss(F_t, A_t)
        loss = loss + self.lambda_gauge * self.incoh_loss(H_t, F_t)
        wide = wide_dtype(loss)
        if V_target is not None:
            loss = loss + self.lambda_val * F.mse_loss(V_t.to(wide), V_target.to(wide))
        if a_target is not None:
            anchor = a_t.to(wide).clamp(_ANCHOR_EPS, 1 - _ANCHOR_EPS)
            with without_autocast(anchor):  # CUDA's autocast refuses binary_cross_entropy
                loss = loss + self.lambda_self * F.binary_cross_entropy(anchor, a_target.to(wide))
        if meta_pos is not None and meta_neg is not None:
            alike, unlike = (_cosines(x.mean(1), y.mean(1)).mean() for x, y in (meta_pos, meta_neg))
            loss = loss + self.lambda_meta * F.relu(1 - alike + unlike - _META_MARGIN)
        return loss


def loss_of_each_row(losses: PFLosses, pull: Tensor, field: Tensor, edges: Adjacency) -> Tensor:
    """The ``[B]`` values whose mean `losses` gives when it has no targets."""
    coherence, gauge = _variations(field, edges), 1 - _cosines(pull, field.mean(1))
    return losses.lambda_coh * coherence + losses.lambda_gauge * gauge


def _variations(field: Tensor, edges: Adjacency) -> Tensor:
    mean_length = mean_edge_length(field, edges).to(wide_dtype(field))
    return mean_length * total_weight(edges).clamp_min(1) / field.shape[1] ** 2


def _cosines(x: Tensor, y: Tensor) -> Tensor:
    wide = wide_dtype(x, y)
    return (unit_rows(x.to(wide), _LEAST_NORM) * unit_rows(y.to(wide), _LEAST_NORM)).sum(-1)
