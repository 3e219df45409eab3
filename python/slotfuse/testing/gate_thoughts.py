"""The case of `gate_thoughts`."""

import torch
from torch import Tensor

from slotfuse.ops.gate_thoughts import gate_thoughts
from slotfuse.testing.case import Case, Inputs, randn


def definition(
    candidate: Tensor,
    gate_logits: Tensor,
    shift_logits: Tensor,
    thought: Tensor,
    prior: Tensor,
    front_slots: int,
) -> tuple[Tensor, Tensor, Tensor]:
    gate, behind = gate_logits.sigmoid(), torch.arange(len(prior))[:, None] >= front_slots
    shift_prob = (shift_logits + prior[:, None]).sigmoid().where(behind, 1)
    return gate * thought + (1 - gate) * candidate, gate, shift_prob


def make(B: int = 2, S: int = 9, D: int = 24, F: int = 3) -> Inputs:
    return {
        "candidate": randn(B, S, D),
        "gate_logits": 2 * randn(B, S, D),
        "shift_logits": randn(B, S, 1),
        "thought": randn(B, S, D),
        "prior": randn(S),
        "front_slots": F,
    }


GATE_THOUGHTS = Case(
    name="gate_thoughts",
    op=gate_thoughts,
    definition=definition,
    make=make,
    activations=("candidate", "gate_logits", "shift_logits"),
    batched=("candidate", "gate_logits", "shift_logits", "thought"),
    constants=("prior",),
    tiny={"S": 4, "D": 3, "F": 2},
    awkward=({"S": 1, "F": 1, "D": 1}, {"F": 50, "D": 100}, {"S": 3, "F": 1, "D": 1100}),
    tiles=({"S": 64, "D": 512, "F": 16}, {"D": 24}, {"D": 4100}),
)
CASES = [GATE_THOUGHTS]
