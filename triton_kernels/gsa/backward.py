"""The backward walks. Two go forward through a span with S, and the last goes backward with dS.

    scores_kernel   dp = score(do, v)        dz = scale p (dp - p . dp)
    query_kernel    dq = mix(dz rise, k)

The rest is the same for keys, with (query, weight) = (q, dz rise), and for values, with
(do, p rise). The first two kernels also sum the span's own part of dS, and `carry` joins those
parts from the last span to the first. With pairs[t, j] = query_t . token_j where visible:

    token_kernel    d_token   = written (kept dS') + visible(weight written^T)^T query
                    d_written = token (kept dS')^T + pairs^T weight
                    dS        = kept dS' + weight^T query

`gates.py` takes the gradient of `log_keep` as a difference between what the reads gained, which
`scores_kernel` stores, and what the writes did. Most of it cancels, and does so exactly only if
both are made of the same operands. So each operand is rounded once, alike in all kernels. States
are running sums, which cannot be rounded alike, so they enter those products with twice the digits.
"""

import triton
import triton.language as tl

from slotfuse.triton_kernels.gsa.decay import Gates, load_gates, load_pace, visible
from slotfuse.triton_kernels.gsa.dots import deposit, leading, slot_dot, wide_dot
from slotfuse.triton_kernels.gsa.reads import advance, load_attention, mix, score
from slotfuse.triton_kernels.gsa.span import (
    Chunk,
    Span,
    chunk_of,
    count_chunks,
    load_parts,
    load_slots,
    load_state,
    load_tokens,
    locate,
    store_part,
    store_state,
    store_tokens,
)
from slotfuse.triton_kernels.products import dot


@triton.jit(do_not_specialize=["T", "N", "L"])
def scores_kernel(
    values: tl.tuple,
    factors: tl.tuple,
    key_weights_out: tl.tuple,
    gained_out: tl.tuple,
    scale: tl.float64,
    cu_seqlens: tl.tuple | None,
    T: tl.tensor,
    N: tl.tensor,
    L: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Store `dz rise`, what each token's reads gained, and the span's part of the values' dS."""
    WIDTH: tl.constexpr = S.value_width
    span = locate(cu_seqlens, T, N, L, S.G, S.blocks)
    if span.first < span.end:
        pace = load_pace(factors, span, S)
        state = load_state(values.states, span.boundary, span, WIDTH, S) * pace.inverse_centre
        d_state = tl.zeros_like(state)
        passed = tl.full((S.slots,), 1, S.math.wide) * pace.inverse_centre  # kept since the start

        for index in tl.range(count_chunks(span, pace.step), num_stages=S.stages):
            chunk = chunk_of(span, index, pace.step)
            gates = load_gates(factors, chunk, S)
            v = load_tokens(values.tokens, chunk, span.group, WIDTH, S)
            by_keys, by_values = tl.zeros_like(gates.rise), tl.zeros_like(gates.rise)
            for member in tl.range(S.R, num_stages=S.head_stages, loop_unroll_factor=S.unroll):
                head = span.group * S.R + member
                d_out = load_tokens(values.queries, chunk, head, WIDTH, S)
                scores, probs = load_attention(values.weights, scale, chunk, head, S)
                d_probs = score(d_out, v, state, gates, True, S)
                # Adding zero ties `probs` to the product's layout, so Triton computes it only once.
                probs = tl.fma(d_probs, tl.zeros_like(probs), probs)
                gains = probs * d_probs
                d_logits = gains - probs * tl.sum(gains, 1, keep_dims=True)
                weights = leading(d_logits * (tl.full((), scale, S.math.wide) * gates.rise), S)
                store_part(key_weights_out, chunk, head, weights, S)
                by_keys += weights * scores
                by_values += gains
                d_state = deposit(d_state, probs * (gates.rise * passed[None, :]), d_out, True, S)
            store_part(gained_out, chunk, span.group, by_keys / gates.rise + by_values, S)
            state = advance(state, v, gates, False, S)
            passed *= gates.kept

        store_state(values.d_states, span.boundary, span, WIDTH, d_state, S)


@triton.jit(do_not_specialize=["T", "N", "L"])
def query_kernel(
    keys: tl.tuple,
    factors: tl.tuple,
    dq: tl.tuple,
    cu_seqlens: tl.tuple | None,
    T: tl.tensor,
    N: tl.tensor,
    L: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Store dq, and the span's own part of the keys' dS."""
    WIDTH: tl.constexpr = S.key_width
    span = locate(cu_seqlens, T, N, L, S.G, S.blocks)
    if span.first < span.end:
        pace = load_pace(factors, span, S)
        state = load_state(keys.states, span.boundary, span, WIDTH, S) * pace.inverse_centre
        d_state = tl.zeros_like(state)
        passed = tl.full((S.slots,), 1, S.math.wide) * pace.inverse_centre  # kept since the start

        for index in tl.range(count_chunks(span, pace.step), num_stages=S.stages):
            chunk = chunk_of(span, index, pace.step)
            gates = load_gates(factors, chunk, S)
            k = load_tokens(keys.tokens, chunk, span.group, WIDTH, S)
            for member in tl.range(S.R, num_stages=S.head_stages, loop_unroll_factor=S.unroll):
                head = span.group * S.R + member
                q = load_tokens(keys.queries, chunk, head, WIDTH, S)
                weights = load_parts(keys.weights, chunk, head, S)
                store_tokens(dq, chunk, head, WIDTH, mix(weights, k, state, gates, S))
                d_state = deposit(d_state, weights * passed[None, :], q, False, S)
            state = advance(state, k, gates, True, S)
            passed *= gates.kept

        store_state(keys.d_states, span.boundary, span, WIDTH, d_state, S)


@triton.jit
def _step_back(
    side: tl.tuple,
    d_state: tl.tensor,
    d_written: tl.tensor,
    chunk: Chunk,
    gates: Gates,
    scale: tl.float64,
    VALUES: tl.constexpr,
    S: tl.constexpr,
) -> tl.tuple:
    """Store the chunk's dk or dv. Returns dS before the chunk, and the sum with `d_written`."""
    WIDTH: tl.constexpr = S.value_width if VALUES else S.key_width
    # Where little is written, all slots have nearly the same probability, and the router learns
    # from the small differences. A sum of the keys' rounded parts must stay exact too.
    PRECISE: tl.constexpr = VALUES or S.blocks > 1
    group = chunk.span.group
    tokens = load_tokens(side.tokens, chunk, group, WIDTH, S)
    d_state *= gates.kept[:, None]
    d_tokens = wide_dot(gates.written, d_state, None, S)
    d_written = slot_dot(tokens, d_state.T, d_written, True, S)
    for member in tl.range(S.R, num_stages=S.head_stages, loop_unroll_factor=S.unroll):
        head = group * S.R + member
        queries = load_tokens(side.queries, chunk, head, WIDTH, S)
        if VALUES:
            weights = load_attention(side.weights, scale, chunk, head, S)[1] * gates.rise
        else:
            weights = load_parts(side.weights, chunk, head, S)
        # Both are [j, t], which is how the next products take them.
        pairs = visible(dot(tokens, queries.T, S.math).T, S).T
        reach = visible(dot(gates.written, weights.T, S.math).T, S).T
        d_tokens = wide_dot(reach, queries, d_tokens, S)
        d_written = slot_dot(pairs, weights, d_written, PRECISE, S)
        d_state = deposit(d_state, weights, queries, PRECISE, S)
    store_tokens(side.d_tokens, chunk, group, WIDTH, d_tokens)
    return d_state, d_written


@triton.jit
def _store_total(
    side: tl.tuple, which: tl.constexpr, span: Span, terms: tl.tensor, S: tl.constexpr
) -> None:
    """Store a sum over this program's columns in the side's [boundaries, parts, 2, M] totals."""
    start, per_boundary, per_part, per_row, _ = side.totals
    start += span.boundary.to(tl.int64) * per_boundary + which * per_row
    slots = tl.arange(0, S.slots)
    start += (span.group * S.blocks + span.block) * per_part
    tl.store(start + slots, tl.sum(terms, 1), slots < S.M)


@triton.jit
def _enter(side: tl.tuple | None, span: Span, WIDTH: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """dS after the span. Its size is stored, since it shows whether any later token reads."""
    if side is None:
        return tl.zeros((), S.math.wide)
    else:
        d_state = load_state(side.d_states, span.boundary + 1, span, WIDTH, S)
        _store_total(side, 1, span, tl.abs(d_state), S)
        return d_state


@triton.jit
def _leave(
    side: tl.tuple | None, d_state: tl.tensor, span: Span, WIDTH: tl.constexpr, S: tl.constexpr
) -> None:
    """Store S . dS at the span's start: all that is written before it and read from there on."""
    if side is not None:
        state = load_state(side.states, span.boundary, span, WIDTH, S)
        _store_total(side, 0, span, state * d_state, S)


@triton.jit(do_not_specialize=["T", "N", "L"])
def token_kernel(
    keys: tl.tuple | None,
    values: tl.tuple | None,
    factors: tl.tuple,
    d_written_out: tl.tuple,
    scale: tl.float64,
    cu_seqlens: tl.tuple | None,
    T: tl.tensor,
    N: tl.tensor,
    L: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Store dk, dv and d_written.

    Where both states do not fit the registers, this runs for the values, and then for the keys.
    """
    span = locate(cu_seqlens, T, N, L, S.G, S.blocks)
    if span.first < span.end:
        pace = load_pace(factors, span, S)
        d_keys = _enter(keys, span, S.key_width, S) * pace.centre
        d_values = _enter(values, span, S.value_width, S) * pace.centre

        chunks = count_chunks(span, pace.step)
        for done in tl.range(chunks, num_stages=S.stages):
            chunk = chunk_of(span, chunks - 1 - done, pace.step)
            gates = load_gates(factors, chunk, S)
            d_written = tl.zeros_like(gates.rise)
            if values is not None:
                d_values, d_written = _step_back(
                    values, d_values, d_written, chunk, gates, scale, True, S
                )
            if keys is not None:
                d_keys, d_written = _step_back(
                    keys, d_keys, d_written, chunk, gates, scale, False, S
                )
            if values is None:
                d_written += load_slots(d_written_out, chunk, span.group * S.blocks + span.block, S)
            store_part(d_written_out, chunk, span.group, d_written, S)

        _leave(keys, d_keys * pace.inverse_centre, span, S.key_width, S)
        _leave(values, d_values * pace.inverse_centre, span, S.value_width, S)
