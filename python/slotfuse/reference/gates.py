"""Reference for `slot_gates`."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from slotfuse.backend import can_read
from slotfuse.precision import log_keep_floor, wide_dtype
from slotfuse.torch_internals import running_checkpoint

# Up to this gate, 1 - write loses at most five bits.
_MILD = 1 - 2.0**-5


def slot_gates(
    route_logits: Tensor, eta_logits: Tensor, rate_logits: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    dtype = wide_dtype(route_logits, eta_logits, rate_logits)
    route, eta_logits = route_logits.to(dtype).softmax(-1), eta_logits.to(dtype)
    write = gates = route * _sigmoid(eta_logits)
    if rate_logits is not None:
        write = gates * _sigmoid(rate_logits.to(dtype))

    if can_read(write) and running_checkpoint() is None and _are_mild(write):
        return write, write.neg().log1p_(), gates, route

    # 1 - write cancels only for a slot with most of the mass: add up what it does not get instead.
    dominant = (write.detach() > _MILD).to(dtype)  # a CPU multiplies faster than it selects
    lesser = write * (1 - dominant)
    keep = torch.sigmoid(-eta_logits) + lesser.sum(-1, keepdim=True)
    if rate_logits is not None:
        keep = keep + (gates * torch.sigmoid(-rate_logits.to(dtype))).sum(-1, keepdim=True)
    log_dominant = keep.clamp_min(math.exp(log_keep_floor(dtype))).log()
    return write, torch.addcmul(torch.log1p(-lesser), dominant, log_dominant), gates, route


def _are_mild(write: Tensor) -> bool:
    return write.numel() == 0 or write.detach().amax().item() <= _MILD


def _sigmoid(logits: Tensor) -> Tensor:
    """PyTorch's own derivative rounds to zero once it saturates; this one does not."""
    return F.logsigmoid(logits).exp()
