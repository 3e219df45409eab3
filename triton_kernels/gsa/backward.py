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

from slotfuse.triton_kernels.gsa.chunk import (
    Chunk,
    load_slots,
    load_state,
    load_tokens,
    locate,
    store_slots,
    store_tokens,
)
from slotfuse.triton_kernels.gsa.decay import (
    Gates,
    decay_to_end,
    is_sharp,
    keep_bits,
    load_gates,
    mild_factors,
    segment_factors,
)
from slotfuse.triton_kernels.gsa.reads import deposit, mix, query_products, reach, score
from slotfuse.triton_kernels.products import dot, rounded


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
    for head in range(chunk.group * S.R, (chunk.group + 1) * S.R):
        probs = load_slots(probs_in, chunk, head, S)
        d_probs = score(d_out, head, v, value_states, chunk, gates, S.Dv, S, SHARP)
        # Stored probabilities no longer sum to 1, which would leak what all slots have in common.
        mean = tl.sum(probs * d_probs, 1) / tl.maximum(tl.sum(probs, 1), 0.5)
        d_scores = scale * probs * (d_probs - mean[:, None])
        store_slots(d_scores_out, chunk, head, d_scores, S)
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
def _token_gradients(
    side: tl.tuple,
    d_tokens_out: tl.tuple,
    chunk: Chunk,
    gates: Gates,
    D: tl.constexpr,
    S: tl.constexpr,
    SHARP: tl.constexpr,
) -> None:
    """Store dk or dv."""
    queries, weights, d_states, _, _ = side
    for start in range(0, D, S.cols):
        cols = start + tl.arange(0, S.cols)
        d_state = load_state(d_states, chunk.boundary + 1, chunk, cols, D, S)
        d_token = dot(gates.write * decay_to_end(gates), d_state, S.math)
        for head in range(chunk.group * S.R, (chunk.group + 1) * S.R):
            pairs = reach(load_slots(weights, chunk, head, S), chunk, gates, S, SHARP)
            d_token = dot(pairs.T, load_tokens(queries, chunk, head, cols, D, S), S.math, d_token)
        store_tokens(d_tokens_out, chunk, chunk.group, cols, D, d_token)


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
    d_write, reads, writes = sums
    # Most of `reads` and `writes` cancels in d_log_keep. It does so exactly only if both are made
    # of the very operands that the dots see.
    x, u = rounded(weight * rise, S.math), rounded(gates.write * fall, S.math)
    received = dot(pairs.T, x, S.math)
    return (
        d_write + fall * received,
        reads + x.to(S.math.wide) * dot(pairs, u, S.math),
        writes + u.to(S.math.wide) * received,
    )


@triton.jit
def _through_reads(
    sums: tl.tuple,
    side: tl.tuple,
    chunk: Chunk,
    gates: Gates,
    D: tl.constexpr,
    S: tl.constexpr,
    SHARP: tl.constexpr,
) -> tl.tuple:
    """Add what the gates change in the chunk's own outputs."""
    queries, weights, _, tokens, states = side
    for head in range(chunk.group * S.R, (chunk.group + 1) * S.R):
        weight = load_slots(weights, chunk, head, S)
        pairs, with_state = query_products(queries, head, tokens, states, chunk, D, S)
        sums = (sums[0], sums[1] + weight * tl.exp2(gates.read) * with_state, sums[2])
        if SHARP:
            row = chunk.length * 0
            while row < chunk.length:
                rise, fall, row = segment_factors(gates, row, S)
                sums = _through_pairs(sums, pairs, weight, rise, fall, gates, S)
        else:
            rise, fall = mild_factors(gates)
            sums = _through_pairs(sums, pairs, weight, rise, fall, gates, S)
    return sums


@triton.jit
def _with_next_state(
    totals: tl.tuple, side: tl.tuple, chunk: Chunk, D: tl.constexpr, S: tl.constexpr
) -> tl.tuple:
    """Add token . dS', [C, M], and S . dS', [M]."""
    _, _, d_states, tokens, states = side
    of_tokens, of_state = totals
    for start in range(0, D, S.cols):
        cols = start + tl.arange(0, S.cols)
        d_state = load_state(d_states, chunk.boundary + 1, chunk, cols, D, S)
        state = load_state(states, chunk.boundary, chunk, cols, D, S)
        token = load_tokens(tokens, chunk, chunk.group, cols, D, S)
        of_tokens = dot(token, d_state.T, S.math, of_tokens)
        of_state += tl.sum(state.to(S.math.wide) * d_state.to(S.math.wide), 1)
    return of_tokens, of_state


@triton.jit
def _both_sides(
    keys: tl.tuple,
    values: tl.tuple,
    dk: tl.tuple,
    dv: tl.tuple,
    chunk: Chunk,
    gates: Gates,
    S: tl.constexpr,
    SHARP: tl.constexpr,
) -> tl.tuple:
    _token_gradients(keys, dk, chunk, gates, S.Dk, S, SHARP)
    _token_gradients(values, dv, chunk, gates, S.Dv, S, SHARP)
    zeros = tl.zeros_like(gates.write)
    sums = _through_reads((zeros, zeros, zeros), keys, chunk, gates, S.Dk, S, SHARP)
    return _through_reads(sums, values, chunk, gates, S.Dv, S, SHARP)


@triton.jit(do_not_specialize=["T", "N"])
def token_kernel(
    keys: tl.tuple,
    values: tl.tuple,
    dk: tl.tuple,
    dv: tl.tuple,
    d_write_out: tl.tuple,
    d_log_keep_out: tl.tuple,
    write: tl.tuple,
    log_keep: tl.tuple,
    cu_seqlens: tl.tuple | None,
    T: tl.tensor,
    N: tl.tensor,
    S: tl.constexpr,
) -> None:
    """dk, dv and the gradients of the gates. A side is (queries, weights, dS, tokens, S)."""
    chunk = locate(cu_seqlens, T, N, S)
    if chunk.length > 0:
        gates = load_gates(write, log_keep, chunk, S)
        if is_sharp(gates):
            d_write, reads, writes = _both_sides(keys, values, dk, dv, chunk, gates, S, True)
        else:
            d_write, reads, writes = _both_sides(keys, values, dk, dv, chunk, gates, S, False)

        totals = (tl.zeros_like(gates.write), tl.zeros_like(gates.total))
        totals = _with_next_state(totals, keys, chunk, S.Dk, S)
        of_tokens, of_state = _with_next_state(totals, values, chunk, S.Dv, S)
        carried = decay_to_end(gates) * of_tokens
        store_slots(d_write_out, chunk, chunk.group, d_write + carried, S)

        passing = tl.exp2(gates.total) * of_state + tl.sum(gates.write * carried, 0)
        later = tl.cumsum(reads - writes - gates.write * carried, 0, reverse=True)
        d_log_keep = passing[None, :] + (later - reads if S.read_before_write else later)
        d_log_keep = tl.where(keep_bits(log_keep, chunk, S) < S.floor_bits, 0, d_log_keep)
        store_slots(d_log_keep_out, chunk, chunk.group, d_log_keep, S)
