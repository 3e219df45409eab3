"""How the walks multiply: which warp holds what, and how many digits an operand keeps."""

import triton
import triton.language as tl

from slotfuse.triton_kernels.products import dot, rounded


@triton.jit
def tall_dot(a: tl.tensor, b: tl.tensor, total: tl.tensor | None, S: tl.constexpr) -> tl.tensor:
    """`total + a @ b`, with a strip of the rows in each warp.

    It is written as a batch of products, one for each strip. That keeps a state in the registers
    of the same warp from one product to the next. It also avoids Hopper's wgmma path, which a plain
    product of 64 rows on four warps takes, and on which Triton 3.6 has miscompiled small tiles.
    """
    ROWS: tl.constexpr = a.shape[0]
    STRIPS: tl.constexpr = min(ROWS // 16, S.warps)
    if STRIPS == 1:
        return dot(a, b, S.math, total)
    else:
        strips = rounded(a, S.math).reshape(STRIPS, ROWS // STRIPS, a.shape[1])
        b = rounded(b, S.math)[None, :, :].broadcast_to(STRIPS, b.shape[0], b.shape[1])
        if total is not None:
            total = total.reshape(STRIPS, ROWS // STRIPS, b.shape[2])
        return dot(strips, b, S.math, total).reshape(ROWS, b.shape[2])


@triton.jit
def wide_dot(a: tl.tensor, b: tl.tensor, total: tl.tensor | None, S: tl.constexpr) -> tl.tensor:
    """`total + a @ b`, with a strip of the columns in each warp."""
    if S.warps == 1 or b.shape[1] == 16:
        return dot(a, b, S.math, total)
    elif total is None:
        return tall_dot(b.T, a.T, None, S).T
    else:
        return tall_dot(b.T, a.T, total.T, S).T


@triton.jit
def leading(x: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The digits of `x` that a product takes, still in the dtype of `x`.

    This is Veltkamp's splitting, which costs far less than a conversion there and back.
    """
    if S.math.rounds:
        SHIFT: tl.constexpr = 2.0 ** (16 if S.math.operand == tl.bfloat16 else 13)
        return tl.fma(x, tl.full(x.shape, -SHIFT, x.dtype), x * (SHIFT + 1))
    else:
        return x


@triton.jit
def slot_dot(
    a: tl.tensor, b: tl.tensor, total: tl.tensor | None, PRECISE: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """`total + a @ b`, [C, M]. PRECISE keeps twice the digits of `b`, in a second product."""
    if PRECISE and S.math.rounds:
        return wide_dot(a, leading(b, S), wide_dot(a, b - leading(b, S), total, S), S)
    else:
        return wide_dot(a, b, total, S)


@triton.jit
def deposit(
    state: tl.tensor, weights: tl.tensor, tokens: tl.tensor, PRECISE: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """`state + weights.T @ tokens`, [M, cols]. PRECISE keeps twice the digits of `weights`."""
    if PRECISE and S.math.rounds:
        state = tall_dot((weights - leading(weights, S)).T, tokens, state, S)
        weights = leading(weights, S)
    return tall_dot(weights.T, tokens, state, S)
