"""Kernels for `rope` and `rms_norm_rope`.

A row is one head of one token, held as two tiles, its halves ``a`` and ``b``::

    a' = a cos - b sin        b' = b cos + a sin

Column j of the two tiles is one pair. If only the first `PAIRS` pairs rotate, the other features of
the head fill the remaining columns. `_columns` says where a pair lies in its head, given
``HEAD = (HALF, PAIRS, INTERLEAVED)``.

The gradient is the same rotation with ``-sin``, so `rope` runs the forward kernel both ways. One
launch covers the rows of q and those of k.
"""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from slotfuse.precision import wide_dtype
from slotfuse.triton_kernels.launch import View, ceil_div, launch, padded, triton_dtype, view
from slotfuse.triton_kernels.rms import (
    input_gradient,
    inverse_rms,
    load_weight,
    sums_in_range,
)
from slotfuse.triton_kernels.rows import (
    PERSISTENT_REGISTERS,
    dense_view,
    load_rows,
    resident_programs,
    store_rows,
    sum_partials,
    sum_rows,
)
from slotfuse.triton_kernels.tuning import RowTiles, TileRule, tile_rule

# A row's addresses take registers, so tiny heads stop at one row a thread.
_MOST_ROWS = 128


@triton.jit
def _locate(rows: tl.tensor, n_tokens: tl.tensor, T: tl.tensor, HEADS: tl.constexpr) -> tl.tuple:
    """The sample, time step and head of each row, and whether it exists."""
    tokens = rows // HEADS
    narrow = tokens.to(n_tokens.dtype)  # dividing is much faster in 32 bits
    samples, steps = (narrow // T).to(tl.int64), (narrow % T).to(tl.int64)
    return samples, steps, rows - tokens * HEADS, tokens < n_tokens


@triton.jit
def _columns(cols: tl.tensor, HEAD: tl.constexpr) -> tl.tuple:
    """The features that the columns of ``a`` hold and where they end, then the same for ``b``."""
    HALF: tl.constexpr = HEAD[0]
    PAIRS: tl.constexpr = HEAD[1]
    if HEAD[2]:
        return 2 * cols, 2 * HALF, 2 * cols + 1, 2 * HALF
    elif PAIRS == HALF:
        return cols, HALF, HALF + cols, 2 * HALF
    else:
        first, second = tl.where(cols < PAIRS, 0, PAIRS), tl.where(cols < PAIRS, PAIRS, HALF)
        return cols + first, HALF + PAIRS, cols + second, 2 * HALF


@triton.jit
def _load_halves(
    x: tl.tuple, place: tl.tuple, cols: tl.tensor, HEAD: tl.constexpr, WIDE: tl.constexpr
) -> tl.tuple:
    samples, steps, heads, real = place
    starts = x[0] + samples * x[1] + steps * x[2] + heads * x[3]
    if HEAD[2]:  # loading every other feature would move each one by itself
        whole = load_rows(starts, x[4], real, tl.arange(0, 2 * cols.shape[0]), 2 * HEAD[0])
        first, second = whole.reshape(real.shape[0], cols.shape[0], 2).split()
    else:
        a, a_end, b, b_end = _columns(cols, HEAD)
        first = load_rows(starts, x[4], real, a, a_end)
        second = load_rows(starts, x[4], real, b, b_end)
    return first.to(WIDE), second.to(WIDE)


@triton.jit
def _load_gains(
    weight: tl.tuple | None,
    cols: tl.tensor,
    HEAD: tl.constexpr,
    ROWS: tl.constexpr,
    WIDE: tl.constexpr,
) -> tl.tuple:
    a, a_end, b, b_end = _columns(cols, HEAD)
    return load_weight(weight, a, a_end, ROWS, WIDE), load_weight(weight, b, b_end, ROWS, WIDE)


@triton.jit
def _store_halves(
    out: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    cols: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    HEAD: tl.constexpr,
) -> None:
    starts = out + rows * (2 * HEAD[0])
    if HEAD[2]:
        whole = tl.interleave(first, second)
        store_rows(starts, real, tl.arange(0, 2 * cols.shape[0]), 2 * HEAD[0], whole)
    else:
        a, a_end, b, b_end = _columns(cols, HEAD)
        store_rows(starts, real, a, a_end, first)
        store_rows(starts, real, b, b_end, second)


@triton.jit
def _load_phases(
    cos: tl.tuple,
    sin: tl.tuple,
    positions: tl.tuple | None,
    P: tl.tensor,
    place: tl.tuple,
    cols: tl.tensor,
    PAIRS: tl.constexpr,
    WIDE: tl.constexpr,
) -> tl.tuple:
    """Each row's cosines and sines. Outside the table nothing is read, and the cosines are NaN."""
    samples, at, _, real = place
    if positions is not None:
        where = positions[0] + samples * positions[1] + at * positions[2]
        at = tl.load(where, mask=real, other=0).to(tl.int64)
    listed = real & (at >= 0) & (at < P)
    cosines = load_rows(cos[0] + at * cos[1], cos[2], listed, cols, PAIRS).to(WIDE)
    sines = load_rows(sin[0] + at * sin[1], sin[2], listed, cols, PAIRS).to(WIDE)
    if positions is not None:
        cosines = tl.where((listed == real)[:, None], cosines, float("nan"))
    return cosines, sines


@triton.jit
def _rotate(
    first: tl.tensor, second: tl.tensor, cos: tl.tensor, sin: tl.tensor, HEAD: tl.constexpr
) -> tl.tuple:
    a, b = first * cos - second * sin, second * cos + first * sin
    if HEAD[1] < HEAD[0]:
        turns = tl.arange(0, first.shape[1])[None, :] < HEAD[1]
        a, b = tl.where(turns, a, first), tl.where(turns, b, second)
    return a, b


@triton.jit
def _forward_tile(
    x: tl.tuple,
    weight: tl.tuple | None,
    out: tl.tensor,
    index: tl.tensor,
    cos: tl.tuple,
    sin: tl.tuple,
    positions: tl.tuple | None,
    sizes: tl.tuple,
    eps: tl.float64,
    HEADS: tl.constexpr,
    SHARED: tl.constexpr,
    NORM: tl.constexpr,
    INVERSE: tl.constexpr,
    HEAD: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A row of the tile stands for SHARED heads of a token, which share its phases and place."""
    n_tokens, T, P = sizes
    SPACING: tl.constexpr = HEADS // SHARED
    rows, cols = index * ROWS + tl.arange(0, ROWS), tl.arange(0, COLS)
    place = _locate(rows, n_tokens, T, SPACING)
    samples, steps, heads, real = place
    inputs: tl.tuple = ()
    for i in tl.static_range(SHARED):
        inputs += (_load_halves(x, (samples, steps, heads + i * SPACING, real), cols, HEAD, WIDE),)
    cosines, sines = _load_phases(cos, sin, positions, P, place, cols, HEAD[1], WIDE)  # [R, C]
    gain_a, gain_b = _load_gains(weight, cols, HEAD, ROWS, WIDE)
    WIDTH: tl.constexpr = 2 * HEAD[0]
    first_rows = (rows - heads) * SHARED + heads
    for i in tl.static_range(SHARED):
        a, b = inputs[i]
        if NORM:
            halves, factor, squares, _ = sums_in_range((a, b), None, WIDTH, eps)
            scale = inverse_rms(squares, factor, WIDTH, eps)
            a, b = halves[0] * scale * gain_a, halves[1] * scale * gain_b
        a, b = _rotate(a, b, cosines, -sines if INVERSE else sines, HEAD)
        _store_halves(out, first_rows + i * SPACING, real, cols, a, b, HEAD)


@triton.jit(do_not_specialize=["n_tokens", "T", "P"])
def _forward_kernel(
    q: tl.tuple,
    k: tl.tuple,
    q_weight: tl.tuple | None,
    k_weight: tl.tuple | None,
    q_out: tl.tensor,
    k_out: tl.tensor,
    cos: tl.tuple,
    sin: tl.tuple,
    positions: tl.tuple | None,
    n_tokens: tl.tensor,
    T: tl.tensor,
    P: tl.tensor,
    eps: tl.float64,
    H: tl.constexpr,
    G: tl.constexpr,
    SHARED: tl.constexpr,
    NORM: tl.constexpr,
    INVERSE: tl.constexpr,
    HALF: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    q_tiles = tl.cdiv(n_tokens.to(tl.int64) * (H // SHARED), ROWS)
    sizes = (n_tokens, T, P)
    HEAD: tl.constexpr = (HALF, PAIRS, INTERLEAVED)
    # fmt: off
    if H > 0:
        if index < q_tiles:
            _forward_tile(q, q_weight, q_out, index, cos, sin, positions, sizes, eps,
                          H, SHARED, NORM, INVERSE, HEAD, ROWS, COLS, WIDE)
    if G > 0:
        if index >= q_tiles:
            _forward_tile(k, k_weight, k_out, index - q_tiles, cos, sin, positions, sizes, eps,
                          G, SHARED, NORM, INVERSE, HEAD, ROWS, COLS, WIDE)
    # fmt: on


@triton.jit
def _backward_walk(
    x: tl.tuple,
    d_out: tl.tuple,
    weight: tl.tuple | None,
    d_x_out: tl.tensor,
    partial_out: tl.tensor,
    cos: tl.tuple,
    sin: tl.tuple,
    positions: tl.tuple | None,
    sizes: tl.tuple,
    eps: tl.float64,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """This program's share of the tiles of q, or of k, and their part of the weight's gradient."""
    n_tokens, T, P = sizes
    cols = tl.arange(0, COLS)
    gain_a, gain_b = _load_gains(weight, cols, HEAD, ROWS, WIDE)  # [R, C]
    WIDTH: tl.constexpr = 2 * HEAD[0]
    d_gain_a, d_gain_b = tl.zeros((ROWS, COLS), WIDE), tl.zeros((ROWS, COLS), WIDE)
    if HEADS > 0:
        n_tiles = tl.cdiv(n_tokens.to(tl.int64) * HEADS, ROWS)
        for index in tl.range(tl.program_id(0), n_tiles, tl.num_programs(0)):
            rows = index * ROWS + tl.arange(0, ROWS).to(tl.int64)
            place = _locate(rows, n_tokens, T, HEADS)
            a, b = _load_halves(x, place, cols, HEAD, WIDE)  # [R, C]
            d_a, d_b = _load_halves(d_out, place, cols, HEAD, WIDE)
            cosines, sines = _load_phases(cos, sin, positions, P, place, cols, HEAD[1], WIDE)
            d_a, d_b = _rotate(d_a, d_b, cosines, -sines, HEAD)
            pull_a, pull_b = d_a * gain_a, d_b * gain_b
            halves, factor, squares, overlap = sums_in_range((a, b), (pull_a, pull_b), WIDTH, eps)
            a, b = halves
            scale = inverse_rms(squares, factor, WIDTH, eps)  # [R, 1]
            scale = tl.where(place[3][:, None], scale, 0)  # padding is 1 / 0 at eps = 0
            d_gain_a += d_a * (a * scale)
            d_gain_b += d_b * (b * scale)
            d_a = input_gradient(a, pull_a, scale, overlap, factor, WIDTH)
            d_b = input_gradient(b, pull_b, scale, overlap, factor, WIDTH)
            _store_halves(d_x_out, rows, place[3], cols, d_a, d_b, HEAD)
    a_cols, a_end, b_cols, b_end = _columns(cols, HEAD)
    tl.store(partial_out + a_cols, sum_rows(d_gain_a), mask=a_cols < a_end)
    tl.store(partial_out + b_cols, sum_rows(d_gain_b), mask=b_cols < b_end)


@triton.jit(do_not_specialize=["n_tokens", "T", "P"])
def _backward_kernel(
    q: tl.tuple,
    k: tl.tuple,
    d_q_rotated: tl.tuple,
    d_k_rotated: tl.tuple,
    q_weight: tl.tuple | None,
    k_weight: tl.tuple | None,
    d_q_out: tl.tensor,
    d_k_out: tl.tensor,
    partials_out: tl.tensor,
    cos: tl.tuple,
    sin: tl.tuple,
    positions: tl.tuple | None,
    n_tokens: tl.tensor,
    T: tl.tensor,
    P: tl.tensor,
    eps: tl.float64,
    H: tl.constexpr,
    G: tl.constexpr,
    HALF: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    partial = partials_out + tl.program_id(0).to(tl.int64) * (4 * HALF)  # [2, D]
    sizes = (n_tokens, T, P)
    HEAD: tl.constexpr = (HALF, PAIRS, INTERLEAVED)
    # fmt: off
    _backward_walk(q, d_q_rotated, q_weight, d_q_out, partial, cos, sin, positions,
                   sizes, eps, H, HEAD, ROWS, COLS, WIDE)
    _backward_walk(k, d_k_rotated, k_weight, d_k_out, partial + 2 * HALF, cos, sin, positions,
                   sizes, eps, G, HEAD, ROWS, COLS, WIDE)
    # fmt: on


def _usual_tiles(cols: int) -> RowTiles:
    """Each thread makes one 16-byte load of each half of a half-precision input."""
    return RowTiles(elements=1024, warps=max(cols // 256, 4))


_CANDIDATES = {"elements": (512, 1024, 2048, 4096), "warps": (1, 2, 4, 8)}
_forward_tiles = tile_rule("rope forward", **_CANDIDATES)(_usual_tiles)
_backward_tiles = tile_rule("rms_norm_rope backward", **_CANDIDATES)(_usual_tiles)


def _tiling(
    rule: TileRule[[int], RowTiles], q_out: Tensor, k_out: Tensor, shared: int = 1
) -> tuple[int, int, dict[str, Any]]:
    """The number of tiles of q and of k, and the settings that both kernels take."""
    batch, length, heads, width = q_out.shape
    groups, cols = k_out.shape[2], padded(width // 2)
    tiles = rule(cols)
    rows = max(min(tiles.elements // cols, _MOST_ROWS), 1)
    settings = {"H": heads, "G": groups, "HALF": width // 2, "ROWS": rows, "COLS": cols}
    settings["num_warps"] = tiles.warps
    q_tiles, k_tiles = (ceil_div(batch * length * n // shared, rows) for n in (heads, groups))
    return q_tiles, k_tiles, settings


def _lookup(
    q: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None
) -> tuple[View | int | None, ...]:
    """The arguments from `cos` to `P`."""
    batch, length = q.shape[:2]
    at = None if positions is None else view(positions.expand(batch, length))
    # Triton vectorises over a run-time stride only if 16 divides it, and head size 48 gives 24.
    tables = [(table, tl.constexpr(table.stride(0)), table.stride(1)) for table in (cos, sin)]
    return *tables, at, batch * length, length, cos.shape[0]


def forward(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    interleaved: bool,
    eps: float | None,
    inverse: bool,
    q_out: Tensor,
    k_out: Tensor,
) -> None:
    """Rotate, forwards or back. Each head is normalised first unless `eps` is None."""
    shared = math.gcd(q.shape[2], k.shape[2], 2)
    q_tiles, k_tiles, settings = _tiling(_forward_tiles, q_out, k_out, shared)
    launch(
        _forward_kernel,
        q_tiles + k_tiles,
        q.device,
        *map(dense_view, (q, k, q_weight, k_weight)),
        q_out,
        k_out,
        *_lookup(q, cos, sin, positions),
        eps or 0.0,
        SHARED=shared,
        NORM=eps is not None,
        INVERSE=inverse,
        WIDE=triton_dtype(wide_dtype(q, k, q_weight, k_weight)),
        PAIRS=cos.shape[1],
        INTERLEAVED=interleaved,
        **settings,
    )


def backward(
    inputs: tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None, Tensor | None],
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    interleaved: bool,
    eps: float,
    d_q: Tensor,
    d_k: Tensor,
    d_weights: Tensor,
) -> None:
    """For `rms_norm_rope`. `inputs` are q and k, their outputs' gradients, and their weights."""
    q_tiles, k_tiles, settings = _tiling(_backward_tiles, d_q, d_k)
    wide = wide_dtype(*inputs)
    programs = min(max(q_tiles, k_tiles), resident_programs(d_q.device, settings["num_warps"]))
    partials = d_q.new_empty((programs, d_weights.numel()), dtype=wide)
    launch(
        _backward_kernel,
        programs,
        d_q.device,
        *map(dense_view, inputs),
        d_q,
        d_k,
        partials,
        *_lookup(d_q, cos, sin, positions),
        eps,
        WIDE=triton_dtype(wide),
        maxnreg=PERSISTENT_REGISTERS,
        PAIRS=cos.shape[1],
        INTERLEAVED=interleaved,
        **settings,
    )
    sum_partials(partials, d_weights)
