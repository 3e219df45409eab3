"""The auxiliary losses that keep all of CDM's slots in use, for all layers at once."""

import torch
from torch import Tensor

from slotfuse.nn.documents import document_sums
from slotfuse.ops.arguments import Arguments
from slotfuse.ops.entropy import usage_loss
from slotfuse.ops.scan_arguments import check_sequences
from slotfuse.precision import wide_dtype, without_autocast
from slotfuse.reference.entropy import loss_of_totals


def marginal_entropy_loss(gates: Tensor, cu_seqlens: Tensor | None = None) -> Tensor:
    """Minus the entropy of each sequence's use of the slots, averaged over the sequences.

    `gates` is ``[B, T, K]``. With `cu_seqlens`, each document that has tokens counts as a sequence.
    """
    check = Arguments("marginal_entropy_loss")
    check.tensor("gates", gates, "B T K")
    check_sequences(check, cu_seqlens)
    return summed_entropy_loss([gates], None, cu_seqlens, 1)


def load_balancing_loss(route_probs: Tensor) -> Tensor:
    """K times the sum over slots of the share of tokens that each wins times its mean probability.

    `route_probs` is ``[B, T, K]``. The loss is 1 if the tokens are spread evenly.
    """
    Arguments("load_balancing_loss").tensor("route_probs", route_probs, "B T K")
    return summed_balancing_loss([route_probs], None, 1)


def summed_entropy_loss(
    gates: list[Tensor], real: Tensor | None, cu_seqlens: Tensor | None, weight: float
) -> Tensor:
    """`weight` times each layer's `marginal_entropy_loss` over the `real` tokens, ``[B, T]``.

    A sequence's real tokens come first, and one without any does not count.
    """
    stacked, real = _stacked(gates, real)
    if cu_seqlens is None:
        losses = usage_loss(stacked, real)
    else:
        counted = real[0, :, None, None].to(stacked.dtype)
        totals, tokens = (document_sums(x, cu_seqlens) for x in (stacked[0] * counted, counted))
        losses = loss_of_totals(totals, tokens)
    return losses.sum() / count_sequences(real, cu_seqlens).clamp_min(1) * weight


def count_sequences(real: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """How many rows or documents have a `real` token."""
    if cu_seqlens is None:
        return real[:, :1].sum()
    return document_sums(real[0].float(), cu_seqlens).count_nonzero()


def summed_balancing_loss(
    route_probs: list[Tensor], real: Tensor | None, weight: float, wins: Tensor | None = None
) -> Tensor:
    """`weight` times each layer's `load_balancing_loss` over the `real` tokens, ``[B, T]``.

    With the `count_wins` of a larger batch, this is these tokens' share of that batch's loss.
    """
    stacked, real = _stacked(route_probs, real)
    wins = _wins(stacked, real) if wins is None else wins
    tokens = wins[0].sum(dtype=stacked.dtype).clamp_min(1)
    costs = real[..., None, None] * (wins / (tokens.square() / (weight * stacked.shape[-1])))
    with without_autocast(stacked):
        return stacked.flatten() @ costs.flatten()


def count_wins(route_probs: list[Tensor], real: Tensor | None) -> Tensor:
    """``[layers, K]``, for how many `real` tokens each slot is the most probable."""
    return _wins(*_stacked([x.detach() for x in route_probs], real))


def _wins(stacked: Tensor, real: Tensor) -> Tensor:
    winners = stacked.argmax(-1, keepdim=True)
    won = torch.zeros_like(stacked, dtype=torch.bool)
    return won.scatter_(-1, winners, real[..., None, None].expand_as(winners)).sum((0, 1))


def _stacked(layers: list[Tensor], real: Tensor | None) -> tuple[Tensor, Tensor]:
    """``[B, T, layers, K]``, and which tokens are real."""
    stacked = torch.stack(layers, 2).to(wide_dtype(*layers))
    return stacked, torch.ones_like(stacked[:, :, 0, 0], dtype=torch.bool) if real is None else real
