"""The fallback of `logits_loss`."""

import torch.nn.functional as F
from torch import Tensor

from slotfuse.precision import wide_dtype

IGNORED = -100


def logits_loss(logits: Tensor, targets: Tensor, mean: bool) -> Tensor:
    rows = logits.reshape(-1, logits.shape[-1]).to(wide_dtype(logits))
    total = F.cross_entropy(rows, targets.flatten().long(), ignore_index=IGNORED, reduction="sum")
    return total / (targets != IGNORED).sum().clamp_min(1) if mean else total
