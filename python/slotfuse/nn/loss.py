"""The mean cross-entropy of a model's head, which is fused wherever the head allows it."""

import torch.nn.functional as F
from torch import Tensor, nn

from slotfuse.nn.fusion import is_plain
from slotfuse.nn.padding import IGNORE_INDEX
from slotfuse.ops.cross_entropy import linear_cross_entropy
from slotfuse.precision import wide_dtype


def head_cross_entropy(hidden: Tensor, head: nn.Linear, targets: Tensor) -> Tensor:
    """The mean cross-entropy of ``head(hidden)``: fused for a plain head, or else by calling it."""
    if is_plain(head):
        return linear_cross_entropy(hidden, head.weight, targets, bias=head.bias)
    return cross_entropy(head(hidden), targets)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """As `head_cross_entropy`, from logits that exist already."""
    logits = logits.flatten(0, -2).to(wide_dtype(logits))
    total = F.cross_entropy(logits, targets.flatten().long(), reduction="sum")
    return total / (targets != IGNORE_INDEX).sum().clamp_min(1)
