"""The three products with a chunk's slots, none of which builds them.

Keys and values enter alike, and so do outputs and gradients:

    score(q, k)  -> logits         score(do, v)  -> d_probs
    mix(p, v)    -> out            mix(dz, k)    -> dq
    deposit(write, k) -> the chunk's own part of the state;  deposit(dz, q) -> that of its gradient
"""

import triton
import triton.language as tl

from slotfuse.triton_kernels.gsa.chunk import (
    Chunk,
    load_slots,
    load_state,
    load_tokens,
    store_tokens,
)
from slotfuse.triton_kernels.gsa.decay import Gates, mild_factors, segment_factors, visible
from slotfuse.triton_kernels.products import dot, empty_sum, rounded
from slotfuse.triton_kernels.tiles import head_matrix, store_tile


@triton.jit
def query_products(
    queries: tl.tuple,
    head: tl.tensor,
    tokens: tl.tuple,
    states: tl.tuple,
    chunk: Chunk,
    D: tl.constexpr,
    S: tl.constexpr,
) -> tl.tuple:
    """Each query's dot products with the tokens it sees, [C, C], and with the state, [C, M]."""
    pairs, with_state = empty_sum(S.chunk, S.chunk, S.math), empty_sum(S.chunk, S.slots, S.math)
    for start in range(0, D, S.cols):
        cols = start + tl.arange(0, S.cols)
        query = load_tokens(queries, chunk, head, cols, D, S)
        pairs = dot(query, load_tokens(tokens, chunk, chunk.group, cols, D, S).T, S.math, pairs)
        state = load_state(states, chunk.boundary, chunk, cols, D, S)
        with_state = dot(query, state.T, S.math, with_state)
    return rounded(visible(pairs, S), S.math), with_state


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
    pairs, scores = query_products(queries, head, tokens, states, chunk, D, S)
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
def reach(
    weights: tl.tensor, chunk: Chunk, gates: Gates, S: tl.constexpr, SHARP: tl.constexpr
) -> tl.tensor:
    """How much of token j reaches token t, which weights the slots by `weights[t]`, [C, C]."""
    if SHARP:
        pairs = empty_sum(S.chunk, S.chunk, S.math)
        row = chunk.length * 0
        while row < chunk.length:
            rise, fall, row = segment_factors(gates, row, S)
            pairs = dot(weights * rise, (gates.write * fall).T, S.math, pairs)
    else:
        rise, fall = mild_factors(gates)
        pairs = dot(weights * rise, (gates.write * fall).T, S.math)
    return rounded(visible(pairs, S), S.math)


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
    pairs, decayed = reach(weights, chunk, gates, S, SHARP), weights * tl.exp2(gates.read)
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
            weight = load_slots(weights, chunk, head, S) * decay
            own = dot(load_tokens(tokens, chunk, head, cols, D, S).T, weight, S.math, own)
        store_tile(matrix, slots, S.M, cols, D, own.T)
