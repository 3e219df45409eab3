"""All that a tick computes from the belt's logits, ``[B, S, V]``."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from slotfuse.precision import wide_dtype


class SlotTargets(NamedTuple):
    """What the slots of one tick are scored against."""

    tokens: Tensor  # [B, S]
    earlier_logits: Tensor | None  # [B, F - 1, V]: the last tick's front, moved on by a slot


class SlotLosses(NamedTuple):
    """The terms of the loss for each slot, ``[B, S]``."""

    cross_entropy: Tensor
    entropy: Tensor
    divergence: Tensor


def read_slots(
    logits: Tensor, temperatures: Tensor, embedding: Tensor, targets: SlotTargets | None
) -> tuple[Tensor, Tensor, SlotLosses | None]:
    """Each slot's tempered probabilities, its expected embedding, and given `targets` its loss."""
    tempered = logits / temperatures[:, None].to(wide_dtype(logits))
    if targets is None:
        probs, losses = tempered.softmax(-1), None
    else:
        log_probs = tempered.log_softmax(-1)
        probs = log_probs.exp()
        losses = score_slots(logits, probs, log_probs, targets)
    probs = probs.to(embedding.dtype)
    return probs, probs @ embedding, losses


def score_slots(
    logits: Tensor, probs: Tensor, log_probs: Tensor, targets: SlotTargets
) -> SlotLosses:
    """The entropy is that of the tempered `probs`. The other terms are of the raw `logits`."""
    wide = wide_dtype(logits)
    predicted = logits.log_softmax(-1, dtype=wide)
    cross_entropy = -predicted.gather(-1, targets.tokens[..., None])[..., 0]
    if targets.earlier_logits is None:
        divergence = torch.zeros_like(cross_entropy)
    else:
        earlier = targets.earlier_logits.log_softmax(-1, dtype=wide)
        front = earlier.shape[1]
        gaps = F.kl_div(predicted[:, :front], earlier, reduction="none", log_target=True)
        divergence = F.pad(gaps.sum(-1), (0, logits.shape[1] - front))
    return SlotLosses(cross_entropy, -(probs * log_probs).sum(-1), divergence)
