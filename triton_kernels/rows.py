"""Tiles of rows that lie anywhere in memory, and sums over all rows in a fixed order."""

import math
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from slotfuse.triton_kernels.launch import View, ceil_div, launch, padded, row_view, view
from slotfuse.triton_kernels.tiles import load_tile

PERSISTENT_REGISTERS = 128
"""A persistent kernel's cap per thread. One more would leave a quarter of its programs waiting."""

_REGISTERS_PER_MULTIPROCESSOR = 65536
_SUM_TILE_ELEMENTS = 8192


@triton.jit
def load_rows(
    starts: tl.tensor, stride: tl.tensor, wanted: tl.tensor, cols: tl.tensor, n_cols: tl.tensor
) -> tl.tensor:
    """Columns `cols` of the rows that `starts` points to, and zero where not `wanted`."""
    inside = wanted[:, None] & (cols < n_cols)[None, :]
    return tl.load(starts[:, None] + cols.to(tl.int64)[None, :] * stride, mask=inside, other=0)


@triton.jit
def store_rows(
    starts: tl.tensor, wanted: tl.tensor, cols: tl.tensor, n_cols: tl.tensor, tile: tl.tensor
) -> None:
    """The counterpart of `load_rows`, for dense rows. It rounds to their dtype."""
    inside = wanted[:, None] & (cols < n_cols)[None, :]
    tl.store(starts[:, None] + cols[None, :], tile.to(starts.dtype.element_ty), mask=inside)


@triton.jit
def sum_rows(tile: tl.tensor) -> tl.tensor:
    """`tl.sum(tile, 0)` for rows that lie in different warps, by adding them in pairs.

    That moves the tile through shared memory once. `tl.sum` meets many bank conflicts there.
    """
    if tile.shape[0] == 1:
        return tile.reshape(tile.shape[1])
    else:
        upper, lower = tile.reshape(2, tile.shape[0] // 2, tile.shape[1]).permute(1, 2, 0).split()
        return sum_rows(upper + lower)


@triton.jit(do_not_specialize=["n_rows"])
def _sum_kernel(
    partials: tl.tuple,
    total_out: tl.tensor,
    n_rows: tl.tensor,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    cols = tl.program_id(0).to(tl.int64) * COLS + tl.arange(0, COLS)
    total = tl.zeros((ROWS, COLS), partials[0].dtype.element_ty)
    for start in range(0, n_rows, ROWS):
        total += load_tile(partials, start + tl.arange(0, ROWS), n_rows, cols, D)
    tl.store(total_out + cols, tl.sum(total, 0).to(total_out.dtype.element_ty), mask=cols < D)


def sum_partials(partials: Tensor, total: Tensor) -> None:
    """Add up the rows of `partials`, one from each program, into the dense `total`."""
    n_rows, width = partials.shape
    # About a program per multiprocessor, each reading whole 32-byte sectors in one or two tiles.
    cols = min(max(padded(width) // 128, 8), 1024)
    launch(
        _sum_kernel,
        ceil_div(width, cols),
        total.device,
        (partials, tl.constexpr(width), 1),
        total,
        n_rows,
        D=width,
        ROWS=_SUM_TILE_ELEMENTS // cols,
        COLS=cols,
        num_warps=16,
    )


@cache
def resident_programs(device: torch.device, num_warps: int) -> int:
    """How many programs run at once: the grid of a persistent kernel."""
    per_multiprocessor = _REGISTERS_PER_MULTIPROCESSOR // (PERSISTENT_REGISTERS * 32 * num_warps)
    if device.type != "cuda":
        return per_multiprocessor
    return per_multiprocessor * torch.cuda.get_device_properties(device).multi_processor_count


def dense_view(tensor: Tensor | None) -> View | None:
    """As `view`, but a contiguous tensor's strides after the first are compile-time constants.

    That saves registers and arithmetic, and Triton vectorises over a run-time stride only if 16
    divides it. Only the sizes of the first two dimensions may vary without a new compilation.
    """
    if tensor is None or not tensor.is_contiguous():
        return view(tensor)
    strides = [math.prod(tensor.shape[dim + 1 :]) for dim in range(tensor.ndim)]
    return tensor, strides[0], *map(tl.constexpr, strides[1:])


def dense_rows(tensor: Tensor | None) -> View | None:
    """As `row_view`, but the stride of rows without gaps is compiled in, as in `dense_view`."""
    if tensor is None or not tensor.is_contiguous():
        return row_view(tensor)
    return tensor, tl.constexpr(tensor.shape[-1]), 1


def vector_length(*outputs: Tensor | None) -> int:
    """How many neighbouring elements a thread should take: 16 bytes of the widest output.

    With more, Triton would pass that output through shared memory to store it.
    """
    return 16 // max(output.element_size() for output in outputs if output is not None)
