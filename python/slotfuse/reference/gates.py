"""Reference for `slot_gates`."""

import math

import torch
from torch import Tensor

from slotfuse.precision import log_keep_floor, wide_dtype


def slot_gates(route_logits: Tensor, eta_logits: Tensor) -> tuple[Tensor, Tensor]:
    dtype = wide_dtype(route_logits, eta_logits)
    route, eta_logits = route_logits.to(dtype).softmax(-1), eta_logits.to(dtype)
    # sigmoid's own derivative rounds to zero once it saturates; this one does not.
    eta = torch.nn.functional.logsigmoid(eta_logits).exp()
    write = route * eta

    # 1 - write cancels only for a slot with most of the mass: add up the others instead.
    dominant = write.detach().round()  # 1 or 0; a CPU multiplies faster than it selects
    lesser = write * (1 - dominant)
    keep = torch.sigmoid(-eta_logits) + lesser.sum(-1, keepdim=True)
    log_dominant = keep.clamp_min(math.exp(log_keep_floor(dtype))).log()
    return write, torch.addcmul(torch.log1p(-lesser), dominant, log_dominant)
