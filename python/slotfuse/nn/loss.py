"""The mean cross-entropy of a model's head, which is fused wherever the head allows it."""

from torch import Tensor, nn

from slotfuse.nn.fusion import is_plain
from slotfuse.ops.cross_entropy import linear_cross_entropy
from slotfuse.ops.logits_loss import logits_loss


def head_cross_entropy(hidden: Tensor, head: nn.Linear, targets: Tensor) -> Tensor:
    """The mean cross-entropy of ``head(hidden)``: fused for a plain head, or else by calling it."""
    if is_plain(head):
        return linear_cross_entropy(hidden, head.weight, targets, bias=head.bias)
    return logits_loss(head(hidden), targets)
