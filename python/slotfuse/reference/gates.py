"""Reference for `slot_gates`."""

import math

import torch
from torch import Tensor

from slotfuse.backend import can_branch_on
from slotfuse.precision import as_dtype, log_keep_floor, wide_dtype
from slotfuse.torch_internals import in_forward_mode

# Up to this gate, 1 - write loses at most seven bits, as does the derivative of PyTorch's sigmoid.
_MILD = 1 - 2.0**-7
_MILD_LOGIT = 4.8  # its sigmoid is a little less


def slot_gates(
    route_logits: Tensor, eta_logits: Tensor, rate_logits: Tensor | None, return_routing: bool
) -> tuple[Tensor, ...]:
    dtype = wide_dtype(route_logits, eta_logits, rate_logits)
    route, eta_logits = as_dtype(route_logits, dtype).softmax(-1), as_dtype(eta_logits, dtype)
    # Values that can be read allow shortcuts, which give the same bits as the long way.
    readable = can_branch_on(eta_logits) and route.numel() > 0
    mild = readable and eta_logits.max().item() <= _MILD_LOGIT  # no gate exceeds its sigmoid
    in_place = readable and not (return_routing or torch.is_grad_enabled() or in_forward_mode())

    strength = eta_logits.sigmoid() if mild else _sigmoid(eta_logits)
    write = gates = route.mul_(strength) if in_place else route * strength
    if rate_logits is not None:
        rate_logits = as_dtype(rate_logits, dtype)
        write = gates * _sigmoid(rate_logits)
    if mild or (readable and write.detach().amax().item() <= _MILD):
        log_keep = write.neg().log1p_() if in_place else write.neg().log1p()
    else:
        log_keep = _log_keep_of_sharp(write, gates, eta_logits, rate_logits)
    return (write, log_keep, gates, route) if return_routing else (write, log_keep)


def _log_keep_of_sharp(
    write: Tensor, gates: Tensor, eta_logits: Tensor, rate_logits: Tensor | None
) -> Tensor:
    """1 - write cancels only for a slot with most of the mass, so add up what that does not get."""
    dominant = (write.detach() > _MILD).to(write.dtype)  # a CPU multiplies faster than it selects
    lesser = write * (1 - dominant)
    keep = torch.sigmoid(-eta_logits) + lesser.sum(-1, keepdim=True)
    if rate_logits is not None:
        keep = keep + (gates * torch.sigmoid(-rate_logits)).sum(-1, keepdim=True)
    log_dominant = keep.clamp_min(math.exp(log_keep_floor(write.dtype))).log()
    return torch.addcmul(torch.log1p(-lesser), dominant, log_dominant)


def _sigmoid(logits: Tensor) -> Tensor:
    """PyTorch's own derivative rounds to zero once it saturates; this one does not."""
    return torch.where(logits <= _MILD_LOGIT, logits.sigmoid(), 1 - torch.sigmoid(-logits))
