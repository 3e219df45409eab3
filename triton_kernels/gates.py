"""Kernels for `slot_gates`: write = softmax(route) * sigmoid(eta), log_keep = log(1 - write)."""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from slotfuse.precision import log_keep_floor, wide_dtype
from slotfuse.triton_kernels.launch import ceil_div, launch, padded, row_view, triton_dtype
from slotfuse.triton_kernels.products import softmax_over_slots
from slotfuse.triton_kernels.tiles import load_tile, store_tile
from slotfuse.triton_kernels.tuning import RowTiles, tile_rule


@triton.jit
def _gates(
    route_logits: tl.tuple,
    eta_logits: tl.tuple,
    rows: tl.tensor,
    n_rows: tl.tensor,
    slots: tl.tensor,
    M: tl.constexpr,
    WIDE: tl.constexpr,
) -> tl.tuple:
    """The softmax, 1 - softmax, the sigmoid and 1 - sigmoid, none of them by cancellation."""
    route = softmax_over_slots(load_tile(route_logits, rows, n_rows, slots, M).to(WIDE), M)
    dominant = route > 0.75
    others = tl.where(dominant, tl.sum(tl.where(dominant, 0, route), 1, keep_dims=True), 1 - route)
    eta = load_tile(eta_logits, rows, n_rows, tl.arange(0, 1), 1).to(WIDE)  # [R, 1]
    small = tl.exp(-tl.abs(eta))
    opened = tl.where(eta < 0, small, 1) / (1 + small)
    closed = tl.where(eta < 0, 1, small) / (1 + small)
    return route, others, opened, closed


@triton.jit(do_not_specialize=["n_rows"])
def _forward_kernel(
    route_logits: tl.tuple,
    eta_logits: tl.tuple,
    write_out: tl.tuple,
    log_keep_out: tl.tuple,
    n_rows: tl.tensor,
    M: tl.constexpr,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
    LEAST_KEEP: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    slots = tl.arange(0, SLOTS)
    route, others, opened, closed = _gates(route_logits, eta_logits, rows, n_rows, slots, M, WIDE)
    write = route * opened
    keep = closed + opened * others
    # log1p(-write) as the odd series in write / (2 - write): log(keep) would round it away.
    s = write / (2 - write)
    series = -2 * s * (1 + s * s * (1 + s * s * 0.6) / 3)
    log_keep = tl.where(write < 0.01, series, tl.log(tl.where(keep < LEAST_KEEP, LEAST_KEEP, keep)))
    store_tile(write_out, rows, n_rows, slots, M, write)
    store_tile(log_keep_out, rows, n_rows, slots, M, log_keep)


@triton.jit(do_not_specialize=["n_rows"])
def _backward_kernel(
    route_logits: tl.tuple,
    eta_logits: tl.tuple,
    d_write: tl.tuple | None,
    d_log_keep: tl.tuple | None,
    d_route_out: tl.tuple,
    d_eta_out: tl.tuple,
    n_rows: tl.tensor,
    M: tl.constexpr,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
    LEAST_KEEP: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    slots = tl.arange(0, SLOTS)
    route, others, opened, closed = _gates(route_logits, eta_logits, rows, n_rows, slots, M, WIDE)
    d_total = tl.zeros((ROWS, SLOTS), WIDE)  # by write, through both outputs
    if d_write is not None:
        d_total += load_tile(d_write, rows, n_rows, slots, M)
    if d_log_keep is not None:
        keep = closed + opened * others
        d_keep = load_tile(d_log_keep, rows, n_rows, slots, M) / tl.maximum(keep, LEAST_KEEP)
        d_total -= tl.where(keep < LEAST_KEEP, 0, d_keep)

    # d_route_i = pull_i - route_i sum(pull), with the dominant slot's own term taken out by hand.
    pull = d_total * route * opened
    total = tl.sum(pull, 1, keep_dims=True)
    dominant = route > 0.75
    rest = tl.sum(tl.where(dominant, 0, pull), 1, keep_dims=True)
    d_route = tl.where(dominant, pull * others - route * rest, pull - route * total)
    store_tile(d_route_out, rows, n_rows, slots, M, d_route)
    store_tile(d_eta_out, rows, n_rows, tl.arange(0, 1), 1, total * closed)


@tile_rule("slot_gates", elements=(256, 512, 1024, 2048), warps=(1, 2, 4, 8))
def _tiles(slots: int) -> RowTiles:
    return RowTiles(elements=1024, warps=4 if slots <= 1024 else 8)


def _run(kernel: Any, route_logits: Tensor, eta_logits: Tensor, *rest: Tensor | None) -> None:
    n_slots, n_rows = route_logits.shape[-1], eta_logits.numel()
    wide = wide_dtype(route_logits, eta_logits)
    slots = padded(n_slots)
    tiles = _tiles(slots)
    rows = max(tiles.elements // slots, 1)
    launch(
        kernel,
        ceil_div(n_rows, rows),
        route_logits.device,
        *map(row_view, (route_logits, eta_logits, *rest)),
        n_rows,
        M=n_slots,
        ROWS=rows,
        SLOTS=slots,
        LEAST_KEEP=math.exp(log_keep_floor(wide)),
        WIDE=triton_dtype(wide),
        num_warps=tiles.warps,
    )


def forward(route_logits: Tensor, eta_logits: Tensor, write: Tensor, log_keep: Tensor) -> None:
    _run(_forward_kernel, route_logits, eta_logits, write, log_keep)


def backward(
    route_logits: Tensor,
    eta_logits: Tensor,
    d_write: Tensor | None,
    d_log_keep: Tensor | None,
    d_route: Tensor,
    d_eta: Tensor,
) -> None:
    _run(_backward_kernel, route_logits, eta_logits, d_write, d_log_keep, d_route, d_eta)
