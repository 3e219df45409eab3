"""The case of `stack_weights`, for two layers of two matrices. B counts a matrix's rows."""

import torch
from torch import Tensor

from slotfuse.ops.stack_weights import stack_weights
from slotfuse.testing.case import Case, Inputs, randn

_MATRICES = ("a", "b", "c", "d")


def op(a: Tensor, b: Tensor, c: Tensor, d: Tensor, scales: Tensor | None) -> tuple[Tensor, ...]:
    """The op, with each matrix's part of a stack as a result of its own."""
    first, second = stack_weights([(a, b), (c, d)], scales, a.dtype)
    rows = a.shape[0]
    return first[:rows], first[rows:], second[:rows], second[rows:]


def definition(
    a: Tensor, b: Tensor, c: Tensor, d: Tensor, scales: Tensor | None
) -> tuple[Tensor, ...]:
    first, second = torch.ones(2) if scales is None else scales
    return a * first, b * first, c * second, d * second


def make(B: int = 40, C: int = 24, scaled: bool = True) -> Inputs:
    matrices: Inputs = {name: randn(B, C) for name in _MATRICES}
    return matrices | {"scales": randn(2, C) if scaled else None}


STACK_WEIGHTS = Case(
    name="stack_weights",
    op=op,
    definition=definition,
    make=make,
    activations=_MATRICES,
    batched=_MATRICES,
    tiny={"B": 3, "C": 5},
    awkward=({"B": 1, "C": 1}, {"B": 33, "C": 300}, {"scaled": False}),
    tiles=({"B": 1408, "C": 512}, {"scaled": False}, {"B": 33, "C": 4100}),
)
CASES = [STACK_WEIGHTS]
