"""Kernels for `rms_norm` and `add_rms_norm`.

::

    y        = weight x scale                  scale = (mean(x^2) + eps)^(-1/2)
    d_x      = scale (pull - x scale^2 mean(x pull))        pull = weight d_y
    d_weight = sum over rows of d_y x scale

A tile holds whole rows, so each element is read once. The backward pass recomputes `scale`, and
is persistent: a program walks many tiles and leaves one partial `d_weight`. Rows too wide for a
tile have their two sums taken by a launch of their own, and are then cut into blocks of columns.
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
def inverse_rms(squares: tl.tensor, D: tl.constexpr, eps: tl.float64) -> tl.tensor:
    """`scale`, from a row's sum of squares."""
    mean = squares / D + tl.full((), eps, squares.dtype)
    if squares.dtype == tl.float64:  # rsqrt is approximate in every dtype
        return 1 / tl.sqrt(mean)
    else:
        return tl.rsqrt(mean)


@triton.jit
def input_gradient(
    x: tl.tensor, pull: tl.tensor, scale: tl.tensor, overlap: tl.tensor, D: tl.constexpr
) -> tl.tensor:
    """`d_x`, where `overlap` is the row's sum of `x pull`."""
    return scale * (pull - x * (scale * (scale * overlap) / D))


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
def _row_sums_kernel(
    x: tl.tuple,
    residual: tl.tuple | None,
    weight: tl.tuple | None,
    d_y: tl.tuple | None,
    sums_out: tl.tensor,
    D: tl.constexpr,
    COLS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """One wide row's sums of `x^2` and of `x pull`."""
    row = tl.program_id(0).to(tl.int64)
    rows = row + tl.arange(0, 1)
    squares, overlap = tl.zeros((1, COLS), WIDE), tl.zeros((1, COLS), WIDE)
    for block in range((D + COLS - 1) // COLS):
        cols = block * COLS + tl.arange(0, COLS)
        tile = _load_input(x, residual, rows, row + 1, cols, D, WIDE)
        squares += tile * tile
        if d_y is not None:
            upstream = load_tile(d_y, rows, row + 1, cols, D).to(WIDE)
            overlap += tile * upstream * load_weight(weight, cols, D, WIDE)
    tl.store(sums_out + 2 * row, tl.sum(squares))
    tl.store(sums_out + 2 * row + 1, tl.sum(overlap))


@triton.jit
def _sum_over_row(
    terms: tl.tensor,
    sums: tl.tensor | None,
    which: tl.constexpr,
    rows: tl.tensor,
    n_rows: tl.tensor,
) -> tl.tensor:
    """[R, 1]: the sum of `terms`, or that which `_row_sums_kernel` took over the whole row."""
    if sums is None:
        return tl.sum(terms, 1, keep_dims=True)
    else:
        return tl.load(sums + 2 * rows[:, None] + which, mask=rows[:, None] < n_rows, other=0)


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
    scale = inverse_rms(_sum_over_row(tile * tile, sums, 0, rows, n_rows), D, eps)  # [R, 1]
    store_tile(y_out, rows, n_rows, cols, D, tile * scale * gain)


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
        scale = inverse_rms(_sum_over_row(tile * tile, sums, 0, rows, n_rows), D, eps)  # [R, 1]
        scale = tl.where(rows[:, None] < n_rows, scale, 0)  # padding is 1 / 0 at eps = 0
        overlap = _sum_over_row(tile * pull, sums, 1, rows, n_rows)
        d_x = input_gradient(tile, pull, scale, overlap, D)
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


def _row_sums(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, d_y: Tensor | None
) -> Tensor:
    width, wide = x.shape[-1], wide_dtype(x, residual, weight)
    sums = x.new_empty((x.numel() // width, 2), dtype=wide)
    launch(
        _row_sums_kernel,
        sums.shape[0],
        x.device,
        row_view(x),
        row_view(residual),
        view(weight),
        row_view(d_y),
        sums,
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
        _row_sums(x, residual, weight, None) if cols < width else None,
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
        _row_sums(x, None, weight, d_y) if blocks > 1 else None,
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
