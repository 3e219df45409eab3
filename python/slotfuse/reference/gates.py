"""Reference for `slot_gates`."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from slotfuse.precision import log_keep_floor, wide_dtype


def slot_gates(
    route_logits: Tensor, eta_logits: Tensor, rate_logits: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    dtype = wide_dtype(route_logits, eta_logits, rate_logits)
    route, eta_logits = route_logits.to(dtype).softmax(-1), eta_logits.to(dtype)
    write = gates = route * _sigmoid(eta_logits)
    if rate_logits is not None:
        write = gates * _sigmoid(rate_logits.to(dtype))

    # 1 - write cancels only for a slot with most of the mass: add up what it does not get instead.
    dominant = write.detach().round()  # 1 or 0; a CPU multiplies faster than it selects
    lesser = write * (1 - dominant)
    keep = torch.sigmoid(-eta_logits) + lesser.sum(-1, keepdim=True)
    if rate_logits is not None:
        keep = keep + (gates * torch.sigmoid(-rate_logits.to(dtype))).sum(-1, keepdim=True)
    log_dominant = keep.clamp_min(math.exp(log_keep_floor(dtype))).log()
    return write, torch.addcmul(torch.log1p(-lesser), dominant, log_dominant), gates, route


def _sigmoid(logits: Tensor) -> Tensor:
    """PyTorch's own derivative rounds to zero once it saturates; this one does not."""
    return F.logsigmoid(logits).exp()
