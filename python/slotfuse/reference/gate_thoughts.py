"""Reference for `gate_thoughts`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from slotfuse.precision import wide_dtype


def gate_thoughts(
    candidate: Tensor,
    gate_logits: Tensor,
    shift_logits: Tensor,
    thought: Tensor,
    prior: Tensor,
    front: int,
) -> tuple[Tensor, Tensor, Tensor]:
    wide = wide_dtype(candidate, gate_logits, shift_logits, thought, prior)
    gate = gate_logits.to(wide).sigmoid()
    updated = torch.lerp(candidate.to(wide), thought.to(wide), gate)
    shifts = (shift_logits[:, front:].to(wide) + prior[front:, None]).sigmoid()
    return (
        updated.to(torch.promote_types(candidate.dtype, thought.dtype)),
        gate.to(gate_logits.dtype),
        F.pad(shifts, (0, 0, front, 0), value=1.0).to(prior.dtype),
    )
