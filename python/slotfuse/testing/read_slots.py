"""The case of `read_slots`."""

from typing import Any

import torch
from torch import Tensor

from slotfuse.ops.read_slots import read_slots
from slotfuse.testing.case import Case, Inputs, randn


def op(**inputs: Any) -> tuple[Tensor, ...]:
    """The op, with each term of the loss as a result that is judged by itself."""
    probs, expected, losses = read_slots(**inputs)
    return (probs, expected) if losses is None else (probs, expected, *losses.unbind(-1))


def definition(
    logits: Tensor,
    temperatures: Tensor,
    embedding: Tensor,
    targets: Tensor | None,
    earlier: Tensor | None,
) -> tuple[Tensor, ...]:
    slots = []
    for slot, x in enumerate(logits.unbind(1)):
        probs, raw = (x / temperatures[slot]).softmax(-1), x.softmax(-1)
        results = [probs, probs @ embedding]
        if targets is not None:
            before = raw.detach() * 0
            if earlier is not None and slot < earlier.shape[1]:
                before = earlier[:, slot].softmax(-1)
            results.append(-raw[torch.arange(len(x)), targets[:, slot]].log())
            results.append(-(probs * probs.log()).sum(-1))
            results.append((before.xlogy(before) - before * raw.log()).sum(-1))
        slots.append(results)
    return tuple(torch.stack(result, 1) for result in zip(*slots, strict=True))


def make(
    B: int = 2, S: int = 5, V: int = 50, D: int = 24, F: int | None = 3, scored: bool = True
) -> Inputs:
    return {
        "logits": 2 * randn(B, S, V),
        "temperatures": torch.linspace(0.5, 4, S, dtype=torch.float64),
        "embedding": randn(V, D),
        "targets": torch.randint(V, (B, S)) if scored else None,
        "earlier": 2 * randn(B, F, V) if scored and F is not None else None,
    }


_CONVEYER = {"S": 64, "V": 4096, "D": 512, "F": 15}
READ_SLOTS = Case(
    name="read_slots",
    op=op,
    definition=definition,
    make=make,
    activations=("logits", "embedding", "earlier"),
    batched=("logits", "targets", "earlier"),
    constants=("temperatures", "earlier"),
    tiny={"S": 2, "V": 11, "D": 3, "F": 1},
    awkward=(
        {"S": 1, "V": 2, "D": 1, "F": 1},
        {"F": 0},
        {"F": None, "V": 33},
        {"scored": False},
        {"B": 1, "S": 2, "F": 1, "V": 8200},
    ),
    tiles=(_CONVEYER, _CONVEYER | {"scored": False}, {"V": 100}, {"V": 50257}),
    probes=({"V": 4100},),
)
CASES = [READ_SLOTS]
