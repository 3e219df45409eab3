"""The cases of `slot_gates`."""

from dataclasses import replace
from typing import Any

from torch import Tensor

import slotfuse
from slotfuse.testing.case import Case, Inputs, randn


def definition(
    route_logits: Tensor,
    eta_logits: Tensor,
    rate_logits: Tensor | None = None,
    return_routing: bool = False,
) -> tuple[Tensor, ...]:
    weights = (route_logits - route_logits.amax(-1, keepdim=True)).exp()
    route = weights / weights.sum(-1, keepdim=True)
    gates = route / (1 + (-eta_logits).exp())
    write = gates if rate_logits is None else gates / (1 + (-rate_logits).exp())
    return (write, (1 - write).log(), gates, route)[: 4 if return_routing else 2]


def make(B: int = 2, T: int = 5, M: int = 6, spread: float = 2) -> Inputs:
    return {"route_logits": spread * randn(B, T, M), "eta_logits": spread * randn(B, T, 1)}


def make_with_rates(M: int = 6, **sizes: Any) -> Inputs:
    return make(M=M, **sizes) | {"rate_logits": 2 * randn(M), "return_routing": True}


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
RATED_GATES = replace(GATES, name="slot_gates_with_rates", make=make_with_rates)
CASES = [GATES, RATED_GATES]
