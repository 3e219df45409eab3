"""The case of `field_logs`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from slotfuse.ops.field_logs import field_logs
from slotfuse.testing.case import Case, Inputs, randn


def definition(
    field: Tensor, adjacency: Tensor, scale: Tensor, lots: Tensor | None
) -> tuple[Tensor, Tensor]:
    lengths = (field[:, :, None] - field[:, None]).norm(dim=-1)
    variation = (adjacency * lengths).sum((1, 2)) / adjacency.sum((1, 2)).clamp_min(1)
    sample = field if lots is None else field[:, lots.argsort(descending=True)[:128]]
    unit = F.normalize(sample, dim=-1, eps=1e-8)
    spread = (2 * (1 - unit @ unit.mT)).mean((1, 2))
    return variation, scale.abs() * (spread - 0.8).square()


def make(
    B: int = 2, J: int = 37, F: int = 5, drawn: bool = True, shared: bool = False, weight: float = 1
) -> Inputs:
    """With `shared`, one adjacency serves the batch. No edge weighs more than `weight`."""
    weights = torch.rand(1 if shared else B, J, J, dtype=torch.float64)
    return {
        "field": randn(B, J, F),
        "adjacency": weight * weights * (weights > 0.5),
        "scale": -1 - randn().abs(),
        "lots": torch.randperm(J).double() - J // 2 if drawn else None,
    }


FIELD_LOGS = Case(
    name="field_logs",
    op=lambda **inputs: field_logs(**inputs).unbind(-1),
    definition=definition,
    make=make,
    activations=("field",),
    batched=("field", "adjacency"),
    constants=("field", "adjacency", "scale", "lots"),
    tiny={"J": 6, "F": 3},
    awkward=(
        {"J": 1, "F": 1, "drawn": False},
        {"J": 5, "F": 35, "shared": True, "weight": 0.01},
        {"B": 1, "J": 261, "F": 2},
    ),
    tiles=({"J": 256, "F": 16}, {"J": 100, "F": 70, "drawn": False}),
    probes=({}, {"J": 261}),
)
CASES = [FIELD_LOGS]
