"""The arithmetic of normalising rows by their root mean square, for norm.py and rope.py.

The squares of a finite row can overflow or vanish. Such a row is first multiplied by a power of
two, its `factor`, which is exact and cancels in `y`. For every other row the factor is 1.
"""

import triton
import triton.language as tl

from slotfuse.triton_kernels.tiles import load_tile


@triton.jit
def _two_sums(first: tl.tensor, second: tl.tensor) -> tl.tuple:
    """[R, 1] each: the row sums of two tiles, which share the barriers of one reduction."""
    return tl.split(tl.sum(tl.join(first, second), 1, keep_dims=True))


@triton.jit
def range_factor(squares: tl.tensor, D: tl.constexpr, eps: tl.float64) -> tl.tensor:
    """What to multiply a row by so that its squares fit the dtype, given their sum."""
    LARGE: tl.constexpr = 2.0**640 if squares.dtype == tl.float64 else 2.0**80
    STEP: tl.constexpr = 2.0**704 if squares.dtype == tl.float64 else 2.0**88
    total = squares + D * tl.full((), eps, squares.dtype)
    one = tl.full(squares.shape, 1, squares.dtype)
    return tl.where(total > LARGE, one * (1 / STEP), tl.where(total < 1 / LARGE, one * STEP, one))


@triton.jit
def inverse_rms(
    squares: tl.tensor, factor: tl.tensor, D: tl.constexpr, eps: tl.float64
) -> tl.tensor:
    """`scale` for a row that was multiplied by `factor`, from its sum of squares."""
    mean = squares / D + tl.full((), eps, squares.dtype) * factor * factor
    if squares.dtype == tl.float64:  # rsqrt is approximate in every dtype
        return 1 / tl.sqrt(mean)
    else:
        return tl.rsqrt(mean)


@triton.jit
def input_gradient(
    x: tl.tensor,
    pull: tl.tensor,
    scale: tl.tensor,
    overlap: tl.tensor,
    factor: tl.tensor,
    D: tl.constexpr,
) -> tl.tensor:
    """`d_x`, from the row `x` as multiplied by `factor`. `overlap` is its sum of `x pull`."""
    return (factor * scale) * (pull - x * (scale * (scale * overlap) / D))


@triton.jit
def load_weight(
    weight: tl.tuple | None, cols: tl.tensor, end: tl.tensor, ROWS: tl.constexpr, WIDE: tl.constexpr
) -> tl.tensor:
    """[R, C]: `weight[cols]` up to column `end`, or ones if there is no weight.

    Loaded as one row, it would reach the threads of the other rows through shared memory.
    """
    if weight is None:
        return tl.full((1, 1), 1, WIDE)
    else:
        return load_tile((weight[0], 0, weight[1]), tl.arange(0, ROWS), ROWS, cols, end).to(WIDE)


@triton.constexpr_function
def takes_short_vectors(width: int) -> bool:
    """Whether a thread should take fewer than eight neighbours, as the rows are not aligned.

    It would fetch them in several loads, which all touch the same sectors. Narrow rows put up with
    that, because spreading them over more threads would make their sums dearer.
    """
    return width > 256 and width % 8 != 0


@triton.jit
def load_row_weight(
    weight: tl.tuple | None,
    cols: tl.tensor,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    WIDE: tl.constexpr,
) -> tl.tensor:
    """As `load_weight`, for whole rows. Triton lays them out as it does this best aligned load."""
    if takes_short_vectors(D):
        cols = tl.multiple_of(cols.to(tl.int64), D & -D)  # claim only the rows' own alignment
    return load_weight(weight, cols, D, ROWS, WIDE)


@triton.jit
def _sum_pieces(x: tl.tuple, pull: tl.tuple | None) -> tl.tuple:
    """[R, 1] each: the row sums of `x^2` and, given `pull`, of `x pull`."""
    squares = x[0] * x[0]
    for i in tl.static_range(1, len(x)):
        squares += x[i] * x[i]
    if pull is None:
        squares = tl.sum(squares, 1, keep_dims=True)
        return squares, tl.zeros_like(squares)
    else:
        overlap = x[0] * pull[0]
        for i in tl.static_range(1, len(x)):
            overlap += x[i] * pull[i]
        return _two_sums(squares, overlap)


@triton.jit
def sums_in_range(x: tl.tuple, pull: tl.tuple | None, D: tl.constexpr, eps: tl.float64) -> tl.tuple:
    """The pieces `x` times their rows' factors, those factors, and `_sum_pieces` of the product."""
    squares, overlap = _sum_pieces(x, pull)
    factor = range_factor(squares, D, eps)
    if tl.max((factor != 1).to(tl.int32)) > 0:  # rare, so that most tiles are summed only once
        x = [piece * factor for piece in x]
        squares, overlap = _sum_pieces(x, pull)
    return x, factor, squares, overlap
