"""Matrix products on tensor cores, at the accuracy that the activations' dtype promises."""

from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl

from slotfuse.precision import operand_dtype
from slotfuse.triton_kernels.launch import INTERPRETING, triton_dtype


@dataclass(frozen=True, eq=False)
class Arithmetic:
    """How a kernel multiplies: operands are rounded to `operand`, and summed in `wide`."""

    operand: tl.dtype
    wide: tl.dtype
    precision: str
    rounds: bool  # whether operands lose digits that `wide` holds


def arithmetic(activations: torch.dtype, wide: torch.dtype) -> Arithmetic:
    return _arithmetic(activations, wide, torch.backends.cuda.matmul.fp32_precision == "tf32")


@cache
def _arithmetic(activations: torch.dtype, wide: torch.dtype, tf32_allowed: bool) -> Arithmetic:
    operand = operand_dtype(activations, wide)
    if operand != torch.float32:
        precision = "ieee"
    elif activations == torch.float16 or tf32_allowed:
        precision = "tf32"  # float16's digits with float32's range
    else:
        precision = "tf32x3"
    rounds = operand != wide or precision == "tf32"
    return Arithmetic(triton_dtype(operand), triton_dtype(wide), precision, rounds)


@triton.jit
def empty_sum(ROWS: tl.constexpr, COLS: tl.constexpr, MATH: tl.constexpr) -> tl.tensor:
    return tl.zeros((ROWS, COLS), MATH.wide)


@triton.jit
def rounded(x: tl.tensor, MATH: tl.constexpr) -> tl.tensor:
    """`x` exactly as `dot` sees it."""
    if MATH.precision == "tf32" and x.dtype == tl.float32:
        # Tensor cores would truncate, which biases every product towards zero.
        bits = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
        x = tl.where(x == x, bits.to(tl.float32, bitcast=True), x)
    return x.to(MATH.operand)


@triton.jit
def dot(
    a: tl.tensor, b: tl.tensor, MATH: tl.constexpr, total: tl.tensor | None = None
) -> tl.tensor:
    """`total + a @ b`"""
    if a.dtype != tl.float16 or b.dtype != tl.float16 or MATH.wide != tl.float32:
        a, b = rounded(a, MATH), rounded(b, MATH)
    if INTERPRETING:  # which cannot multiply bfloat16
        a, b = a.to(MATH.wide), b.to(MATH.wide)
    return tl.dot(a, b, total, input_precision=MATH.precision, out_dtype=MATH.wide)


@triton.jit
def softmax_over_slots(logits: tl.tensor, M: tl.constexpr) -> tl.tensor:
    """The softmax of each row's first M entries."""
    logits = tl.where(tl.arange(0, logits.shape[1])[None, :] < M, logits, -float("inf"))
    weights = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
    return weights / tl.sum(weights, 1, keep_dims=True)
