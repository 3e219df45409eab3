"""Kernels for `slot_gates`.

::

    route = softmax(route_logits)       gates    = route sigmoid(eta_logits)
    write = gates sigmoid(rate_logits)  log_keep = log(1 - write)
"""

import math
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from slotfuse.precision import log_keep_floor, wide_dtype
from slotfuse.triton_kernels.launch import ceil_div, launch, padded, row_view, triton_dtype, view
from slotfuse.triton_kernels.products import softmax_over_slots
from slotfuse.triton_kernels.rows import sum_partials
from slotfuse.triton_kernels.tiles import load_tile, store_tile
from slotfuse.triton_kernels.tuning import RowTiles, tile_rule

Logits = tuple[Tensor, Tensor, Tensor | None]
"""Those of the route, of eta and of the rates."""


@triton.jit
def _sigmoid(logits: tl.tensor) -> tl.tuple:
    """The sigmoid, and 1 - sigmoid without cancellation."""
    small = tl.exp(-tl.abs(logits))
    return tl.where(logits < 0, small, 1) / (1 + small), tl.where(logits < 0, 1, small) / (
        1 + small
    )


@triton.jit
def gate_factors(route_logits: tl.tensor, eta_logits: tl.tensor, M: tl.constexpr) -> tl.tuple:
    """The softmax, 1 - softmax, the sigmoid and 1 - sigmoid, none of them by cancellation."""
    route = softmax_over_slots(route_logits, M)
    dominant = route > 0.75
    others = tl.where(dominant, tl.sum(tl.where(dominant, 0, route), 1, keep_dims=True), 1 - route)
    opened, closed = _sigmoid(eta_logits)
    return route, others, opened, closed


@triton.jit
def load_rates(
    rate_logits: tl.tuple | None, slots: tl.tensor, M: tl.constexpr, WIDE: tl.constexpr
) -> tl.tuple:
    """[1, M] each: the rates and 1 - rates. Without logits, every rate is 1."""
    if rate_logits is None:
        return tl.full((1, 1), 1, WIDE), tl.zeros((1, 1), WIDE)
    else:
        offsets = slots.to(tl.int64)[None, :] * rate_logits[1]
        return _sigmoid(tl.load(rate_logits[0] + offsets, (slots < M)[None, :], 0).to(WIDE))


@triton.jit
def _load_factors(
    logits: tl.tuple,
    rows: tl.tensor,
    n_rows: tl.tensor,
    slots: tl.tensor,
    M: tl.constexpr,
    WIDE: tl.constexpr,
) -> tl.tuple:
    route_logits = load_tile(logits[0], rows, n_rows, slots, M).to(WIDE)  # [R, M]
    eta_logits = load_tile(logits[1], rows, n_rows, tl.arange(0, 1), 1).to(WIDE)  # [R, 1]
    return gate_factors(route_logits, eta_logits, M)


@triton.jit(do_not_specialize=["n_rows"])
def _forward_kernel(
    logits: tl.tuple,
    rate_logits: tl.tuple | None,
    write_out: tl.tuple,
    log_keep_out: tl.tuple,
    gates_out: tl.tuple | None,
    route_out: tl.tuple | None,
    n_rows: tl.tensor,
    M: tl.constexpr,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
    LEAST_KEEP: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    slots = tl.arange(0, SLOTS)
    route, others, opened, closed = _load_factors(logits, rows, n_rows, slots, M, WIDE)
    rate, slack = load_rates(rate_logits, slots, M, WIDE)
    write = route * opened * rate
    keep = slack + rate * (closed + opened * others)
    # log1p(-write) as the odd series in write / (2 - write): log(keep) would round it away.
    s = write / (2 - write)
    series = -2 * s * (1 + s * s * (1 + s * s * 0.6) / 3)
    log_keep = tl.where(write < 0.01, series, tl.log(tl.where(keep < LEAST_KEEP, LEAST_KEEP, keep)))
    store_tile(write_out, rows, n_rows, slots, M, write)
    store_tile(log_keep_out, rows, n_rows, slots, M, log_keep)
    if gates_out is not None:
        store_tile(gates_out, rows, n_rows, slots, M, route * opened)
        store_tile(route_out, rows, n_rows, slots, M, route)


@triton.jit(do_not_specialize=["n_rows"])
def _backward_kernel(
    logits: tl.tuple,
    rate_logits: tl.tuple | None,
    d_write: tl.tuple | None,
    d_log_keep: tl.tuple | None,
    d_gates: tl.tuple | None,
    d_route: tl.tuple | None,
    d_route_logits_out: tl.tuple,
    d_eta_logits_out: tl.tuple,
    partials_out: tl.tuple | None,
    n_rows: tl.tensor,
    M: tl.constexpr,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
    LEAST_KEEP: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    rows, slots = program * ROWS + tl.arange(0, ROWS), tl.arange(0, SLOTS)
    route, others, opened, closed = _load_factors(logits, rows, n_rows, slots, M, WIDE)
    rate, slack = load_rates(rate_logits, slots, M, WIDE)
    d_total = tl.zeros((ROWS, SLOTS), WIDE)  # by write, through both outputs
    if d_write is not None:
        d_total += load_tile(d_write, rows, n_rows, slots, M)
    if d_log_keep is not None:
        keep = slack + rate * (closed + opened * others)
        d_keep = load_tile(d_log_keep, rows, n_rows, slots, M) / tl.maximum(keep, LEAST_KEEP)
        d_total -= tl.where(keep < LEAST_KEEP, 0, d_keep)

    # A value's pull is its gradient times itself, which is the gradient of its logarithm.
    pull = d_total * route * opened * rate
    if partials_out is not None:
        tl.store(partials_out[0] + program * M + slots, tl.sum(pull * slack, 0), mask=slots < M)
    if d_gates is not None:
        pull += load_tile(d_gates, rows, n_rows, slots, M) * route * opened
    total = tl.sum(pull, 1, keep_dims=True)
    store_tile(d_eta_logits_out, rows, n_rows, tl.arange(0, 1), 1, total * closed)
    if d_route is not None:
        pull += load_tile(d_route, rows, n_rows, slots, M) * route
        total = tl.sum(pull, 1, keep_dims=True)

    # d_logit_i = pull_i - route_i sum(pull), with the dominant slot's own term taken out by hand.
    dominant = route > 0.75
    rest = tl.sum(tl.where(dominant, 0, pull), 1, keep_dims=True)
    d_logits = tl.where(dominant, pull * others - route * rest, pull - route * total)
    store_tile(d_route_logits_out, rows, n_rows, slots, M, d_logits)


@tile_rule("slot_gates", elements=(256, 512, 1024, 2048), warps=(1, 2, 4, 8))
def _tiles(slots: int) -> RowTiles:
    return RowTiles(elements=1024, warps=4 if slots <= 1024 else 8)


def _grid(route_logits: Tensor) -> tuple[int, int]:
    """The number of programs, and the rows of each."""
    slots = padded(route_logits.shape[-1])
    rows = max(_tiles(slots).elements // slots, 1)
    return ceil_div(route_logits.numel() // route_logits.shape[-1], rows), rows


def _run(kernel: Any, logits: Logits, *matrices: Tensor | None) -> None:
    route_logits, eta_logits, rate_logits = logits
    n_slots, wide = route_logits.shape[-1], wide_dtype(*logits)
    programs, rows = _grid(route_logits)
    launch(
        kernel,
        programs,
        route_logits.device,
        (row_view(route_logits), row_view(eta_logits)),
        view(rate_logits),
        *map(row_view, matrices),
        eta_logits.numel(),
        M=n_slots,
        ROWS=rows,
        SLOTS=padded(n_slots),
        LEAST_KEEP=math.exp(log_keep_floor(wide)),
        WIDE=triton_dtype(wide),
        num_warps=_tiles(padded(n_slots)).warps,
    )


def forward(
    logits: Logits,
    write: Tensor,
    log_keep: Tensor,
    gates: Tensor | None = None,
    route: Tensor | None = None,
) -> None:
    _run(_forward_kernel, logits, write, log_keep, gates, route)


def backward(logits: Logits, d_outputs: Sequence[Tensor | None], d_logits: Logits) -> None:
    """`d_outputs` are in the order of `forward`'s outputs."""
    d_route_logits, d_eta_logits, d_rate_logits = d_logits
    partials = None
    if d_rate_logits is not None:
        shape = _grid(logits[0])[0], d_rate_logits.shape[0]
        partials = d_rate_logits.new_empty(shape, dtype=wide_dtype(*logits))
    _run(_backward_kernel, logits, *d_outputs, d_route_logits, d_eta_logits, partials)
    if partials is not None and d_rate_logits is not None:
        sum_partials(partials, d_rate_logits)
