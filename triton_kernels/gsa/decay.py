"""The gates, as factors that turn a chunk's reads and writes into matrix products.

Let `lost[j]` be the bits that a slot has lost from the chunk's start up to and including token j,
and `seen[t]` those that token t sees: `lost[t]`, or `lost[t - 1]` if it reads before its write.
Token j's write then reaches token t with the weight

    write[j] 2^(lost[j] - seen[t])  =  rise[t] written[j]

    rise = 2^-seen        fall = 2^lost        written = write fall

These factors would overflow where a slot keeps winning. So a span with such gates is walked in
shorter chunks, and its factors are centred on 1. `Pace` says how. The first kernel stores the pace
and the factors, and all later ones load them.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from slotfuse.triton_kernels.gsa.dots import slot_dot
from slotfuse.triton_kernels.gsa.span import Chunk, Span, load_slots, store_slots
from slotfuse.triton_kernels.products import rounded
from slotfuse.triton_kernels.tiles import head_matrix, load_tile

LOG2_E = tl.constexpr(1.4426950408889634)
# No token loses more than the floor, so chunks of this many tokens are safe whatever the gates.
SHORTEST_STEP = tl.constexpr(4)
_PROBE = tl.constexpr(8)


class Pace(NamedTuple):
    step: tl.tensor  # tokens in a chunk
    centre: tl.tensor  # a power of two, which multiplies `rise` and divides `fall` and the states
    inverse_centre: tl.tensor


class Gates(NamedTuple):
    rise: tl.tensor  # [C, M]
    written: tl.tensor  # [C, M], rounded for a product
    kept: tl.tensor  # [M]: what is left of a slot at the chunk's end


@triton.jit
def bits_lost(log_keep: tl.tensor, S: tl.constexpr) -> tl.tensor:
    bits = log_keep.to(S.math.wide) * -LOG2_E
    return tl.where(bits > S.most_bits, S.most_bits, bits)


@triton.jit
def measure_sharpness(log_keep: tl.tuple, span: Span, S: tl.constexpr) -> tl.tensor:
    """The most bits that a slot loses in any of the span's runs of eight tokens."""
    ROWS: tl.constexpr = S.probe_rows
    losses = tl.zeros((ROWS // _PROBE, S.slots), S.math.wide)
    for first in tl.range(span.first, span.end, ROWS, num_stages=1):
        matrix = head_matrix(log_keep, span.sample, first, span.group)
        tile = load_tile(matrix, tl.arange(0, ROWS), span.end - first, tl.arange(0, S.slots), S.M)
        runs = bits_lost(tile, S).reshape(ROWS // _PROBE, _PROBE, S.slots)
        losses = tl.maximum(losses, tl.sum(runs, 1))
    return tl.max(losses)


@triton.jit
def pace_for(sharpness: tl.tensor, S: tl.constexpr) -> Pace:
    """The longest step at which the factors hold what a slot can lose in a chunk."""
    LIMIT: tl.constexpr = S.most_bits * SHORTEST_STEP
    # Wrong offsets can lead to a span whose sharpness was never stored.
    sharpness = tl.where((sharpness >= 0) & (sharpness <= S.most_bits * _PROBE), sharpness, 0)
    step = tl.full((), S.chunk, tl.int32)
    for _ in tl.static_range(2):
        step = tl.where(sharpness * step > LIMIT * _PROBE, step // 2, step)
    half = tl.floor(tl.minimum(sharpness * tl.cdiv(step, _PROBE), LIMIT) / 2)
    return Pace(step, tl.exp2(half), tl.exp2(-half))


@triton.jit
def factor_gates(
    write: tl.tuple, log_keep: tl.tuple, chunk: Chunk, pace: Pace, S: tl.constexpr
) -> Gates:
    bits = bits_lost(load_slots(log_keep, chunk, chunk.span.group, S), S)
    if S.warps == 1:
        lost = tl.cumsum(bits, 0)
    else:  # as a product with a triangle of ones, it needs no exchange between warps
        rows = tl.arange(0, S.chunk)
        lost = slot_dot((rows[None, :] <= rows[:, None]).to(S.math.wide), bits, None, True, S)
    rise = tl.exp2(bits - lost if S.read_before_write else -lost) * pace.centre
    fall = tl.exp2(lost) * pace.inverse_centre
    written = load_slots(write, chunk, chunk.span.group, S).to(S.math.wide) * fall
    return Gates(rise, rounded(written, S.math), tl.exp2(-tl.max(lost, 0)))


@triton.jit
def _kept_at(factors: tl.tuple, chunk: Chunk, S: tl.constexpr) -> tl.tuple:
    """Each chunk has its own row: those of a span start at least a shortest step apart."""
    row = (chunk.span.before + chunk.first) // SHORTEST_STEP + chunk.span.boundary
    start, _, _ = head_matrix(factors.kept, row, 0, chunk.span.group)
    slots = tl.arange(0, S.slots)
    return start + slots, slots < S.M


@triton.jit
def store_gates(factors: tl.tuple, chunk: Chunk, gates: Gates, S: tl.constexpr) -> None:
    store_slots(factors.rise, chunk, chunk.span.group, gates.rise, S)
    store_slots(factors.written, chunk, chunk.span.group, gates.written, S)
    pointers, inside = _kept_at(factors, chunk, S)
    tl.store(pointers, gates.kept, inside)


@triton.jit
def load_gates(factors: tl.tuple, chunk: Chunk, S: tl.constexpr) -> Gates:
    pointers, inside = _kept_at(factors, chunk, S)
    return Gates(
        load_slots(factors.rise, chunk, chunk.span.group, S),
        load_slots(factors.written, chunk, chunk.span.group, S),
        tl.load(pointers, inside, 0),
    )


@triton.jit
def sharpness_at(factors: tl.tuple, span: Span) -> tl.tensor:
    return head_matrix(factors.sharpness, span.boundary, 0, span.group)[0]


@triton.jit
def load_pace(factors: tl.tuple, span: Span, S: tl.constexpr) -> Pace:
    return pace_for(tl.load(sharpness_at(factors, span)), S)


@triton.jit
def visible(pairs: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """`pairs[t, j]` where token t sees the write of token j, else zero; rounded for a product."""
    t, j = tl.arange(0, S.chunk)[:, None], tl.arange(0, S.chunk)[None, :]
    return rounded(tl.where(j < t if S.read_before_write else j <= t, pairs, 0), S.math)
