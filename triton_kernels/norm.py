"""Kernels for `rms_norm` and `add_rms_norm`.

::

    y        = weight x scale                  scale = (mean(x^2) + eps)^(-1/2)
    d_x      = scale (pull - x scale^2 mean(x pull))        pull = weight d_y
    d_weight = sum over rows of d_y x scale

A tile holds whole rows, so each element is read once. The backward pass recomputes `scale`, and
is persistent: a program walks many tiles and leaves one partial `d_weight`. Rows too wide for a
tile have their sums taken by a launch of their own, and are then cut into blocks of columns.

The squares of a finite row can overflow or vanish. Such a row is first multiplied by a power of
two, its `factor`, which is exact and cancels in `y`. For every other row the factor is 1.
"""

import triton
import triton.language as tl
from torch import Tensor

from slotfuse.precision import wide_dtype
from slotfuse.triton_kernels.launch import ceil_div, launch, padded, row_view, triton_dtype, view
from slotfuse.triton_kernels.rows import PERSISTENT_REGISTERS, resident_programs, sum_partials
from slotfuse.triton_kernels.tiles import load_tile, store_tile

# The widest rows that stay in registers, and the block of columns for wider ones.
_WIDEST_FORWARD, _WIDEST_BACKWARD, _BLOCK = 16384, 8192, 4096
_TILE_ELEMENTS = 2048
# 16 elements a thread: two 16-byte loads of each half-precision input.
_WARP_ELEMENTS = 512
# Shared memory that each warp may fill with tiles on their way: 64 KB a multiprocessor.
_PREFETCH_BYTES_PER_WARP = 4096


@triton.jit
def two_sums(first: tl.tensor, second: tl.tensor) -> tl.tuple:
    """[R, 1] each: the row sums of two tiles, which share the barriers of one reduction."""
    return tl.split(tl.sum(tl.join(first, second), 1, keep_dims=True))


@triton.jit
def largest(squares: tl.tensor) -> tl.tensor:
    """[R, 1]: each row's largest. A warp finds that of 32-bit integers in one instruction."""
    BITS: tl.constexpr = tl.int64 if squares.dtype == tl.float64 else tl.int32
    ordered = squares.to(BITS, bitcast=True)
    return tl.max(ordered, 1, keep_dims=True).to(squares.dtype, bitcast=True)


@triton.jit
def range_factor(squares: tl.tensor, D: tl.constexpr, eps: tl.float64) -> tl.tensor:
    """What to multiply a row by so that its squares fit the dtype.

    `squares` is their sum, or the largest of them.
    """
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
    weight: tl.tuple | None, cols: tl.tensor, end: tl.tensor, WIDE: tl.constexpr
) -> tl.tensor:
    """`weight[None, cols]` up to column `end`, or ones if there is no weight."""
    if weight is None:
        return tl.full((1, 1), 1, WIDE)
    else:
        offsets = cols.to(tl.int64)[None, :] * weight[1]
        return tl.load(weight[0] + offsets, mask=(cols < end)[None, :], other=0).to(WIDE)


@triton.jit
def _load_input(
    x: tl.tuple,
    residual: tl.tuple | None,
    rows: tl.tensor,
    n_rows: tl.tensor,
    cols: tl.tensor,
    D: tl.constexpr,
    WIDE: tl.constexpr,
) -> tl.tensor:
    """What is normalised: `x`, or its sum with `residual`, rounded as the caller will get it."""
    tile = load_tile(x, rows, n_rows, cols, D).to(WIDE)
    if residual is not None:
        tile += load_tile(residual, rows, n_rows, cols, D).to(WIDE)
        if x[0].dtype == residual[0].dtype:
            tile = tile.to(x[0].dtype.element_ty).to(WIDE)
    return tile


@triton.jit
def _sum_blocks(
    inputs: tl.tuple, factor: tl.tensor, D: tl.constexpr, COLS: tl.constexpr, WIDE: tl.constexpr
) -> tl.tuple:
    """The sums of `x^2` and of `x pull` over this program's row, with `x` times `factor`."""
    x, residual, weight, d_y = inputs
    row = tl.program_id(0).to(tl.int64)
    rows = row + tl.arange(0, 1)
    squares, overlap = tl.zeros((1, COLS), WIDE), tl.zeros((1, COLS), WIDE)
    for block in range((D + COLS - 1) // COLS):
        cols = block * COLS + tl.arange(0, COLS)
        tile = _load_input(x, residual, rows, row + 1, cols, D, WIDE) * factor
        squares += tile * tile
        if d_y is not None:
            upstream = load_tile(d_y, rows, row + 1, cols, D).to(WIDE)
            overlap += tile * upstream * load_weight(weight, cols, D, WIDE)
    return tl.sum(squares), tl.sum(overlap)


@triton.jit
def _row_sums_kernel(
    inputs: tl.tuple,
    sums_out: tl.tensor,
    eps: tl.float64,
    D: tl.constexpr,
    COLS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """`_row_sums` of one wide row, which is read twice only if its factor is not 1."""
    sums_out += 3 * tl.program_id(0).to(tl.int64)
    squares, overlap = _sum_blocks(inputs, 1, D, COLS, WIDE)
    factor = range_factor(squares, D, eps)
    if factor != 1:
        squares, overlap = _sum_blocks(inputs, factor, D, COLS, WIDE)
    tl.store(sums_out, factor)
    tl.store(sums_out + 1, squares)
    tl.store(sums_out + 2, overlap)


@triton.jit
def _stored(sums: tl.tensor, which: tl.constexpr, rows: tl.tensor, n_rows: tl.tensor) -> tl.tensor:
    """[R, 1]: one of the three values that `_row_sums_kernel` found for each wide row."""
    return tl.load(sums + 3 * rows[:, None] + which, mask=rows[:, None] < n_rows, other=0)


@triton.jit
def _row_sums(
    tile: tl.tensor,
    pull: tl.tensor | None,
    sums: tl.tensor | None,
    rows: tl.tensor,
    n_rows: tl.tensor,
    D: tl.constexpr,
    eps: tl.float64,
) -> tl.tuple:
    """[R, 1] each: the factor, and with it applied the sums of `x^2` and, given, of `x pull`."""
    if sums is not None:
        factor = _stored(sums, 0, rows, n_rows)
        squares, overlap = _stored(sums, 1, rows, n_rows), _stored(sums, 2, rows, n_rows)
    else:
        factor = range_factor(largest(tile * tile), D, eps)
        tile *= factor
        if pull is None:
            squares, overlap = tl.sum(tile * tile, 1, keep_dims=True), tl.zeros_like(factor)
        else:
            squares, overlap = two_sums(tile * tile, tile * pull)
    return factor, squares, overlap


@triton.jit
def _place(D: tl.constexpr, COLS: tl.constexpr) -> tl.tuple:
    """This program's index among those with the same columns, and the columns."""
    BLOCKS: tl.constexpr = (D + COLS - 1) // COLS
    program = tl.program_id(0)
    return (program // BLOCKS).to(tl.int64), program % BLOCKS * COLS + tl.arange(0, COLS)


@triton.jit(do_not_specialize=["n_rows"])
def _forward_kernel(
    x: tl.tuple,
    residual: tl.tuple | None,
    weight: tl.tuple | None,
    sums: tl.tensor | None,
    y_out: tl.tuple,
    total_out: tl.tuple | None,
    n_rows: tl.tensor,
    eps: tl.float64,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    index, cols = _place(D, COLS)
    rows = index * ROWS + tl.arange(0, ROWS)
    tile = _load_input(x, residual, rows, n_rows, cols, D, WIDE)  # [R, C]
    gain = load_weight(weight, cols, D, WIDE)  # [1, C]
    if total_out is not None:
        store_tile(total_out, rows, n_rows, cols, D, tile)
    factor, squares, _ = _row_sums(tile, None, sums, rows, n_rows, D, eps)
    scale = inverse_rms(squares, factor, D, eps)  # [R, 1]
    store_tile(y_out, rows, n_rows, cols, D, tile * factor * scale * gain)


@triton.jit(do_not_specialize=["n_rows", "n_walkers"])
def _backward_kernel(
    x: tl.tuple,
    weight: tl.tuple | None,
    d_y: tl.tuple,
    d_stream: tl.tuple | None,
    sums: tl.tensor | None,
    d_x_out: tl.tuple,
    d_x_copy_out: tl.tuple | None,
    partials_out: tl.tensor | None,
    n_rows: tl.tensor,
    n_walkers: tl.tensor,
    eps: tl.float64,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    STAGES: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    walker, cols = _place(D, COLS)
    gain = load_weight(weight, cols, D, WIDE)  # [1, C]
    d_weight = tl.zeros((ROWS, COLS), WIDE)
    for index in tl.range(walker, tl.cdiv(n_rows.to(tl.int64), ROWS), n_walkers, num_stages=STAGES):
        rows = index * ROWS + tl.arange(0, ROWS).to(tl.int64)
        tile = load_tile(x, rows, n_rows, cols, D).to(WIDE)  # [R, C]
        upstream = load_tile(d_y, rows, n_rows, cols, D).to(WIDE)
        pull = upstream * gain
        factor, squares, overlap = _row_sums(tile, pull, sums, rows, n_rows, D, eps)
        tile *= factor
        scale = inverse_rms(squares, factor, D, eps)  # [R, 1]
        scale = tl.where(rows[:, None] < n_rows, scale, 0)  # padding is 1 / 0 at eps = 0
        d_x = input_gradient(tile, pull, scale, overlap, factor, D)
        if d_stream is not None:
            d_x += load_tile(d_stream, rows, n_rows, cols, D).to(WIDE)
        store_tile(d_x_out, rows, n_rows, cols, D, d_x)
        if d_x_copy_out is not None:
            store_tile(d_x_copy_out, rows, n_rows, cols, D, d_x)
        d_weight += upstream * (tile * scale)
    if partials_out is not None:
        tl.store(partials_out + walker * D + cols, tl.sum(d_weight, 0), mask=cols < D)


def _tiling(width: int, widest: int) -> tuple[int, int, int]:
    """The rows and columns of a tile, and the warps that share it."""
    cols = padded(width) if width <= widest else _BLOCK
    rows = max(_TILE_ELEMENTS // cols, 1)
    return rows, cols, min(rows * cols // _WARP_ELEMENTS, 16)


def _sums_of_wide_rows(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, d_y: Tensor | None, eps: float
) -> Tensor:
    width, wide = x.shape[-1], wide_dtype(x, residual, weight)
    sums = x.new_empty((x.numel() // width, 3), dtype=wide)
    launch(
        _row_sums_kernel,
        sums.shape[0],
        x.device,
        (row_view(x), row_view(residual), view(weight), row_view(d_y)),
        sums,
        eps,
        D=width,
        COLS=_BLOCK,
        WIDE=triton_dtype(wide),
        num_warps=_BLOCK // _WARP_ELEMENTS,
    )
    return sums


def forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    eps: float,
    y: Tensor,
    total: Tensor | None,
) -> None:
    width = x.shape[-1]
    n_rows = x.numel() // width
    rows, cols, warps = _tiling(width, _WIDEST_FORWARD)
    launch(
        _forward_kernel,
        ceil_div(n_rows, rows) * ceil_div(width, cols),
        x.device,
        row_view(x),
        row_view(residual),
        view(weight),
        _sums_of_wide_rows(x, residual, weight, None, eps) if cols < width else None,
        (y, width, 1),
        None if total is None else (total, width, 1),
        n_rows,
        eps,
        D=width,
        ROWS=rows,
        COLS=cols,
        WIDE=triton_dtype(wide_dtype(x, residual, weight)),
        num_warps=warps,
    )


def backward(
    x: Tensor,
    weight: Tensor | None,
    d_y: Tensor,
    d_stream: Tensor | None,
    eps: float,
    d_x: Tensor,
    d_x_copy: Tensor | None,
    d_weight: Tensor | None,
) -> None:
    width, wide = x.shape[-1], wide_dtype(x, weight)
    n_rows = x.numel() // width
    rows, cols, warps = _tiling(width, _WIDEST_BACKWARD)
    blocks, walkers = ceil_div(width, cols), ceil_div(n_rows, rows)
    partials, stages = None, 1
    if d_weight is not None:
        walkers = min(walkers, max(resident_programs(x.device, warps) // blocks, 1))
        partials = x.new_empty((walkers, width), dtype=wide)
        read = sum(tensor.element_size() for tensor in (x, d_y, d_stream) if tensor is not None)
        stages += min(_PREFETCH_BYTES_PER_WARP // (_WARP_ELEMENTS * read), 2)
    launch(
        _backward_kernel,
        walkers * blocks,
        x.device,
        row_view(x),
        view(weight),
        row_view(d_y),
        row_view(d_stream),
        _sums_of_wide_rows(x, None, weight, d_y, eps) if blocks > 1 else None,
        (d_x, width, 1),
        None if d_x_copy is None else (d_x_copy, width, 1),
        partials,
        n_rows,
        walkers,
        eps,
        D=width,
        ROWS=rows,
        COLS=cols,
        STAGES=stages,
        WIDE=triton_dtype(wide),
        num_warps=warps,
        maxnreg=PERSISTENT_REGISTERS,
    )
    if partials is not None and d_weight is not None:
        sum_partials(partials, d_weight)
