"""Kernels for `field_logs`. One sums over a band of a graph's nodes, the other over the bands.

A band's sums are F channels of its sampled nodes' directions, then its edges' weighted lengths,
and then their weights.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from slotfuse.reference.field_logs import PREFERRED_SPREAD, SPREAD_SAMPLE
from slotfuse.reference.graph import NORM_EPS
from slotfuse.triton_kernels.launch import ceil_div, launch, triton_dtype, view
from slotfuse.triton_kernels.tiles import load_tile
from slotfuse.triton_kernels.tuning import tile_rule

_CHANNELS, _BANDS = 16, 16  # in a tile


@triton.jit
def _matrix(stack: tl.tuple, graph: tl.tensor) -> tl.tuple:
    return stack[0] + graph * stack[1], stack[2], stack[3]


@triton.jit
def _entries(start: tl.tensor, stride: tl.tensor, nodes: tl.tensor, J: tl.tensor) -> tl.tensor:
    return tl.load(start + nodes.to(tl.int64) * stride, mask=nodes < J, other=0)


@triton.jit
def _store_directions(
    x: tl.tuple,
    rows: tl.tensor,
    J: tl.tensor,
    sampled: tl.tensor,
    sums_out: tl.tensor,
    F: tl.constexpr,
    CHANNELS: tl.constexpr,
    EPS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """The sum of x / max(|x|, EPS) over the sampled rows. Scaled down, no square overflows."""
    peak = tl.full(rows.shape, 1, WIDE)
    for first in range(0, F, CHANNELS):
        tile = load_tile(x, rows, J, first + tl.arange(0, CHANNELS), F).to(WIDE)
        peak = tl.maximum(peak, tl.max(tl.abs(tile), 1))
    squares = tl.zeros(rows.shape, WIDE)
    for first in range(0, F, CHANNELS):
        tile = load_tile(x, rows, J, first + tl.arange(0, CHANNELS), F).to(WIDE) / peak[:, None]
        squares += tl.sum(tile * tile, 1)
    norm = tl.maximum(tl.sqrt(squares), EPS)
    for first in range(0, F, CHANNELS):
        channels = first + tl.arange(0, CHANNELS)
        unit = load_tile(x, rows, J, channels, F).to(WIDE) / peak[:, None] / norm[:, None]
        tl.store(sums_out + channels, tl.sum(tl.where(sampled[:, None], unit, 0), 0), channels < F)


@triton.jit(do_not_specialize=["J"])
def _band_kernel(
    field: tl.tuple,
    adjacency: tl.tuple,
    lots: tl.tuple | None,
    sums_out: tl.tensor,
    J: tl.tensor,
    F: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    CHANNELS: tl.constexpr,
    SAMPLE: tl.constexpr,
    EPS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    program, bands = tl.program_id(0), tl.cdiv(J, ROWS)
    graph = (program // bands).to(tl.int64)
    rows = program % bands * ROWS + tl.arange(0, ROWS)
    x, weights = _matrix(field, graph), _matrix(adjacency, graph)

    lengths, total = tl.zeros((ROWS, COLS), WIDE), tl.zeros((ROWS, COLS), WIDE)
    ahead = tl.zeros((ROWS,), tl.int32)  # how many nodes drew a higher lot
    for first in range(0, J, COLS):
        cols = first + tl.arange(0, COLS)
        weight = load_tile(weights, rows, J, cols, J).to(WIDE)
        squares, channel = tl.zeros((ROWS, COLS), WIDE), x[0]
        for _ in tl.range(F, loop_unroll_factor=4):
            here = _entries(channel, x[1], rows, J).to(WIDE)
            apart = here[:, None] - _entries(channel, x[1], cols, J).to(WIDE)[None, :]
            squares += apart * apart
            channel += x[2]
        lengths += weight * tl.sqrt(squares)
        total += weight
        if lots is not None:
            own = _entries(lots[0], lots[1], rows, J)[:, None]
            other = _entries(lots[0], lots[1], cols, J)[None, :]
            higher = (other > own) | ((other == own) & (cols[None, :] < rows[:, None]))
            ahead += tl.sum((higher & (cols < J)[None, :]).to(tl.int32), 1)

    sums_out += program.to(tl.int64) * (F + 2)
    _store_directions(x, rows, J, ahead < SAMPLE, sums_out, F, CHANNELS, EPS, WIDE)
    tl.store(sums_out + F, tl.sum(lengths))
    tl.store(sums_out + F + 1, tl.sum(total))


@triton.jit
def _over_bands(
    sums: tl.tuple, bands: tl.tensor, cols: tl.tensor, n_cols: tl.constexpr, BANDS: tl.constexpr
) -> tl.tensor:
    total = tl.zeros(cols.shape, sums[0].dtype.element_ty)
    for first in range(0, bands, BANDS):
        total += tl.sum(load_tile(sums, first + tl.arange(0, BANDS), bands, cols, n_cols), 0)
    return total


@triton.jit(do_not_specialize=["bands", "sampled"])
def _graph_kernel(
    band_sums: tl.tuple,
    scale: tl.tensor,
    logs_out: tl.tensor,
    bands: tl.tensor,
    sampled: tl.tensor,
    F: tl.constexpr,
    BANDS: tl.constexpr,
    CHANNELS: tl.constexpr,
    SPREAD: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    graph = tl.program_id(0).to(tl.int64)
    sums, one = _matrix(band_sums, graph), tl.arange(0, 1)
    lengths = _over_bands(sums, bands, F + one, F + 2, BANDS)
    weights = _over_bands(sums, bands, F + 1 + one, F + 2, BANDS)
    tl.store(logs_out + 2 * graph + one, lengths / tl.maximum(weights, 1))

    # The mean cosine over all pairs is the squared length of the mean direction.
    squares = tl.zeros((CHANNELS,), WIDE)
    for first in range(0, F, CHANNELS):
        direction = _over_bands(sums, bands, first + tl.arange(0, CHANNELS), F, BANDS) / sampled
        squares += direction * direction
    excess = 2 - 2 * tl.sum(squares) - tl.full((), SPREAD, WIDE)
    tl.store(logs_out + 2 * graph + 1, tl.abs(tl.load(scale).to(WIDE)) * excess * excess)


class LogTiles(NamedTuple):
    rows: int
    cols: int
    warps: int


@tile_rule("field_logs", rows=(16, 32, 64), cols=(32, 64, 128), warps=(2, 4, 8))
def _tiles() -> LogTiles:
    return LogTiles(rows=16, cols=64, warps=4)


def forward(
    field: Tensor, adjacency: Tensor, scale: Tensor, lots: Tensor | None, logs: Tensor
) -> None:
    (batch, nodes, width), tiles = field.shape, _tiles()
    bands = ceil_div(nodes, tiles.rows)
    sums = logs.new_empty((batch, bands, width + 2))
    common = {"F": width, "CHANNELS": _CHANNELS, "WIDE": triton_dtype(logs.dtype)}
    launch(
        _band_kernel,
        batch * bands,
        field.device,
        *map(view, (field, adjacency.expand(batch, -1, -1), lots)),
        sums,
        nodes,
        ROWS=tiles.rows,
        COLS=tiles.cols,
        SAMPLE=SPREAD_SAMPLE,
        EPS=NORM_EPS,
        num_warps=tiles.warps,
        **common,
    )
    sampled = nodes if lots is None else min(nodes, SPREAD_SAMPLE)
    arguments = view(sums), scale, logs, bands, sampled
    settings = {"BANDS": _BANDS, "SPREAD": PREFERRED_SPREAD, "num_warps": 1}
    launch(_graph_kernel, batch, field.device, *arguments, **settings, **common)
