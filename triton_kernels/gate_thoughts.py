"""Kernels for `gate_thoughts`. A program serves some slots, which are the rows of its tiles."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from slotfuse.precision import wide_dtype
from slotfuse.triton_kernels.launch import ceil_div, launch, padded, row_view, triton_dtype, view
from slotfuse.triton_kernels.tiles import load_tile, store_tile
from slotfuse.triton_kernels.tuning import RowTiles, tile_rule


@triton.jit
def _shift_probs(
    inputs: tl.tuple, rows: tl.tensor, sizes: tl.tuple, WIDE: tl.constexpr
) -> tl.tensor:
    """[R, 1]"""
    n_rows, S, front = sizes
    prior = inputs[4]
    logits = load_tile(inputs[2], rows, n_rows, tl.arange(0, 1), 1).to(WIDE)
    slots = rows[:, None] % S
    return tl.where(slots < front, 1, tl.sigmoid(logits + tl.load(prior[0] + slots * prior[1])))


@triton.jit
def _load_blend(
    inputs: tl.tuple,
    rows: tl.tensor,
    n_rows: tl.tensor,
    cols: tl.tensor,
    D: tl.constexpr,
    WIDE: tl.constexpr,
) -> tl.tuple:
    """The candidate, the gate, and the old thought less the candidate."""
    candidate = load_tile(inputs[0], rows, n_rows, cols, D).to(WIDE)
    gate = tl.sigmoid(load_tile(inputs[1], rows, n_rows, cols, D).to(WIDE))
    return candidate, gate, load_tile(inputs[3], rows, n_rows, cols, D).to(WIDE) - candidate


@triton.jit(do_not_specialize=["n_rows", "S", "front"])
def _forward_kernel(
    inputs: tl.tuple,
    outputs: tl.tuple,
    n_rows: tl.tensor,
    S: tl.tensor,
    front: tl.tensor,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    shift_probs = _shift_probs(inputs, rows, (n_rows, S, front), WIDE)
    for start in range(0, D, COLS):
        cols = start + tl.arange(0, COLS)
        candidate, gate, gap = _load_blend(inputs, rows, n_rows, cols, D, WIDE)
        store_tile(outputs[0], rows, n_rows, cols, D, candidate + gate * gap)
        store_tile(outputs[1], rows, n_rows, cols, D, gate)
    store_tile(outputs[2], rows, n_rows, tl.arange(0, 1), 1, shift_probs)


@triton.jit
def _upstream(
    matrix: tl.tuple | None,
    rows: tl.tensor,
    n_rows: tl.tensor,
    cols: tl.tensor,
    D: tl.constexpr,
    WIDE: tl.constexpr,
) -> tl.tensor:
    if matrix is None:
        return tl.zeros((1, 1), WIDE)
    else:
        return load_tile(matrix, rows, n_rows, cols, D).to(WIDE)


@triton.jit(do_not_specialize=["n_rows", "S", "front"])
def _backward_kernel(
    inputs: tl.tuple,
    d_updated: tl.tuple | None,
    d_gate: tl.tuple | None,
    d_shift_probs: tl.tuple | None,
    gradients: tl.tuple,
    n_rows: tl.tensor,
    S: tl.tensor,
    front: tl.tensor,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    rows, one = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, 1)
    p = _shift_probs(inputs, rows, (n_rows, S, front), WIDE)
    d_shift_logits = _upstream(d_shift_probs, rows, n_rows, one, 1, WIDE) * p * (1 - p)
    for start in range(0, D, COLS):
        cols = start + tl.arange(0, COLS)
        _, gate, gap = _load_blend(inputs, rows, n_rows, cols, D, WIDE)
        upstream = _upstream(d_updated, rows, n_rows, cols, D, WIDE)
        pull = upstream * gap + _upstream(d_gate, rows, n_rows, cols, D, WIDE)
        store_tile(gradients[0], rows, n_rows, cols, D, upstream * (1 - gate))
        store_tile(gradients[1], rows, n_rows, cols, D, pull * gate * (1 - gate))
        store_tile(gradients[3], rows, n_rows, cols, D, upstream * gate)
    store_tile(gradients[2], rows, n_rows, one, 1, d_shift_logits)


@tile_rule("gate_thoughts", elements=(512, 1024, 2048, 4096), warps=(1, 2, 4, 8))
def _tiles() -> RowTiles:
    return RowTiles(1024, 4)


def _launch(kernel: Any, inputs: tuple[Tensor, ...], front: int, *results: Any) -> None:
    *matrices, prior = inputs
    (batch, slots, width), tiles = inputs[0].shape, _tiles()
    cols = min(padded(width), tiles.elements)
    rows = tiles.elements // cols
    launch(
        kernel,
        ceil_div(batch * slots, rows),
        prior.device,
        (*map(row_view, matrices), view(prior)),
        *results,
        batch * slots,
        slots,
        front,
        D=width,
        ROWS=rows,
        COLS=cols,
        WIDE=triton_dtype(wide_dtype(*inputs)),
        num_warps=tiles.warps,
    )


def forward(inputs: tuple[Tensor, ...], front: int, outputs: tuple[Tensor, ...]) -> None:
    """The shifts' logits and probabilities are ``[B, S, 1]`` here, as are their gradients below."""
    _launch(_forward_kernel, inputs, front, tuple(map(row_view, outputs)))


def backward(
    inputs: tuple[Tensor, ...],
    front: int,
    upstream: tuple[Tensor | None, ...],
    gradients: tuple[Tensor, ...],
) -> None:
    _launch(_backward_kernel, inputs, front, *map(row_view, upstream), (*map(row_view, gradients),))
