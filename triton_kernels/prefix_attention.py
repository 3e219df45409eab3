"""Kernels for `prefix_attention`: softmax attention that reads its keys from two places.

    p = exp(scale q k^T - log_sum)          out = p v
    dz = scale p (d_out v^T - d_out . out)
    dq = dz k           dk = dz^T q         dv = p^T d_out

Queries and keys are held as the two halves that RoPE turns into each other, so they are rotated in
registers. The backward pass is one launch in which each program owns a block of queries, of the
tokens' own keys or of the prefix's keys. So nothing is summed across programs.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from slotfuse.precision import wide_dtype
from slotfuse.triton_kernels.launch import Constants, ceil_div, launch, padded, view
from slotfuse.triton_kernels.products import Arithmetic, arithmetic, dot, empty_sum, rounded
from slotfuse.triton_kernels.tiles import head_matrix, load_tile, store_tile
from slotfuse.triton_kernels.tuning import FORGET_PLANS, tile_rule


@dataclass(frozen=True, eq=False)
class PrefixSettings(Constants):
    """The sizes of a call, and in lower case those of its tiles."""

    H: int
    D: int
    half: int  # covers D / 2
    block: int  # the tokens that a program owns
    step: int  # how many tokens of the other side it takes at a time
    math: Arithmetic


@triton.jit
def _of_sample(view: tl.tuple, sample: tl.tensor) -> tl.tuple:
    return view[0] + sample * view[1], view[2], view[3]


@triton.jit
def _packed_part(qkv: tl.tuple, sample: tl.tensor, part: tl.constexpr, head: tl.tensor) -> tl.tuple:
    """`qkv[sample, :, part, head]`"""
    start = qkv[0] + sample * qkv[1] + tl.cast(part, tl.int64) * qkv[3] + head * qkv[4]
    return start, qkv[2], qkv[5]


@triton.jit
def _second_half(matrix: tl.tuple, S: tl.constexpr) -> tl.tuple:
    return matrix[0] + tl.cast(S.D // 2, tl.int64) * matrix[2], matrix[1], matrix[2]


@triton.jit
def _load_whole(matrix: tl.tuple, rows: tl.tensor, count: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return load_tile(matrix, rows, count, tl.arange(0, 2 * S.half), S.D)


@triton.jit
def _load_phases(phases: tl.tuple, rows: tl.tensor, count: tl.tensor, S: tl.constexpr) -> tl.tuple:
    cos = load_tile(phases[0], rows, count, tl.arange(0, S.half), S.D // 2)
    sin = load_tile(phases[1], rows, count, tl.arange(0, S.half), S.D // 2)
    return cos.to(S.math.wide), sin.to(S.math.wide)


@triton.jit
def _load_halves(
    matrix: tl.tuple, phases: tl.tuple | None, rows: tl.tensor, count: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """Some queries or keys, rotated if there are `phases`."""
    a = load_tile(matrix, rows, count, tl.arange(0, S.half), S.D // 2)
    b = load_tile(_second_half(matrix, S), rows, count, tl.arange(0, S.half), S.D // 2)
    if phases is not None:
        cos, sin = _load_phases(phases, rows, count, S)
        a, b = a.to(S.math.wide), b.to(S.math.wide)
        a, b = rounded(a * cos - b * sin, S.math), rounded(b * cos + a * sin, S.math)
    return a, b


@triton.jit
def _store_rotated_back(
    matrix: tl.tuple,
    phases: tl.tuple,
    rows: tl.tensor,
    count: tl.tensor,
    halves: tl.tuple,
    S: tl.constexpr,
) -> None:
    a, b, cols = halves[0], halves[1], tl.arange(0, S.half)
    cos, sin = _load_phases(phases, rows, count, S)
    store_tile(matrix, rows, count, cols, S.D // 2, a * cos + b * sin)
    store_tile(_second_half(matrix, S), rows, count, cols, S.D // 2, b * cos - a * sin)


@triton.jit
def _add_to_tile(
    matrix: tl.tuple, rows: tl.tensor, count: tl.tensor, tile: tl.tensor, width: tl.constexpr
) -> None:
    cols = tl.arange(0, tile.shape[1])
    total = tile + load_tile(matrix, rows, count, cols, width).to(tile.dtype)
    tl.debug_barrier()  # another warp may have to load what this one stores
    store_tile(matrix, rows, count, cols, width, total)


@triton.jit
def _scaled(x: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return x * tl.full((), S.D**-0.5, S.math.wide)


@triton.jit
def _logits(
    left: tl.tuple, right: tl.tuple, places: tl.tuple, mask: tl.tuple | None, S: tl.constexpr
) -> tl.tensor:
    """`scale left right^T`, and -inf for a pair that is masked or lies outside `places`."""
    rows, n_rows, cols, n_cols = places
    logits = _scaled(dot(left[1], right[1].T, S.math, dot(left[0], right[0].T, S.math)), S)
    if mask is None:
        visible = (rows < n_rows)[:, None] & (cols < n_cols)[None, :]
    else:
        visible = load_tile(mask, rows, n_rows, cols, n_cols) != 0
    return tl.where(visible, logits, -float("inf"))


@triton.jit
def _attend(
    q: tl.tuple,
    rows: tl.tensor,
    T: tl.tensor,
    source: tl.tuple,
    phases: tl.tuple | None,
    mask: tl.tuple | None,
    state: tl.tuple,
    S: tl.constexpr,
) -> tl.tuple:
    """Take the keys of `source` into a running softmax."""
    keys, values, count = source
    peak, total, out = state  # [block], [block], [block, D]
    for start in range(0, count, S.step):
        cols = start + tl.arange(0, S.step)
        k = _load_halves(keys, phases, cols, count, S)
        logits = _logits(q, k, (rows, T, cols, count), mask, S)
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        shift = tl.where(new_peak == -float("inf"), 0, new_peak)
        weights, keep = tl.exp(logits - shift[:, None]), tl.exp(peak - shift)
        out = dot(weights, _load_whole(values, cols, count, S), S.math, out * keep[:, None])
        peak, total = new_peak, total * keep + tl.sum(weights, 1)
    return peak, total, out


@triton.jit
def _locate(blocks: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """This program's sample, its head, and which of that head's `blocks` it has."""
    row = tl.program_id(0) // blocks
    return (row // S.H).to(tl.int64), (row % S.H).to(tl.int64), tl.program_id(0) % blocks


@triton.jit
def _sources(
    qkv: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    lengths: tl.tuple | None,
    place: tl.tuple,
) -> tl.tuple:
    """The prefix and then the tokens themselves, each as (keys, values, how many)."""
    sample, head, T, P = place
    if lengths is not None:
        P = tl.minimum(tl.maximum(tl.load(lengths[0] + sample * lengths[1]), 0), P).to(tl.int32)
    prefix = head_matrix(keys, sample, 0, head), head_matrix(values, sample, 0, head), P
    return prefix, (_packed_part(qkv, sample, 1, head), _packed_part(qkv, sample, 2, head), T)


@triton.jit(do_not_specialize=["T", "P", "blocks"])
def _forward_kernel(
    qkv: tl.tuple,
    cos: tl.tuple,
    sin: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    lengths: tl.tuple | None,
    prefix_mask: tl.tuple | None,
    own_mask: tl.tuple | None,
    out: tl.tuple,
    log_sums: tl.tensor,
    T: tl.tensor,
    P: tl.tensor,
    blocks: tl.tensor,
    S: tl.constexpr,
) -> None:
    sample, head, block = _locate(blocks, S)
    rows = block * S.block + tl.arange(0, S.block)
    prefix, own = _sources(qkv, keys, values, lengths, (sample, head, T, P))
    phases = _of_sample(cos, sample), _of_sample(sin, sample)
    if own_mask is not None:
        prefix_mask, own_mask = _of_sample(prefix_mask, sample), _of_sample(own_mask, sample)
    q = _load_halves(_packed_part(qkv, sample, 0, head), phases, rows, T, S)

    zeros = tl.zeros((S.block,), S.math.wide)
    state = zeros - float("inf"), zeros, empty_sum(S.block, 2 * S.half, S.math)
    state = _attend(q, rows, T, prefix, None, prefix_mask, state, S)
    peak, total, mixed = _attend(q, rows, T, own, phases, own_mask, state, S)
    mixed *= tl.where(total == 0, 0, 1 / total)[:, None]
    store_tile(head_matrix(out, sample, 0, head), rows, T, tl.arange(0, 2 * S.half), S.D, mixed)
    log_sum = tl.where(total == 0, 0, peak + tl.log(total))
    tl.store(log_sums + (sample * S.H + head) * T + rows, log_sum, mask=rows < T)


@triton.jit
def _load_queries(queries: tl.tuple, rows: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """q, d_out, the softmax's log_sum and `d_out . out` for some tokens."""
    q, phases, out, d_out, log_sums, T = queries
    upstream = _load_whole(d_out, rows, T, S)
    overlap = upstream.to(S.math.wide) * _load_whole(out, rows, T, S).to(S.math.wide)
    log_sum = tl.load(log_sums + rows, mask=rows < T, other=0)
    return _load_halves(q, phases, rows, T, S), upstream, log_sum, tl.sum(overlap, 1)


@triton.jit
def _add_query_gradient(
    loaded: tl.tuple,
    rows: tl.tensor,
    T: tl.tensor,
    source: tl.tuple,
    phases: tl.tuple | None,
    mask: tl.tuple | None,
    total: tl.tuple,
    S: tl.constexpr,
) -> tl.tuple:
    """`total` plus the part of dq that comes through the keys of `source`."""
    q, upstream, log_sum, overlap = loaded
    keys, values, count = source
    d_a, d_b = total
    for start in range(0, count, S.step):
        cols = start + tl.arange(0, S.step)
        k = _load_halves(keys, phases, cols, count, S)
        probs = tl.exp(_logits(q, k, (rows, T, cols, count), mask, S) - log_sum[:, None])
        d_probs = dot(upstream, _load_whole(values, cols, count, S).T, S.math)
        d_logits = _scaled(probs * (d_probs - overlap[:, None]), S)
        d_a, d_b = dot(d_logits, k[0], S.math, d_a), dot(d_logits, k[1], S.math, d_b)
    return d_a, d_b


@triton.jit
def _key_gradients(
    queries: tl.tuple,
    rows: tl.tensor,
    source: tl.tuple,
    phases: tl.tuple | None,
    mask: tl.tuple | None,
    S: tl.constexpr,
) -> tl.tuple:
    """The halves of dk, and dv, for some keys of `source`. Its tiles have a row for each key."""
    keys, values, count = source
    T = queries[5]
    k, v = _load_halves(keys, phases, rows, count, S), _load_whole(values, rows, count, S)
    if mask is not None:
        mask = mask[0], mask[2], mask[1]
    d_a, d_b = empty_sum(S.block, S.half, S.math), empty_sum(S.block, S.half, S.math)
    d_v = empty_sum(S.block, 2 * S.half, S.math)
    for start in range(0, T, S.step):
        cols = start + tl.arange(0, S.step)
        q, upstream, log_sum, overlap = _load_queries(queries, cols, S)
        probs = tl.exp(_logits(k, q, (rows, count, cols, T), mask, S) - log_sum[None, :])
        d_v = dot(probs, upstream, S.math, d_v)
        d_logits = _scaled(probs * (dot(v, upstream.T, S.math) - overlap[None, :]), S)
        d_a, d_b = dot(d_logits, q[0], S.math, d_a), dot(d_logits, q[1], S.math, d_b)
    return (d_a, d_b), d_v


@triton.jit(do_not_specialize=["T", "P", "blocks"])
def _backward_kernel(
    qkv: tl.tuple,
    cos: tl.tuple,
    sin: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    lengths: tl.tuple | None,
    prefix_mask: tl.tuple | None,
    own_mask: tl.tuple | None,
    out: tl.tuple,
    log_sums: tl.tensor,
    d_out: tl.tuple,
    d_qkv: tl.tuple,
    d_keys: tl.tuple | None,
    d_values: tl.tuple | None,
    T: tl.tensor,
    P: tl.tensor,
    blocks: tl.tensor,
    S: tl.constexpr,
) -> None:
    sample, head, block = _locate(blocks, S)
    prefix, own = _sources(qkv, keys, values, lengths, (sample, head, T, P))
    phases = _of_sample(cos, sample), _of_sample(sin, sample)
    if own_mask is not None:
        prefix_mask, own_mask = _of_sample(prefix_mask, sample), _of_sample(own_mask, sample)
    queries = (
        _packed_part(qkv, sample, 0, head),
        phases,
        head_matrix(out, sample, 0, head),
        head_matrix(d_out, sample, 0, head),
        log_sums + (sample * S.H + head) * T,
        T,
    )

    own_blocks = tl.cdiv(T, S.block)
    if block < own_blocks:
        rows = block * S.block + tl.arange(0, S.block)
        loaded = _load_queries(queries, rows, S)
        d_q = empty_sum(S.block, S.half, S.math), empty_sum(S.block, S.half, S.math)
        d_q = _add_query_gradient(loaded, rows, T, prefix, None, prefix_mask, d_q, S)
        d_q = _add_query_gradient(loaded, rows, T, own, phases, own_mask, d_q, S)
        _store_rotated_back(_packed_part(d_qkv, sample, 0, head), phases, rows, T, d_q, S)
    elif block < 2 * own_blocks:
        rows = (block - own_blocks) * S.block + tl.arange(0, S.block)
        d_k, d_v = _key_gradients(queries, rows, own, phases, own_mask, S)
        _store_rotated_back(_packed_part(d_qkv, sample, 1, head), phases, rows, T, d_k, S)
        cols = tl.arange(0, 2 * S.half)
        store_tile(_packed_part(d_qkv, sample, 2, head), rows, T, cols, S.D, d_v)
    elif d_keys is not None:
        first = (block - 2 * own_blocks) * S.block
        if first < prefix[2]:
            rows = first + tl.arange(0, S.block)
            d_k, d_v = _key_gradients(queries, rows, prefix, None, prefix_mask, S)
            sums = head_matrix(d_keys, sample, 0, head)
            _add_to_tile(sums, rows, prefix[2], d_k[0], S.D // 2)
            _add_to_tile(_second_half(sums, S), rows, prefix[2], d_k[1], S.D // 2)
            _add_to_tile(head_matrix(d_values, sample, 0, head), rows, prefix[2], d_v, S.D)


class PrefixTiles(NamedTuple):
    block: int
    step: int
    warps: int
    stages: int


# With at most 32 rows, no dot takes Hopper's wgmma path.
_CANDIDATES = {"block": (16, 32), "step": (16, 32, 64), "warps": (1, 2, 4), "stages": (1, 2)}


@tile_rule("prefix_attention forward", **_CANDIDATES)
def _forward_tiles(head_bytes: int) -> PrefixTiles:
    return PrefixTiles(32, 64, 4, 2) if head_bytes <= 128 else PrefixTiles(16, 16, 2, 1)


@tile_rule("prefix_attention backward", **_CANDIDATES)
def _backward_tiles(head_bytes: int) -> PrefixTiles:
    return PrefixTiles(32, 32, 2, 2) if head_bytes <= 128 else PrefixTiles(16, 16, 2, 1)


# No decay is involved, so float16 has the range for this, as it has in FlashAttention.
_FLOAT16 = Arithmetic(tl.float16, tl.float32, "ieee", rounds=True)


@cache
def _settings(rule: Any, heads: int, size: int, math: Arithmetic) -> tuple[int, dict[str, Any]]:
    half = padded(size // 2, 16)
    tiles = rule(2 * half * math.operand.primitive_bitwidth // 8)
    settings = PrefixSettings(heads, size, half, tiles.block, tiles.step, math)
    return tiles.block, {"S": settings, "num_warps": tiles.warps, "num_stages": tiles.stages}


FORGET_PLANS.append(_settings.cache_clear)


def _launch(
    kernel: Any, rule: Any, inputs: tuple[Any, ...], owned: list[int], *results: Any
) -> None:
    """Give a program to each block of each of the `owned` numbers of tokens, for every head."""
    qkv, cos, sin, keys, values, lengths, mask = inputs
    (batch, tokens, _, heads, size), room = qkv.shape, keys.shape[1]
    math = _FLOAT16 if qkv.dtype == torch.float16 else arithmetic(qkv.dtype, wide_dtype(qkv))
    block, options = _settings(rule, heads, size, math)
    blocks = sum(ceil_div(count, block) for count in owned)
    own_mask = None if mask is None else mask[:, :, room:]
    views = map(view, (qkv, cos, sin, keys, values, lengths, mask, own_mask))
    arguments = *views, *results, tokens, room, blocks
    launch(kernel, batch * heads * blocks, qkv.device, *arguments, **options)


def forward(inputs: tuple[Any, ...], out: Tensor, log_sums: Tensor) -> None:
    _launch(_forward_kernel, _forward_tiles, inputs, [out.shape[1]], view(out), log_sums)


def backward(
    inputs: tuple[Any, ...],
    out: Tensor,
    log_sums: Tensor,
    d_out: Tensor,
    d_qkv: Tensor,
    d_keys: Tensor | None,
    d_values: Tensor | None,
) -> None:
    """Fill `d_qkv`, and add to `d_keys` and `d_values` if they are given."""
    owned = [out.shape[1], out.shape[1], 0 if d_keys is None else d_keys.shape[1]]
    gradients = map(view, (d_out, d_qkv, d_keys, d_values))
    _launch(_backward_kernel, _backward_tiles, inputs, owned, view(out), log_sums, *gradients)
