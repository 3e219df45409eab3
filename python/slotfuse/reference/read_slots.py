"""Reference for `read_slots`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from slotfuse.precision import wide_dtype, without_autocast
from slotfuse.reuse import times_matrix

LOWEST_LOGIT = -1e25
"""What stands for -inf, so that a probability of 0 times its logarithm is 0."""


def read_slots(
    logits: Tensor,
    temperatures: Tensor,
    embedding: Tensor,
    targets: Tensor | None,
    earlier: Tensor | None,
    probs_dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor | None]:
    temperatures = temperatures[:, None].to(wide_dtype(logits))
    if targets is None:
        probs, losses = (logits / temperatures).softmax(-1), None
    else:
        logits = _finite(logits)
        log_probs = (logits / temperatures).log_softmax(-1)
        probs = log_probs.exp()
        losses = slot_losses(logits, probs, log_probs, targets, earlier)
    with without_autocast(logits):
        return probs.to(probs_dtype), times_matrix(probs.to(embedding.dtype), embedding), losses


def slot_losses(
    logits: Tensor, probs: Tensor, log_probs: Tensor, targets: Tensor, earlier: Tensor | None
) -> Tensor:
    """``[B, S, 3]``. The entropy is that of `probs`, and the other terms are of the `logits`."""
    predicted = logits.log_softmax(-1, dtype=wide_dtype(logits))
    cross_entropy = -predicted.gather(-1, targets[..., None].long())[..., 0]
    if earlier is None:
        divergence = torch.zeros_like(cross_entropy)
    else:
        before, front = _finite(earlier).log_softmax(-1), earlier.shape[1]
        gaps = before.exp() * (before - predicted[:, :front])
        divergence = F.pad(gaps.sum(-1), (0, logits.shape[1] - front))
    return torch.stack([cross_entropy, -(probs * log_probs).sum(-1), divergence], -1)


def _finite(logits: Tensor) -> Tensor:
    return F.threshold(logits.to(wide_dtype(logits)), LOWEST_LOGIT, LOWEST_LOGIT)
