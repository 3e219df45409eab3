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
_MILD_LOGIT = math.log(_MILD / (1 - _MILD))


def slot_gates(
    route_logits: Tensor, eta_logits: Tensor, rate_logits: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    dtype = wide_dtype(route_logits, eta_logits, rate_logits)
    route, eta_logits = route_logits.to(dtype).softmax(-1), eta_logits.to(dtype)
    readable = can_read(route) and can_read(eta_logits) and running_checkpoint() is None
    mild = readable and _are_at_most(eta_logits, _MILD_LOGIT)  # no gate exceeds their sigmoid
    write = gates = route * (eta_logits.sigmoid() if mild else _sigmoid(eta_logits))
    if rate_logits is not None:
        write = gates * _sigmoid(rate_logits.to(dtype))

    if mild or (readable and can_read(write) and _are_at_most(write, _MILD)):
        # In place, autograd would have to keep a copy.
        log_keep = write.neg().log1p() if write.requires_grad else write.neg().log1p_()
        return write, log_keep, gates, route

    # 1 - write cancels only for a slot with most of the mass: add up what it does not get instead.
    dominant = (write.detach() > _MILD).to(dtype)  # a CPU multiplies faster than it selects
    lesser = write * (1 - dominant)
    keep = torch.sigmoid(-eta_logits) + lesser.sum(-1, keepdim=True)
    if rate_logits is not None:
        keep = keep + (gates * torch.sigmoid(-rate_logits.to(dtype))).sum(-1, keepdim=True)
    log_dominant = keep.clamp_min(math.exp(log_keep_floor(dtype))).log()
    return write, torch.addcmul(torch.log1p(-lesser), dominant, log_dominant), gates, route


def _are_at_most(x: Tensor, bound: float) -> bool:
    return x.numel() == 0 or x.detach().max().item() <= bound


def _sigmoid(logits: Tensor) -> Tensor:
    """PyTorch's own derivative rounds to zero once it saturates; this one does not."""
    return F.logsigmoid(logits).exp()
