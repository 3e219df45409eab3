"""Kernels for `stack_weights`. A program serves a band of rows of one matrix.

The matrices arrive as a tuple of pointers, from which each program picks its own.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from slotfuse.precision import wide_dtype
from slotfuse.triton_kernels.launch import ceil_div, launch, padded, triton_dtype, view
from slotfuse.triton_kernels.tiles import load_tile, store_tile
from slotfuse.triton_kernels.tuning import RowTiles, tile_rule


@triton.jit
def _pick(pointers: tl.tuple, index: tl.tensor) -> tl.tensor:
    """`pointers[index]`, for an index that is not known while compiling."""
    address = tl.zeros((), tl.int64)
    for i in tl.static_range(len(pointers)):
        address += pointers[i].to(tl.int64) * (index == i).to(tl.int64)
    return address.to(pointers[0].dtype)


@triton.jit
def _locate(
    weights: tl.tuple, stacks: tl.tuple, R: tl.constexpr, C: tl.constexpr, ROWS: tl.constexpr
) -> tl.tuple:
    """This program's matrix, its layer, its rows, and its part of the layer's stack."""
    PARTS: tl.constexpr = len(weights) // len(stacks)
    BANDS: tl.constexpr = (R + ROWS - 1) // ROWS
    index, band = tl.program_id(0) // BANDS, tl.program_id(0) % BANDS
    part = _pick(stacks, index // PARTS) + (index % PARTS).to(tl.int64) * (R * C)
    return index, index // PARTS, band * ROWS + tl.arange(0, ROWS), (part, C, 1)


@triton.jit
def _forward_kernel(
    weights: tl.tuple,
    scales: tl.tuple | None,
    stacks_out: tl.tuple,
    R: tl.constexpr,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    index, layer, rows, part = _locate(weights, stacks_out, R, C, ROWS)
    for start in range(0, C, COLS):
        cols = start + tl.arange(0, COLS)
        tile = load_tile((_pick(weights, index), C, 1), rows, R, cols, C).to(WIDE)
        if scales is not None:
            tile *= load_tile(scales, layer + 0 * rows, len(stacks_out), cols, C).to(WIDE)
        store_tile(part, rows, R, cols, C, tile)


@triton.jit
def _backward_kernel(
    weights: tl.tuple,
    scales: tl.tuple | None,
    d_stacks: tl.tuple,
    d_weights_out: tl.tensor,
    partials_out: tl.tensor,
    R: tl.constexpr,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    index, layer, rows, part = _locate(weights, d_stacks, R, C, ROWS)
    for start in range(0, C, COLS):
        cols = start + tl.arange(0, COLS)
        tile = load_tile(part, rows, R, cols, C).to(WIDE)
        if scales is not None:
            weight = load_tile((_pick(weights, index), C, 1), rows, R, cols, C).to(WIDE)
            partial = partials_out + tl.program_id(0).to(tl.int64) * C + cols
            tl.store(partial, tl.sum(tile * weight, 0), mask=cols < C)
            tile *= load_tile(scales, layer + 0 * rows, len(d_stacks), cols, C).to(WIDE)
        store_tile((d_weights_out + index.to(tl.int64) * (R * C), C, 1), rows, R, cols, C, tile)


BAND = 32
"""The rows that a program takes."""


@tile_rule("stack_weights", elements=(1024, 2048, 4096, 8192), warps=(2, 4, 8))
def _tiles() -> RowTiles:
    return RowTiles(4096, 8)


def _launch(kernel: Any, weights: Sequence[Tensor], scales: Tensor | None, *others: Any) -> None:
    (rows, cols), tiles = weights[0].shape, _tiles()
    launch(
        kernel,
        len(weights) * ceil_div(rows, BAND),
        weights[0].device,
        tuple(weight.contiguous() for weight in weights),
        view(scales),
        *others,
        R=rows,
        C=cols,
        ROWS=BAND,
        COLS=min(padded(cols), tiles.elements // BAND),
        WIDE=triton_dtype(wide_dtype(weights[0], scales)),
        num_warps=tiles.warps,
    )


def forward(weights: Sequence[Tensor], scales: Tensor | None, stacks: Sequence[Tensor]) -> None:
    _launch(_forward_kernel, weights, scales, tuple(stacks))


def backward(
    weights: Sequence[Tensor],
    scales: Tensor | None,
    d_stacks: Sequence[Tensor],
    d_weights: Tensor,
    d_scales: Tensor,
) -> None:
    bands = len(weights) // len(d_stacks) * ceil_div(weights[0].shape[0], BAND)
    partials = d_scales.new_empty(len(d_scales), bands, d_scales.shape[1])
    dense = tuple(d_stack.contiguous() for d_stack in d_stacks)
    _launch(_backward_kernel, weights, scales, dense, d_weights, partials)
    if scales is not None:
        torch.sum(partials, 1, out=d_scales)
