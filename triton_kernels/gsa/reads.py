"""The three products with a chunk's slots, none of which builds them.

Keys and values enter alike, and so do outputs and gradients:

    score(q, k)  -> logits         score(do, v)  -> d_probs
    mix(p, v)    -> out            mix(dz, k)    -> dq
    deposit(write, k) -> the chunk's own part of the state;  deposit(dz, q) -> that of its gradient
"""

import triton
import triton.language as tl

from slotfuse.triton_kernels.chunks import locate_chunk
from slotfuse.triton_kernels.gsa.decay import (
    Chunk,
    Gates,
    load_tokens,
    mild_factors,
    segment_factors,
    visible,
)
from slotfuse.triton_kernels.products import dot, empty_sum
from slotfuse.triton_kernels.tiles import head_matrix, load_tile, store_tile


@triton.jit
def locate(cu_seqlens: tl.tuple | None, T: tl.tensor, N: tl.tensor, S: tl.constexpr) -> Chunk:
    index, group = tl.program_id(0) // S.G, tl.program_id(0) % S.G
    sample, first, length, boundary = locate_chunk(index, cu_seqlens, T, N, S.chunk)
    return Chunk(sample, first, length, boundary, group)


@triton.jit
def store_tokens(
    view: tl.tuple,
    chunk: Chunk,
    head: tl.tensor,
    cols: tl.tensor,
    D: tl.constexpr,
    tile: tl.tensor,
) -> None:
    matrix = head_matrix(view, chunk.sample, chunk.first, head)
    store_tile(matrix, tl.arange(0, tile.shape[0]), chunk.length, cols, D, tile)


@triton.jit
def load_state(
    states: tl.tuple,
    boundary: tl.tensor,
    chunk: Chunk,
    cols: tl.tensor,
    D: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    """[M, cols] of the state at a boundary."""
    matrix = head_matrix(states, boundary, 0, chunk.group)
    return load_tile(matrix, tl.arange(0, S.slots), S.M, cols, D)


@triton.jit
def score(
    queries: tl.tuple,
    head: tl.tensor,
    tokens: tl.tuple,
    states: tl.tuple,
    chunk: Chunk,
    gates: Gates,
    D: tl.constexpr,
    S: tl.constexpr,
    SHARP: tl.constexpr,
) -> tl.tensor:
    """Each query's dot product with each slot as it reads it, [C, M]."""
    pairs = empty_sum(S.chunk, S.chunk, S.math)
    scores = empty_sum(S.chunk, S.slots, S.math)
    for start in range(0, D, S.cols):
        cols = start + tl.arange(0, S.cols)
        query = load_tokens(queries, chunk, head, cols, D, S)
        pairs = dot(query, load_tokens(tokens, chunk, chunk.group, cols, D, S).T, S.math, pairs)
        scores = dot(query, load_state(states, chunk.boundary, chunk, cols, D, S).T, S.math, scores)
    pairs = visible(pairs, S)
    if SHARP:
        scores *= tl.exp2(gates.read)
        row = chunk.length * 0
        while row < chunk.length:
            rise, fall, row = segment_factors(gates, row, S)
            scores += rise * dot(pairs, gates.write * fall, S.math)
    else:
        rise, fall = mild_factors(gates)
        scores = rise * dot(pairs, gates.write * fall, S.math, scores)
    return scores


@triton.jit
def mix(
    weights: tl.tensor,
    head: tl.tensor,
    tokens: tl.tuple,
    states: tl.tuple,
    out: tl.tuple,
    chunk: Chunk,
    gates: Gates,
    D: tl.constexpr,
    S: tl.constexpr,
    SHARP: tl.constexpr,
) -> None:
    """Store each token's sum of the slots as it reads them, weighted by [C, M] `weights`."""
    decayed = weights * tl.exp2(gates.read)
    if SHARP:
        pairs = empty_sum(S.chunk, S.chunk, S.math)
        row = chunk.length * 0
        while row < chunk.length:
            rise, fall, row = segment_factors(gates, row, S)
            pairs = dot(weights * rise, (gates.write * fall).T, S.math, pairs)
    else:
        _, fall = mild_factors(gates)
        pairs = dot(decayed, (gates.write * fall).T, S.math)
    pairs = visible(pairs, S)
    for start in range(0, D, S.cols):
        cols = start + tl.arange(0, S.cols)
        mixed = dot(decayed, load_state(states, chunk.boundary, chunk, cols, D, S), S.math)
        mixed = dot(pairs, load_tokens(tokens, chunk, chunk.group, cols, D, S), S.math, mixed)
        store_tokens(out, chunk, head, cols, D, mixed)


@triton.jit
def deposit(
    weights: tl.tuple,
    decay: tl.tensor,
    tokens: tl.tuple,
    states_out: tl.tuple,
    boundary: tl.tensor,
    chunk: Chunk,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """Store (weights * decay)^T @ tokens at a boundary, summed over the group's HEADS heads."""
    slots = tl.arange(0, S.slots)
    matrix = head_matrix(states_out, boundary, 0, chunk.group)
    for start in range(0, D, S.deposit_cols):
        cols = start + tl.arange(0, S.deposit_cols)
        own = empty_sum(S.deposit_cols, S.slots, S.math)  # transposed: M may be 64 or more
        for head in range(chunk.group * HEADS, (chunk.group + 1) * HEADS):
            weight = load_tokens(weights, chunk, head, slots, S.M, S).to(S.math.wide) * decay
            own = dot(load_tokens(tokens, chunk, head, cols, D, S).T, weight, S.math, own)
        store_tile(matrix, slots, S.M, cols, D, own.T)
