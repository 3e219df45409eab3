"""The cases of `swiglu` and `packed_swiglu`."""

from torch import Tensor

import slotfuse
from slotfuse.testing.case import Case, Inputs, randn


def definition(gate: Tensor, up: Tensor) -> Tensor:
    return gate / (1 + (-gate).exp()) * up


def packed_definition(product: Tensor, width: int) -> Tensor:
    return definition(product[..., :width], product[..., width : 2 * width])


def make(B: int = 2, T: int = 5, D: int = 24) -> Inputs:
    return {"gate": 2 * randn(B, T, D), "up": randn(B, T, D)}


def make_packed(B: int = 2, T: int = 5, D: int = 24, padding: int = 16) -> Inputs:
    return {"product": 2 * randn(B, T, 2 * D + padding), "width": D}


AWKWARD = ({"D": 1}, {"D": 100, "T": 33}, {"D": 1100, "T": 1}, {"T": 0})
SWIGLU = Case(
    name="swiglu",
    op=slotfuse.swiglu,
    definition=definition,
    make=make,
    activations=("gate", "up"),
    batched=("gate", "up"),
    tiny={"T": 2, "D": 5},
    awkward=(*AWKWARD, {"D": 0}),
    tiles=tuple({"D": D, "T": 33} for D in (1024, 1408, 14336)),
    probes=({"T": 37, "D": 1408},),
)
PACKED_SWIGLU = Case(
    name="packed_swiglu",
    op=slotfuse.packed_swiglu,
    definition=packed_definition,
    make=make_packed,
    activations=("product",),
    batched=("product",),
    tiny={"T": 2, "D": 5, "padding": 3},
    awkward=(*AWKWARD, {"padding": 0}, {"D": 130, "padding": 300}),
    tiles=({"D": 1024, "T": 33, "padding": 0}, {"D": 1368, "T": 33}),
    probes=({"T": 37, "D": 1368},),
)
CASES = [SWIGLU, PACKED_SWIGLU]
