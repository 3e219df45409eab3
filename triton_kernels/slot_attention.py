"""Kernels for `slot_attention`, and for one step of `gated_slot_attention`.

A program serves one token and key/value head, with that head's R queries as the rows of its tiles.

    p = softmax(scale q k^T)        out = p v
    dp = do v^T                     dz = scale p (dp - p . dp)
    dq = dz k                       dk = dz^T q                 dv = p^T do
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from slotfuse.precision import wide_dtype
from slotfuse.triton_kernels.launch import Constants, View, gates_view, launch, padded, view
from slotfuse.triton_kernels.products import (
    Arithmetic,
    arithmetic,
    dot,
    empty_sum,
    softmax_over_slots,
)
from slotfuse.triton_kernels.rows import dense_view
from slotfuse.triton_kernels.tiles import head_matrix, load_tile, store_tile
from slotfuse.triton_kernels.tuning import FORGET_PLANS, tile_rule


@dataclass(frozen=True, eq=False)
class ReadSettings(Constants):
    """The sizes of a call, and in lower case those of its tiles."""

    R: int
    G: int
    M: int
    Dk: int
    Dv: int
    rows: int
    slots: int
    cols: int
    warps: int
    math: Arithmetic


@triton.jit
def _queries(view: tl.tuple, token: tl.tensor, group: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """The [R, D] matrix of a group's heads in a [tokens, H, D] view."""
    return view[0] + token * view[1] + group * S.R * view[2], view[2], view[3]


@triton.jit
def _scores(queries: tl.tuple, slots: tl.tuple, D: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """queries @ slots^T, [R, M]"""
    total = empty_sum(S.rows, S.slots, S.math)
    for start in range(0, D, S.cols):
        cols = start + tl.arange(0, S.cols)
        query = load_tile(queries, tl.arange(0, S.rows), S.R, cols, D)
        total = dot(query, load_tile(slots, tl.arange(0, S.slots), S.M, cols, D).T, S.math, total)
    return total


@triton.jit
def _mix(
    weights: tl.tensor, slots: tl.tuple, out: tl.tuple, D: tl.constexpr, S: tl.constexpr
) -> None:
    """out = weights @ slots, [R, D]"""
    for start in range(0, D, S.cols):
        cols = start + tl.arange(0, S.cols)
        mixed = dot(weights, load_tile(slots, tl.arange(0, S.slots), S.M, cols, D), S.math)
        store_tile(out, tl.arange(0, S.rows), S.R, cols, D, mixed)


@triton.jit
def _spread(
    weights: tl.tensor, queries: tl.tuple, out: tl.tuple, D: tl.constexpr, S: tl.constexpr
) -> None:
    """out = weights^T @ queries, [M, D]"""
    for start in range(0, D, S.cols):
        cols = start + tl.arange(0, S.cols)
        spread = dot(weights.T, load_tile(queries, tl.arange(0, S.rows), S.R, cols, D), S.math)
        store_tile(out, tl.arange(0, S.slots), S.M, cols, D, spread)


@triton.jit
def _probs(queries: tl.tuple, keys: tl.tuple, scale: tl.tensor, S: tl.constexpr) -> tl.tensor:
    logits = _scores(queries, keys, S.Dk, S) * tl.full((), scale, S.math.wide)
    return softmax_over_slots(logits, S.M)


@triton.jit
def _locate(S: tl.constexpr) -> tl.tuple:
    program = tl.program_id(0).to(tl.int64)
    return program // S.G, program % S.G


@triton.jit
def _forward_kernel(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, out: tl.tuple, scale: tl.float64, S: tl.constexpr
) -> None:
    token, group = _locate(S)
    probs = _probs(_queries(q, token, group, S), head_matrix(k, token, 0, group), scale, S)
    _mix(probs, head_matrix(v, token, 0, group), _queries(out, token, group, S), S.Dv, S)


@triton.jit
def _backward_kernel(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    d_out: tl.tuple,
    dq: tl.tuple,
    dk: tl.tuple,
    dv: tl.tuple,
    scale: tl.float64,
    S: tl.constexpr,
) -> None:
    token, group = _locate(S)
    queries, d_outs = _queries(q, token, group, S), _queries(d_out, token, group, S)
    keys = head_matrix(k, token, 0, group)
    probs = _probs(queries, keys, scale, S)
    d_probs = _scores(d_outs, head_matrix(v, token, 0, group), S.Dv, S)
    d_logits = probs * (d_probs - tl.sum(probs * d_probs, 1, keep_dims=True))
    d_scores = d_logits * tl.full((), scale, S.math.wide)
    _mix(d_scores, keys, _queries(dq, token, group, S), S.Dk, S)
    _spread(d_scores, queries, head_matrix(dk, token, 0, group), S.Dk, S)
    _spread(probs, d_outs, head_matrix(dv, token, 0, group), S.Dv, S)


@triton.jit
def _write_slots(
    tokens: tl.tuple,
    state: tl.tuple | None,
    state_out: tl.tuple,
    gates: tl.tuple,
    cols: tl.tensor,
    D: tl.constexpr,
    S: tl.constexpr,
    READ_BEFORE_WRITE: tl.constexpr,
) -> tl.tensor:
    """Store these columns of the new state, and return those that the token reads."""
    sample, group = _locate(S)
    slots = tl.arange(0, S.slots)
    write, keep = gates  # [M, 1]
    old = empty_sum(S.slots, S.cols, S.math)
    if state is not None:
        old += load_tile(head_matrix(state, sample, 0, group), slots, S.M, cols, D)
    token = load_tile(head_matrix(tokens, sample, 0, group), tl.arange(0, 1), 1, cols, D)
    new = keep * old + write * token.to(S.math.wide)
    store_tile(head_matrix(state_out, sample, 0, group), slots, S.M, cols, D, new)
    return old if READ_BEFORE_WRITE else new


@triton.jit
def _step_kernel(
    q: tl.tuple,
    out: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    keys: tl.tuple | None,
    values: tl.tuple | None,
    keys_out: tl.tuple,
    values_out: tl.tuple,
    write: tl.tuple,
    log_keep: tl.tuple,
    scale: tl.float64,
    READ_BEFORE_WRITE: tl.constexpr,
    S: tl.constexpr,
) -> None:
    sample, group = _locate(S)
    one, rows, slots = tl.arange(0, 1), tl.arange(0, S.rows), tl.arange(0, S.slots)
    gate = load_tile(head_matrix(write, sample, 0, group), one, 1, slots, S.M).to(S.math.wide)
    keep = load_tile(head_matrix(log_keep, sample, 0, group), one, 1, slots, S.M).to(S.math.wide)
    gates = (gate.T, tl.exp(keep).T)

    scores = empty_sum(S.rows, S.slots, S.math)
    for start in range(0, S.Dk, S.cols):
        cols = start + tl.arange(0, S.cols)
        read = _write_slots(k, keys, keys_out, gates, cols, S.Dk, S, READ_BEFORE_WRITE)
        query = load_tile(_queries(q, sample, group, S), rows, S.R, cols, S.Dk)
        scores = dot(query, read.T, S.math, scores)
    probs = softmax_over_slots(scores * tl.full((), scale, S.math.wide), S.M)
    for start in range(0, S.Dv, S.cols):
        cols = start + tl.arange(0, S.cols)
        read = _write_slots(v, values, values_out, gates, cols, S.Dv, S, READ_BEFORE_WRITE)
        store_tile(_queries(out, sample, group, S), rows, S.R, cols, S.Dv, dot(probs, read, S.math))


class ReadTiles(NamedTuple):
    cols: int
    warps: int


# With fewer than four warps, no dot takes Hopper's wgmma path.
@tile_rule("slot_attention", cols=(16, 32, 64, 128), warps=(1, 2))
def _tiles(rows: int, slots: int, width: int, operand_bytes: int) -> ReadTiles:
    warps = 1 if rows * slots <= 512 else 2  # one for CDM's [16, 64] tile
    elements = 4096 * warps // operand_bytes
    return ReadTiles(min(max(elements // max(rows, slots), 16), 64, padded(width, 16)), warps)


@cache
def _settings(
    heads: int, keys: tuple[int, ...], value_width: int, math: Arithmetic
) -> ReadSettings:
    n_slots, groups, key_width = keys
    rows, slots = padded(heads // groups, 16), padded(n_slots, 16)
    tiles = _tiles(rows, slots, max(key_width, value_width), math.operand.primitive_bitwidth // 8)
    sizes = (heads // groups, groups, n_slots, key_width, value_width)
    return ReadSettings(*sizes, rows, slots, tiles.cols, tiles.warps, math)


FORGET_PLANS.append(_settings.cache_clear)


def _tokens(tensor: Tensor, trailing: int) -> View | None:
    """`tensor` with one leading dimension, copied only if its strides rule that out."""
    return dense_view(tensor.reshape(-1, *tensor.shape[-trailing:]))


def _launch(kernel: object, q: Tensor, keys: Tensor, values: Tensor, *args: object) -> None:
    math = arithmetic(q.dtype, wide_dtype(q, keys))
    settings = _settings(q.shape[-2], tuple(keys.shape[-3:]), values.shape[-1], math)
    programs = q.shape[:-2].numel() * keys.shape[-2]
    launch(
        kernel, programs, q.device, *args, S=settings, num_warps=int(settings.warps), num_stages=1
    )


def forward(q: Tensor, k: Tensor, v: Tensor, out: Tensor, scale: float) -> None:
    views = _tokens(q, 2), _tokens(k, 3), _tokens(v, 3), _tokens(out, 2)
    _launch(_forward_kernel, q, k, v, *views, scale)


def backward(
    q: Tensor, k: Tensor, v: Tensor, d_out: Tensor, dq: Tensor, dk: Tensor, dv: Tensor, scale: float
) -> None:
    views = map(_tokens, (q, k, v, d_out, dq, dk, dv), (2, 3, 3, 2, 2, 3, 3))
    _launch(_backward_kernel, q, k, v, *views, scale)


def step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    write: Tensor,
    log_keep: Tensor,
    state: tuple[Tensor | None, Tensor | None],
    out: Tensor,
    final: tuple[Tensor, Tensor],
    scale: float,
    read_before_write: bool,
) -> None:
    views = (_tokens(q, 2), _tokens(out, 2), *map(view, (k, v, *state, *final)))
    gates = gates_view(write), gates_view(log_keep)
    _launch(_step_kernel, q, *final, *views, *gates, scale, read_before_write)
