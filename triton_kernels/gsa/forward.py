"""The forward kernels. `carry` runs between them, and joins the spans' own parts of the states.

S'  = kept (S + written^T [k, v])
p   = softmax(scale score(q, k))
out = mix(p rise, v)
"""

import triton
import triton.language as tl

from slotfuse.triton_kernels.gsa.decay import (
    factor_gates,
    load_gates,
    load_pace,
    measure_sharpness,
    pace_for,
    sharpness_at,
    store_gates,
)
from slotfuse.triton_kernels.gsa.reads import advance, as_logits, mix, score
from slotfuse.triton_kernels.gsa.span import (
    chunk_of,
    count_chunks,
    load_parts,
    load_state,
    load_tokens,
    locate,
    per_token,
    store_part,
    store_state,
    store_tokens,
)
from slotfuse.triton_kernels.products import empty_sum


@triton.jit(do_not_specialize=["T", "N", "L"])
def write_kernel(
    keys: tl.tuple,
    values: tl.tuple,
    write: tl.tuple,
    log_keep: tl.tuple,
    factors_out: tl.tuple,
    span_kept_out: tl.tensor,
    cu_seqlens: tl.tuple | None,
    T: tl.tensor,
    N: tl.tensor,
    L: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Store the gates' factors, and the span's own part of the states after it."""
    span = locate(cu_seqlens, T, N, L, S.G, S.blocks)
    if span.first < span.end:
        stores_gates = (span.group < S.gate_sets) & (span.block == 0)
        sharpness = measure_sharpness(log_keep, span, S)
        if stores_gates:
            tl.store(sharpness_at(factors_out, span), sharpness)
        pace = pace_for(sharpness, S)
        key_state = empty_sum(S.slots, S.key_width.cols, S.math)
        value_state = empty_sum(S.slots, S.value_width.cols, S.math)
        span_kept = tl.full((S.slots,), 1, S.math.wide)

        for index in tl.range(count_chunks(span, pace.step), num_stages=S.stages):
            chunk = chunk_of(span, index, pace.step)
            k = load_tokens(keys.tokens, chunk, span.group, S.key_width, S)
            v = load_tokens(values.tokens, chunk, span.group, S.value_width, S)
            gates = factor_gates(write, log_keep, chunk, pace, S)
            key_state = advance(key_state, k, gates, S.slots < 16 * S.warps, S)
            value_state = advance(value_state, v, gates, S.slots < 16 * S.warps, S)
            span_kept *= gates.kept
            if stores_gates:
                store_gates(factors_out, chunk, gates, S)

        after = span.boundary + 1
        store_state(keys.states, after, span, S.key_width, key_state * pace.centre, S)
        store_state(values.states, after, span, S.value_width, value_state * pace.centre, S)
        slots = tl.arange(0, S.slots)
        span_kept_out += (span.boundary.to(tl.int64) * S.G + span.group) * S.M
        tl.store(span_kept_out + slots, span_kept, slots < tl.where(span.block == 0, S.M, 0))


@triton.jit(do_not_specialize=["T", "N", "L"])
def read_kernel(
    q: tl.tuple | None,
    keys: tl.tuple,
    values: tl.tuple,
    factors: tl.tuple,
    scores_out: tl.tuple | None,
    log_sums_out: tl.tuple | None,
    out: tl.tuple | None,
    scale: tl.float64,
    cu_seqlens: tl.tuple | None,
    T: tl.tensor,
    N: tl.tensor,
    L: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Attend to the slots. `log_sums_out` is given when a backward pass will follow.

    Where both states do not fit the registers, this runs twice. The first launch has no `out`, and
    stores the scores. The second has no `q`, and loads them. The compiler drops the idle state.
    """
    TRAINS: tl.constexpr = log_sums_out is not None
    span = locate(cu_seqlens, T, N, L, S.G, S.blocks)
    if span.first < span.end:
        pace = load_pace(factors, span, S)
        key_state = load_state(keys.states, span.boundary, span, S.key_width, S)
        value_state = load_state(values.states, span.boundary, span, S.value_width, S)
        key_state, value_state = key_state * pace.inverse_centre, value_state * pace.inverse_centre

        for index in tl.range(count_chunks(span, pace.step), num_stages=S.stages):
            chunk = chunk_of(span, index, pace.step)
            gates = load_gates(factors, chunk, S)
            k = load_tokens(keys.tokens, chunk, span.group, S.key_width, S)
            v = load_tokens(values.tokens, chunk, span.group, S.value_width, S)
            for member in tl.range(S.R, num_stages=S.head_stages, loop_unroll_factor=S.unroll):
                head = span.group * S.R + member
                if q is None:
                    scores = load_parts(scores_out, chunk, head, S)
                else:
                    queries = load_tokens(q, chunk, head, S.key_width, S)
                    scores = score(queries, k, key_state, gates, TRAINS, S)
                    if scores_out is not None:
                        store_part(scores_out, chunk, head, scores, S)
                if out is not None:
                    logits = as_logits(scores, scale, S)
                    top = tl.max(logits, 1)
                    weights = tl.exp2(logits - top[:, None])
                    total = tl.sum(weights, 1)
                    weights *= gates.rise * (1 / total)[:, None]
                    mixed = mix(weights, v, value_state, gates, S)
                    store_tokens(out, chunk, head, S.value_width, mixed)
                    if TRAINS:
                        if span.block == 0:
                            pointers, inside = per_token(log_sums_out, chunk, head, S)
                            tl.store(pointers, top + tl.log2(total), inside)
            key_state = advance(key_state, k, gates, False, S)
            value_state = advance(value_state, v, gates, True, S)
