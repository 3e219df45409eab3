"""Kernels for `swiglu`: out = gate * sigmoid(gate) * up."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from slotfuse.precision import wide_dtype
from slotfuse.triton_kernels.launch import ceil_div, launch, padded, row_view, triton_dtype
from slotfuse.triton_kernels.tiles import load_tile, store_tile
from slotfuse.triton_kernels.tuning import tile_rule


@triton.jit
def _own_tile(D: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr) -> tl.tuple:
    """This program's rows and columns. Neighbouring programs continue the same rows."""
    across: tl.constexpr = (D + COLS - 1) // COLS
    rows = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return rows, tl.program_id(0) % across * COLS + tl.arange(0, COLS)


@triton.jit(do_not_specialize=["n_rows"])
def _forward_kernel(
    gates: tl.tuple,
    ups: tl.tuple,
    out: tl.tuple,
    n_rows: tl.tensor,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    rows, cols = _own_tile(D, ROWS, COLS)
    gate = load_tile(gates, rows, n_rows, cols, D).to(WIDE)
    up = load_tile(ups, rows, n_rows, cols, D).to(WIDE)
    store_tile(out, rows, n_rows, cols, D, gate * tl.sigmoid(gate) * up)


@triton.jit(do_not_specialize=["n_rows"])
def _backward_kernel(
    gates: tl.tuple,
    ups: tl.tuple,
    d_outs: tl.tuple,
    d_gate_out: tl.tuple,
    d_up_out: tl.tuple,
    d_padding_out: tl.tuple | None,
    out: tl.tuple | None,
    n_rows: tl.tensor,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    WIDE: tl.constexpr,
    PADDING: tl.constexpr,
) -> None:
    rows, cols = _own_tile(D, ROWS, COLS)
    gate = load_tile(gates, rows, n_rows, cols, D).to(WIDE)
    up = load_tile(ups, rows, n_rows, cols, D).to(WIDE)
    d_out = load_tile(d_outs, rows, n_rows, cols, D).to(WIDE)
    opened = tl.sigmoid(gate)
    active = gate * opened
    store_tile(d_gate_out, rows, n_rows, cols, D, d_out * up * (opened + active * (1 - opened)))
    store_tile(d_up_out, rows, n_rows, cols, D, d_out * active)
    if out is not None:
        store_tile(out, rows, n_rows, cols, D, active * up)
    if d_padding_out is not None:
        covered: tl.constexpr = (D + COLS - 1) // COLS * COLS  # by the programs of these rows
        for start in range(0, PADDING, covered):
            zeros = tl.zeros((ROWS, COLS), WIDE)
            store_tile(d_padding_out, rows, n_rows, start + cols, PADDING, zeros)


class SwigluTiles(NamedTuple):
    elements: int
    columns: int
    warps: int


@tile_rule("swiglu", elements=(512, 1024, 2048, 4096), columns=(64, 128, 512), warps=(2, 4, 8))
def _tiles(width: int) -> SwigluTiles:
    """Tiles are as wide as they can be without hanging over the end of a row."""
    return SwigluTiles(elements=1024, columns=min(max(width & -width, 128), 512), warps=4)


def _run(kernel: Any, gate: Tensor, up: Tensor, *rest: Tensor | None, **constants: int) -> None:
    if gate.numel() == 0:
        return
    width = gate.shape[-1]
    n_rows, tiles = gate.numel() // width, _tiles(width)
    cols = min(tiles.columns, padded(width))
    rows = tiles.elements // cols
    launch(
        kernel,
        ceil_div(n_rows, rows) * ceil_div(width, cols),
        gate.device,
        *map(row_view, (gate, up, *rest)),
        n_rows,
        D=width,
        ROWS=rows,
        COLS=cols,
        WIDE=triton_dtype(wide_dtype(gate, up)),
        num_warps=tiles.warps,
        **constants,
    )


def forward(gate: Tensor, up: Tensor, out: Tensor) -> None:
    _run(_forward_kernel, gate, up, out)


def backward(
    gate: Tensor,
    up: Tensor,
    d_out: Tensor,
    d_gate: Tensor,
    d_up: Tensor,
    d_padding: Tensor | None = None,
    out: Tensor | None = None,
) -> None:
    """Also fills `d_padding` with zeros, and `out` with the forward's result, if they are given."""
    padding = 0 if d_padding is None else d_padding.shape[-1]
    outputs = d_gate, d_up, d_padding if padding else None, out
    _run(_backward_kernel, gate, up, d_out, *outputs, PADDING=padding)
