"""The gradients of the gates, summed over the heads and blocks of columns that share them.

    d_write = fall d_written

`log_keep[j]` scales whatever was written before token j and is read after it. Within a span that is

    passing  +  sum over t from j on of (gained[t] - written[t] d_written[t])

where `gained[t]` is what token t's reads added to the loss, and `passing` is all that leaves the
span at its end. A token that reads before its write is not reached by its own gate.

`passing` follows from the same formula at the span's start, where the result must be S . dS. So no
state within a span is needed, and rounding errors end at the span's edge.
"""

import triton
import triton.language as tl

from slotfuse.triton_kernels.gsa.decay import LOG2_E, bits_lost
from slotfuse.triton_kernels.gsa.span import Span, locate
from slotfuse.triton_kernels.tiles import head_matrix, load_tile, store_tile


@triton.jit
def _from_the_end(view: tl.tuple, span: Span, head: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """The place of a [L, slots] tile of the span, last token first, as `load_tile` takes it."""
    last, per_token, per_slot = head_matrix(view, span.sample, span.end - 1, head)
    slots = span.block * S.slots + tl.arange(0, S.slots)
    return (last, -per_token, per_slot), tl.arange(0, S.rows), span.end - span.first, slots, S.M


@triton.jit
def _load(view: tl.tuple, span: Span, head: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return load_tile(*_from_the_end(view, span, head, S)).to(S.math.wide)


@triton.jit
def _store(view: tl.tuple, span: Span, tile: tl.tensor, S: tl.constexpr) -> None:
    store_tile(*_from_the_end(view, span, span.group * S.parts, S), tile)


@triton.jit(do_not_specialize=["T", "N", "L"])
def gate_kernel(
    gained_parts: tl.tuple,
    d_written_parts: tl.tuple,
    totals: tl.tensor,
    log_keep: tl.tuple,
    factors: tl.tuple,
    cu_seqlens: tl.tuple | None,
    T: tl.tensor,
    N: tl.tensor,
    L: tl.tensor,
    S: tl.constexpr,
) -> None:
    """A program serves one span, one set of gates (its `group`) and one `block` of slots.

    d_write takes the place of the set's first part of `d_written`, and d_log_keep that of `gained`.
    `totals` is a contiguous [boundaries, sets * parts, sides, 2, M], from `token_kernel`.
    """
    span = locate(cu_seqlens, T, N, L, S.gate_sets, (S.M + S.slots - 1) // S.slots)
    if span.first < span.end:
        own_log_keep = _load(log_keep, span, span.group, S)
        rise = _load(factors.rise, span, span.group, S)
        written = _load(factors.written, span, span.group, S)
        gained, d_written = tl.zeros_like(rise), tl.zeros_like(rise)
        at_start, from_later = (
            tl.zeros((2, S.slots), S.math.wide),
            tl.zeros((2, S.slots), S.math.wide),
        )
        sides, slots = tl.arange(0, 2), span.block * S.slots + tl.arange(0, S.slots)
        for index in tl.range(S.parts, num_stages=1, loop_unroll_factor=min(S.parts, 4)):
            part = span.group * S.parts + index
            gained += _load(gained_parts, span, part, S)
            d_written += _load(d_written_parts, span, part, S)
            row = totals + (span.boundary.to(tl.int64) * S.gate_sets * S.parts + part) * 4 * S.M
            at_start += load_tile((row, 2 * S.M, 1), sides, 2, slots, S.M)
            from_later += load_tile((row + S.M, 2 * S.M, 1), sides, 2, slots, S.M)

        tl.debug_barrier()  # all threads have read the parts that are now replaced
        fall = (tl.exp2(bits_lost(own_log_keep, S)) if S.read_before_write else 1) / rise
        _store(d_written_parts, span, fall * d_written, S)

        net = gained - written * d_written
        # Where no later token reads, as before padding, exactly nothing passes.
        passing = tl.where(tl.sum(from_later, 0) == 0, 0, tl.sum(at_start, 0) - tl.sum(net, 0))
        d_log_keep = passing[None, :] + tl.cumsum(net, 0)
        if S.read_before_write:
            d_log_keep -= gained
        floored = own_log_keep * -LOG2_E > S.most_bits
        _store(gained_parts, span, tl.where(floored, 0, d_log_keep), S)
