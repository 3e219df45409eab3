"""Kernels for `rms_norm` and `add_rms_norm`.

::

    y        = weight x scale                  scale = (mean(x^2) + eps)^(-1/2)
    d_x      = scale (pull - x scale^2 mean(x pull))        pull = weight d_y
    d_weight = sum over rows of d_y x scale

A tile holds whole rows, so each element is read once. The backward pass recomputes `scale`, and
is persistent: a program walks many tiles and leaves one partial `d_weight`. Rows too wide for a
tile have their sums taken by a launch of their own, and are then cut into blocks of columns.

Without a weight, the forward pass can store each row's `scale`. The backward pass then reads `y` in
place of `x`, as d_x = scale (d_y - y mean(y d_y)).

A tile is a tuple of pieces that lie side by side. Three pieces cover a width of 384 without
padding, and a row then spreads over few threads, which makes its sums cheap. rms.py has the
arithmetic, and defines a row's `factor`.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from slotfuse.precision import wide_dtype
from slotfuse.triton_kernels.dropout import Dropout, dropout_of, dropped
from slotfuse.triton_kernels.launch import (
    Constants,
    ceil_div,
    launch,
    padded,
    triton_dtype,
    view,
)
from slotfuse.triton_kernels.rms import (
    input_gradient,
    inverse_rms,
    load_row_weight,
    range_factor,
    sums_in_range,
    takes_short_vectors,
)
from slotfuse.triton_kernels.rows import (
    PERSISTENT_REGISTERS,
    dense_rows,
    resident_programs,
    sum_partials,
    sum_rows,
    vector_length,
)
from slotfuse.triton_kernels.tiles import load_tile, store_tile
from slotfuse.triton_kernels.tuning import tile_rule

# The widest rows that stay in registers, and the block of columns for wider ones.
_WIDEST_FORWARD, _WIDEST_BACKWARD, _BLOCK = 16384, 8192, 4096
# Shared memory that each warp may fill with tiles on their way: 64 KB a multiprocessor.
_PREFETCH_BYTES_PER_WARP = 4096


@dataclass(frozen=True, eq=False)
class NormSettings(Constants):
    """The width D, and in lower case the sizes of a tile: `pieces` of [rows, cols] side by side."""

    D: int
    rows: int
    cols: int
    pieces: int
    vector: int
    wide: tl.dtype


@triton.jit
def _load_input(
    x: tl.tuple,
    residual: tl.tuple | None,
    dropout: tl.tuple | None,
    rows: tl.tensor,
    n_rows: tl.tensor,
    cols: tl.tensor,
    D: tl.constexpr,
    WIDE: tl.constexpr,
) -> tl.tensor:
    """What is normalised: `x`, or its sum with `residual`, rounded as the caller will get it."""
    tile = dropped(load_tile(x, rows, n_rows, cols, D).to(WIDE), dropout, rows, cols)
    if residual is not None:
        tile += load_tile(residual, rows, n_rows, cols, D).to(WIDE)
        if x[0].dtype == residual[0].dtype:
            tile = tile.to(x[0].dtype.element_ty).to(WIDE)
    return tile


@triton.jit
def _sum_blocks(
    inputs: tl.tuple,
    dropout: tl.tuple | None,
    factor: tl.tensor,
    D: tl.constexpr,
    COLS: tl.constexpr,
    WIDE: tl.constexpr,
) -> tl.tuple:
    """The sums of `x^2` and of `x pull` over this program's row, with `x` times `factor`."""
    x, residual, weight, d_y = inputs
    row = tl.program_id(0).to(tl.int64)
    rows = row + tl.arange(0, 1)
    squares, overlap = tl.zeros((1, COLS), WIDE), tl.zeros((1, COLS), WIDE)
    for block in range((D + COLS - 1) // COLS):
        cols = block * COLS + tl.arange(0, COLS)
        tile = _load_input(x, residual, dropout, rows, row + 1, cols, D, WIDE) * factor
        squares += tile * tile
        if d_y is not None:
            upstream = load_tile(d_y, rows, row + 1, cols, D).to(WIDE)
            overlap += tile * upstream * load_row_weight(weight, cols, D, 1, WIDE)
    return tl.sum(squares), tl.sum(overlap)


@triton.jit
def _row_sums_kernel(
    inputs: tl.tuple,
    sums_out: tl.tensor,
    dropout: tl.tuple | None,
    eps: tl.float64,
    D: tl.constexpr,
    COLS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """`_row_sums` of one wide row, which is read twice only if its factor is not 1."""
    sums_out += 3 * tl.program_id(0).to(tl.int64)
    squares, overlap = _sum_blocks(inputs, dropout, 1, D, COLS, WIDE)
    factor = range_factor(squares, D, eps)
    if factor != 1:
        squares, overlap = _sum_blocks(inputs, dropout, factor, D, COLS, WIDE)
    tl.store(sums_out, factor)
    tl.store(sums_out + 1, squares)
    tl.store(sums_out + 2, overlap)


@triton.jit
def _stored(sums: tl.tensor, which: tl.constexpr, rows: tl.tensor, n_rows: tl.tensor) -> tl.tensor:
    """[R, 1]: one of the three values that `_row_sums_kernel` found for each wide row."""
    return tl.load(sums + 3 * rows[:, None] + which, mask=rows[:, None] < n_rows, other=0)


@triton.jit
def _row_sums(
    x: tl.tuple,
    pull: tl.tuple | None,
    sums: tl.tensor | None,
    rows: tl.tensor,
    n_rows: tl.tensor,
    D: tl.constexpr,
    eps: tl.float64,
) -> tl.tuple:
    """As `sums_in_range`, but a wide row has its `sums` already."""
    if sums is None:
        return sums_in_range(x, pull, D, eps)
    else:
        factor = _stored(sums, 0, rows, n_rows)
        squares, overlap = _stored(sums, 1, rows, n_rows), _stored(sums, 2, rows, n_rows)
        return [piece * factor for piece in x], factor, squares, overlap


@triton.jit
def _place(S: tl.constexpr) -> tl.tuple:
    """This program's index among those with the same columns, and the columns of each piece."""
    BLOCKS: tl.constexpr = (S.D + S.pieces * S.cols - 1) // (S.pieces * S.cols)
    first = tl.program_id(0) % BLOCKS * S.pieces
    pieces: tl.tuple = ()
    for i in tl.static_range(S.pieces):
        pieces += (tl.max_contiguous((first + i) * S.cols + tl.arange(0, S.cols), S.vector),)
    return (tl.program_id(0) // BLOCKS).to(tl.int64), pieces


@triton.jit(do_not_specialize=["n_rows"])
def _forward_kernel(
    x: tl.tuple,
    residual: tl.tuple | None,
    weight: tl.tuple | None,
    sums: tl.tensor | None,
    y_out: tl.tuple,
    total_out: tl.tuple | None,
    scales_out: tl.tensor | None,
    dropout: tl.tuple | None,
    n_rows: tl.tensor,
    eps: tl.float64,
    S: tl.constexpr,
) -> None:
    index, pieces = _place(S)
    rows = index * S.rows + tl.arange(0, S.rows)
    tile = [_load_input(x, residual, dropout, rows, n_rows, cols, S.D, S.wide) for cols in pieces]
    gain = [load_row_weight(weight, cols, S.D, S.rows, S.wide) for cols in pieces]
    if total_out is not None:
        for i in tl.static_range(S.pieces):
            store_tile(total_out, rows, n_rows, pieces[i], S.D, tile[i])
    tile, factor, squares, _ = _row_sums(tile, None, sums, rows, n_rows, S.D, eps)
    scale = inverse_rms(squares, factor, S.D, eps)  # [R, 1]
    for i in tl.static_range(S.pieces):
        store_tile(y_out, rows, n_rows, pieces[i], S.D, tile[i] * scale * gain[i])
    if scales_out is not None:
        if tl.program_id(0) % tl.cdiv(S.D, S.pieces * S.cols) == 0:
            tl.store(scales_out + rows[:, None], factor * scale, mask=rows[:, None] < n_rows)


@triton.jit(do_not_specialize=["n_rows", "n_walkers"])
def _backward_kernel(
    x: tl.tuple,
    weight: tl.tuple | None,
    d_y: tl.tuple,
    d_stream: tl.tuple | None,
    sums: tl.tensor | None,
    scales: tl.tensor | None,
    d_x_out: tl.tuple,
    d_x_copy_out: tl.tuple | None,
    partials_out: tl.tensor | None,
    dropout: tl.tuple | None,
    n_rows: tl.tensor,
    n_walkers: tl.tensor,
    eps: tl.float64,
    STAGES: tl.constexpr,
    S: tl.constexpr,
) -> None:
    walker, pieces = _place(S)
    gain = [load_row_weight(weight, cols, S.D, S.rows, S.wide) for cols in pieces]  # [R, C] each
    d_weight = [tl.zeros((S.rows, S.cols), S.wide) for cols in pieces]
    n_tiles = tl.cdiv(n_rows.to(tl.int64), S.rows)
    for index in tl.range(walker, n_tiles, n_walkers, num_stages=STAGES):
        rows = index * S.rows + tl.arange(0, S.rows).to(tl.int64)
        tile = [load_tile(x, rows, n_rows, cols, S.D).to(S.wide) for cols in pieces]
        upstream = [load_tile(d_y, rows, n_rows, cols, S.D).to(S.wide) for cols in pieces]
        pull: tl.tuple = ()
        passed: tl.tuple = ()
        for i in tl.static_range(S.pieces):
            pull += (upstream[i] * gain[i],)
            if d_stream is not None:
                passed += (load_tile(d_stream, rows, n_rows, pieces[i], S.D),)
        tile, factor, squares, overlap = _row_sums(tile, pull, sums, rows, n_rows, S.D, eps)
        scale = inverse_rms(squares, factor, S.D, eps)  # [R, 1]
        scale = tl.where(rows[:, None] < n_rows, scale, 0)  # padding is 1 / 0 at eps = 0
        if scales is not None:  # the tile is y
            factor = tl.load(scales + rows[:, None], mask=rows[:, None] < n_rows, other=0)
            scale = tl.full(scale.shape, 1, S.wide)
        summed: tl.tuple = ()
        for i in tl.static_range(S.pieces):
            d_x = input_gradient(tile[i], pull[i], scale, overlap, factor, S.D)
            if d_stream is not None:
                d_x += passed[i].to(S.wide)
            store_tile(d_x_out, rows, n_rows, pieces[i], S.D, d_x)
            if d_x_copy_out is not None:
                d_x = dropped(d_x, dropout, rows, pieces[i])
                store_tile(d_x_copy_out, rows, n_rows, pieces[i], S.D, d_x)
            summed += (d_weight[i] + upstream[i] * (tile[i] * scale),)
        d_weight = summed
    if partials_out is not None:
        for i in tl.static_range(S.pieces):
            partial = sum_rows(d_weight[i])
            tl.store(partials_out + walker * S.D + pieces[i], partial, mask=pieces[i] < S.D)


class NormTiles(NamedTuple):
    parts: int  # that the padded width is cut into. A tile has those that hold any column.
    share: int  # the elements that a thread takes of each piece
    warps: int
    stages: int = 1


_CANDIDATES = {"parts": (1, 2, 4, 8), "share": (4, 8, 16), "warps": (1, 2, 4, 8, 16)}


def _warps(width: int, parts: int, share: int, fewest: int) -> int:
    return min(max(padded(width) // (parts * share * 32), fewest), 16)


@tile_rule("rms_norm forward", **_CANDIDATES)
def _forward_tiles(width: int) -> NormTiles:
    """A piece is at least 64 columns wide, so that its rows are whole cache lines."""
    parts = min(max(padded(width) // 64, 1), 4)
    share = 16 if parts == 1 else 8
    return NormTiles(parts, share, _warps(width, parts, share, fewest=2))


@tile_rule("rms_norm backward", stages=(1, 2, 3), **_CANDIDATES)
def _backward_tiles(width: int, bytes_read: int) -> NormTiles:
    """The registers hold up to 16 elements a thread. Large programs leave few partial sums."""
    parts = 1 if width <= 64 else 4 if 4 * width <= 3 * padded(width) else 2
    pieces = ceil_div(width * parts, padded(width))
    share = 4 if pieces == 3 else 16 // pieces
    # Warps with rows of their own hide each other's loads. Those that share a row wait together.
    ahead = _PREFETCH_BYTES_PER_WARP // (pieces * share * 32 * bytes_read) if width > 1024 else 0
    fewest = 4 if takes_short_vectors(width) else 8  # those spread a row over all the warps
    return NormTiles(parts, share, _warps(width, parts, share, fewest), 1 + min(ahead, 2))


@cache
def _settings(
    width: int, block: int, tiles: NormTiles, vector: int, wide: torch.dtype
) -> tuple[int, int, NormSettings]:
    """The rows of a tile of `block` columns, how many such tiles cover the width, and the rest."""
    cols = max(padded(block) // tiles.parts, 1)
    rows, pieces = max(tiles.warps * 32 * tiles.share // cols, 1), ceil_div(block, cols)
    vector = min(vector, tiles.share, cols)
    settings = NormSettings(width, rows, cols, pieces, vector, triton_dtype(wide))
    return rows, ceil_div(width, pieces * cols), settings


def _sums_of_wide_rows(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    d_y: Tensor | None,
    eps: float,
    dropout: Dropout | None = None,
) -> Tensor:
    width, wide = x.shape[-1], wide_dtype(x, residual, weight)
    sums = x.new_empty((x.numel() // width, 3), dtype=wide)
    launch(
        _row_sums_kernel,
        sums.shape[0],
        x.device,
        (dense_rows(x), dense_rows(residual), view(weight), dense_rows(d_y)),
        sums,
        dropout,
        eps,
        D=width,
        COLS=_BLOCK,
        WIDE=triton_dtype(wide),
        num_warps=8,
    )
    return sums


def forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    eps: float,
    y: Tensor,
    total: Tensor | None,
    seed: Tensor | None = None,
    rate: float = 0.0,
    scales: Tensor | None = None,
) -> None:
    width, dropout = x.shape[-1], dropout_of(seed, rate)
    n_rows = x.numel() // width
    block = width if width <= _WIDEST_FORWARD else _BLOCK
    tiles, wide = _forward_tiles(block), wide_dtype(x, residual, weight)
    rows, blocks, settings = _settings(width, block, tiles, vector_length(y, total), wide)
    launch(
        _forward_kernel,
        ceil_div(n_rows, rows) * blocks,
        x.device,
        dense_rows(x),
        dense_rows(residual),
        view(weight),
        _sums_of_wide_rows(x, residual, weight, None, eps, dropout) if blocks > 1 else None,
        dense_rows(y),
        dense_rows(total),
        scales,
        dropout,
        n_rows,
        eps,
        S=settings,
        num_warps=tiles.warps,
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
    seed: Tensor | None = None,
    rate: float = 0.0,
    scales: Tensor | None = None,
) -> None:
    """With the forward pass's `scales`, `x` is its output `y`."""
    width, wide = x.shape[-1], wide_dtype(x, weight, scales)
    eps = eps if scales is None else 1.0  # which leaves every row of y a factor of 1
    n_rows = x.numel() // width
    block = width if width <= _WIDEST_BACKWARD else _BLOCK
    read = sum(tensor.element_size() for tensor in (x, d_y, d_stream) if tensor is not None)
    tiles = _backward_tiles(block, read)
    rows, blocks, settings = _settings(width, block, tiles, vector_length(d_x, d_x_copy), wide)
    walkers, partials = ceil_div(n_rows, rows), None
    if d_weight is not None:
        walkers = min(walkers, max(resident_programs(x.device, tiles.warps) // blocks, 1))
        partials = x.new_empty((walkers, width), dtype=wide)
    launch(
        _backward_kernel,
        walkers * blocks,
        x.device,
        dense_rows(x),
        view(weight),
        dense_rows(d_y),
        dense_rows(d_stream),
        _sums_of_wide_rows(x, None, weight, d_y, eps) if blocks > 1 else None,
        scales,
        dense_rows(d_x),
        dense_rows(d_x_copy),
        partials,
        dropout_of(seed, rate),
        n_rows,
        walkers,
        eps,
        STAGES=1 if partials is None else tiles.stages,
        S=settings,
        num_warps=tiles.warps,
        maxnreg=PERSISTENT_REGISTERS,
    )
    if partials is not None and d_weight is not None:
        sum_partials(partials, d_weight)
