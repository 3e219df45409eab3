"""The case of `slot_gates`."""

from torch import Tensor

import slotfuse
from slotfuse.testing.case import Case, Inputs, randn


def definition(route_logits: Tensor, eta_logits: Tensor) -> tuple[Tensor, Tensor]:
    weights = (route_logits - route_logits.amax(-1, keepdim=True)).exp()
    write = weights / weights.sum(-1, keepdim=True) / (1 + (-eta_logits).exp())
    return write, (1 - write).log()


def make(B: int = 2, T: int = 5, M: int = 6, spread: float = 2) -> Inputs:
    return {"route_logits": spread * randn(B, T, M), "eta_logits": spread * randn(B, T, 1)}


GATES = Case(
    name="slot_gates",
    op=slotfuse.slot_gates,
    definition=definition,
    make=make,
    activations=("route_logits", "eta_logits"),
    batched=("route_logits", "eta_logits"),
    tiny={"T": 2, "M": 3},
    awkward=({"M": 1}, {"M": 17, "T": 33}, {"M": 48}, {"T": 0}),
    tiles=({"M": 16}, {"M": 4096}),
    probes=({"T": 37, "M": 16},),
)
CASES = [GATES]
