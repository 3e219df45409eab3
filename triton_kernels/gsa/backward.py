"""The backward kernels. `carry` runs between them, from the last chunk to the first.

    dp = score(do, v)        dz = scale p (dp - p . dp)        dq = mix(dz, k)
    dS = 2^total dS' + 2^read [dz^T q, p^T do]

The rest is the same for keys, with (query, weight) = (q, dz), and for values, with (do, p).
Writing x = weight * rise, u = write * fall and pairs[t, j] = query_t . token_j where visible:

    d_token_j = sum_t (x_t . u_j) query_t + (write_j decay_to_end_j) dS'
    carried_j = decay_to_end_j (token_j . dS')
    d_write_j = carried_j + fall_j sum_t pairs[t, j] x_t

log_keep_j scales whatever was written before token j and is read after it. So its gradient is
2^total S . dS', plus the writes before j that reach the chunk's end, plus all reads after j, minus
those of them that go to writes from j on.
"""

import triton
import triton.language as tl

from slotfuse.triton_kernels.gsa.decay import (
    Chunk,
    Gates,
    decay_to_end,
    is_sharp,
    keep_bits,
    load_gates,
    load_tokens,
    mild_factors,
    segment_factors,
    visible,
)
from slotfuse.triton_kernels.gsa.reads import deposit, load_state, locate, mix, score, store_tokens
from slotfuse.triton_kernels.products import dot, empty_sum, rounded


@triton.jit
def _query_gradients(
    tensors: tl.tuple,
    probs_in: tl.tuple,
    d_scores_out: tl.tuple,
    d_out: tl.tuple,
    scale: tl.tensor,
    chunk: Chunk,
    gates: Gates,
    S: tl.constexpr,
    SHARP: tl.constexpr,
) -> None:
    k, v, key_states, value_states, dq = tensors
    slots = tl.arange(0, S.slots)
    for head in range(chunk.group * S.R, (chunk.group + 1) * S.R):
        probs = load_tokens(probs_in, chunk, head, slots, S.M, S).to(S.math.wide)
        d_probs = score(d_out, head, v, value_states, chunk, gates, S.Dv, S, SHARP)
        # Stored probabilities no longer sum to 1, which would leak what all slots have in common.
        mean = tl.sum(probs * d_probs, 1) / tl.maximum(tl.sum(probs, 1), 0.5)
        d_scores = scale * probs * (d_probs - mean[:, None])
        store_tokens(d_scores_out, chunk, head, slots, S.M, d_scores)
        mix(d_scores, head, k, key_states, dq, chunk, gates, S.Dk, S, SHARP)


@triton.jit(do_not_specialize=["T", "N"])
def query_kernel(
    tensors: tl.tuple,
    q: tl.tuple,
    d_scores: tl.tuple,
    d_key_states: tl.tuple,
    d_out: tl.tuple,
    probs: tl.tuple,
    d_value_states: tl.tuple,
    write: tl.tuple,
    log_keep: tl.tuple,
    scale: tl.float64,
    cu_seqlens: tl.tuple | None,
    T: tl.tensor,
    N: tl.tensor,
    S: tl.constexpr,
) -> None:
    """dz, dq, and the chunk's own part of dS."""
    chunk = locate(cu_seqlens, T, N, S)
    if chunk.length > 0:
        gates = load_gates(write, log_keep, chunk, S)
        factor = tl.full((), scale, S.math.wide)
        if is_sharp(gates):
            _query_gradients(tensors, probs, d_scores, d_out, factor, chunk, gates, S, True)
        else:
            _query_gradients(tensors, probs, d_scores, d_out, factor, chunk, gates, S, False)
        tl.debug_barrier()  # threads now read entries of dz that others stored
        decay = tl.exp2(gates.read)
        deposit(d_scores, decay, q, d_key_states, chunk.boundary, chunk, S.R, S.Dk, S)
        deposit(probs, decay, d_out, d_value_states, chunk.boundary, chunk, S.R, S.Dv, S)


@triton.jit
def _through_pairs(
    sums: tl.tuple,
    pairs: tl.tensor,
    weight: tl.tensor,
    rise: tl.tensor,
    fall: tl.tensor,
    gates: Gates,
    S: tl.constexpr,
) -> tl.tuple:
    """Add what passes between the tokens of the chunk, for the rows that `rise` covers."""
    reach, d_write, reads, writes = sums
    # Most of `reads` and `writes` cancels in d_log_keep. It does so exactly only if both are made
    # of the very operands that the dots see.
    x, u = rounded(weight * rise, S.math), rounded(gates.write * fall, S.math)
    received = dot(pairs.T, x, S.math)
    return (
        dot(u, x.T, S.math, reach),
        d_write + fall * received,
        reads + x.to(S.math.wide) * dot(pairs, u, S.math),
        writes + u.to(S.math.wide) * received,
    )


@triton.jit
def _side_gradients(
    side: tl.tuple,
    sums: tl.tuple,
    chunk: Chunk,
    gates: Gates,
    D: tl.constexpr,
    S: tl.constexpr,
    SHARP: tl.constexpr,
) -> tl.tuple:
    """Store dk or dv, and add their side of the sums behind the gates' gradients."""
    queries, weights, d_states, tokens, states, d_tokens_out = side
    d_write, reads, writes, passing = sums
    slots = tl.arange(0, S.slots)
    for start in range(0, D, S.token_cols):
        cols = start + tl.arange(0, S.token_cols)
        token = load_tokens(tokens, chunk, chunk.group, cols, D, S)
        state = load_state(states, chunk.boundary, chunk, cols, D, S)
        d_state = load_state(d_states, chunk.boundary + 1, chunk, cols, D, S)

        to_end = decay_to_end(gates)
        carried = to_end * dot(token, d_state.T, S.math)
        d_write += carried
        writes += gates.write * carried
        passing += tl.sum(gates.write * carried, 0, keep_dims=True)
        overlap = tl.sum(state.to(S.math.wide) * d_state.to(S.math.wide), 1)
        passing += (tl.exp2(gates.total) * overlap)[None, :]
        d_token = dot(gates.write * to_end, d_state, S.math)

        for head in range(chunk.group * S.R, (chunk.group + 1) * S.R):
            query = load_tokens(queries, chunk, head, cols, D, S)
            weight = load_tokens(weights, chunk, head, slots, S.M, S).to(S.math.wide)
            reads += weight * tl.exp2(gates.read) * dot(query, state.T, S.math)
            pairs = visible(dot(query, token.T, S.math), S)
            between = (empty_sum(S.chunk, S.chunk, S.math), d_write, reads, writes)
            if SHARP:
                row = chunk.length * 0
                while row < chunk.length:
                    rise, fall, row = segment_factors(gates, row, S)
                    between = _through_pairs(between, pairs, weight, rise, fall, gates, S)
            else:
                rise, fall = mild_factors(gates)
                between = _through_pairs(between, pairs, weight, rise, fall, gates, S)
            reach, d_write, reads, writes = between
            d_token = dot(visible(reach.T, S).T, query, S.math, d_token)
        store_tokens(d_tokens_out, chunk, chunk.group, cols, D, d_token)
    return d_write, reads, writes, passing


@triton.jit
def _both_sides(
    keys: tl.tuple,
    values: tl.tuple,
    chunk: Chunk,
    gates: Gates,
    S: tl.constexpr,
    SHARP: tl.constexpr,
) -> tl.tuple:
    zeros = empty_sum(S.chunk, S.slots, S.math)
    sums = (zeros, zeros, zeros, empty_sum(1, S.slots, S.math))
    sums = _side_gradients(keys, sums, chunk, gates, S.Dk, S, SHARP)
    return _side_gradients(values, sums, chunk, gates, S.Dv, S, SHARP)


@triton.jit(do_not_specialize=["T", "N"])
def token_kernel(
    keys: tl.tuple,
    values: tl.tuple,
    d_write_out: tl.tuple,
    d_log_keep_out: tl.tuple,
    write: tl.tuple,
    log_keep: tl.tuple,
    cu_seqlens: tl.tuple | None,
    T: tl.tensor,
    N: tl.tensor,
    S: tl.constexpr,
) -> None:
    """dk, dv and the gradients of the gates."""
    chunk = locate(cu_seqlens, T, N, S)
    if chunk.length > 0:
        gates = load_gates(write, log_keep, chunk, S)
        if is_sharp(gates):
            d_write, reads, writes, passing = _both_sides(keys, values, chunk, gates, S, True)
        else:
            d_write, reads, writes, passing = _both_sides(keys, values, chunk, gates, S, False)
        d_log_keep = passing + tl.cumsum(reads - writes, 0, reverse=True)
        if S.read_before_write:
            d_log_keep -= reads
        d_log_keep = tl.where(keep_bits(log_keep, chunk, S) < S.floor_bits, 0, d_log_keep)
        store_tokens(d_write_out, chunk, chunk.group, tl.arange(0, S.slots), S.M, d_write)
        store_tokens(d_log_keep_out, chunk, chunk.group, tl.arange(0, S.slots), S.M, d_log_keep)
