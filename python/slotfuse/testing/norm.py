"""The cases of the norms."""

from typing import Any

from torch import Tensor

import slotfuse
from slotfuse.testing.case import Case, Inputs, randn


def normalised(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    y = x / ((x * x).sum(-1, keepdim=True) / x.shape[-1] + eps).sqrt()
    return y if weight is None else y * weight


def added_and_normalised(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    return normalised(x + residual, weight, eps), x + residual


# eps is large enough to matter: without it the gradient at D = 1 is nothing but rounding.
def make(B: int = 2, T: int = 5, D: int = 24, weighted: bool = True) -> Inputs:
    return {"x": randn(B, T, D), "weight": 1 + randn(D) / 2 if weighted else None, "eps": 0.05}


def make_with_residual(**sizes: Any) -> Inputs:
    inputs = make(**sizes)
    return inputs | {"residual": randn(*inputs["x"].shape)}


SIZES: dict[str, Any] = {
    "tiny": {"T": 2, "D": 5},
    "awkward": (
        {"D": 1},
        {"D": 72, "T": 1, "weighted": False},
        {"D": 100, "T": 65},
        {"T": 0},
        {"D": 4100, "T": 2},
        {"D": 16400, "T": 1},
    ),
    "tiles": tuple({"D": D, "T": 33} for D in (384, 48, 2048, 4096, 16384, 65536, 8192)),
    "probes": ({"T": 37, "D": 384},),
}
NORM = Case(
    name="rms_norm",
    op=slotfuse.rms_norm,
    definition=normalised,
    make=make,
    activations=("x",),
    batched=("x",),
    **SIZES,
)
ADD_NORM = Case(
    name="add_rms_norm",
    op=slotfuse.add_rms_norm,
    definition=added_and_normalised,
    make=make_with_residual,
    activations=("x",),
    batched=("x", "residual"),
    **SIZES,
)
CASES = [NORM, ADD_NORM]
