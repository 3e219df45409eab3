"""The gates of one chunk, and the weights with which its tokens reach each other.

With `written[j]` the bits of decay up to and including token j, and `read[t]` those that token t
sees (`written[t]`, or `written[t - 1]` when it reads before its write), each slot has

    weight[t, j] = write[j] 2^(read[t] - written[j]) = rise[t] * fall[j] * write[j]

The plain factors, rise = 2^read and fall = 2^-written, overflow where a slot keeps winning. Such a
chunk is SHARP: its rows are cut into segments, each with factors relative to its own first row.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from slotfuse.triton_kernels.gsa.chunk import Chunk, load_slots

_LOG2_E = tl.constexpr(1.4426950408889634)
_MILD_BITS = tl.constexpr(64)
_SEGMENT_BITS = tl.constexpr(80)


class Gates(NamedTuple):
    write: tl.tensor  # [C, M]
    written: tl.tensor  # [C, M] in bits, at most 0
    read: tl.tensor  # [C, M] in bits
    total: tl.tensor  # [M] in bits, over the whole chunk


@triton.jit
def keep_bits(log_keep: tl.tuple, chunk: Chunk, S: tl.constexpr) -> tl.tensor:
    return load_slots(log_keep, chunk, chunk.group, S) * _LOG2_E


@triton.jit
def load_gates(write: tl.tuple, log_keep: tl.tuple, chunk: Chunk, S: tl.constexpr) -> Gates:
    bits = keep_bits(log_keep, chunk, S)
    bits = tl.where(bits < S.floor_bits, S.floor_bits, bits)
    written = tl.cumsum(bits, 0)
    return Gates(
        load_slots(write, chunk, chunk.group, S),
        written,
        written - bits if S.read_before_write else written,
        tl.sum(bits, 0),
    )


@triton.jit
def is_sharp(gates: Gates) -> tl.tensor:
    return tl.min(gates.total) < -_MILD_BITS


@triton.jit
def decay_to_end(gates: Gates) -> tl.tensor:
    """What is left at the chunk's end of each token's write, [C, M]."""
    return tl.exp2(gates.total[None, :] - gates.written)


@triton.jit
def visible(pairs: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """`pairs[t, j]` where token t sees the write of token j, else zero."""
    t, j = tl.arange(0, S.chunk)[:, None], tl.arange(0, S.chunk)[None, :]
    return tl.where(j < t if S.read_before_write else j <= t, pairs, 0)


@triton.jit
def mild_factors(gates: Gates) -> tl.tuple:
    return tl.exp2(gates.read), tl.exp2(-gates.written)


@triton.jit
def segment_factors(gates: Gates, start: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """rise, fall and the end of the longest safe segment from row `start`. rise is 0 elsewhere."""
    rows = tl.arange(0, S.chunk)
    base = tl.sum(tl.where(rows[:, None] == start, gates.read, 0), 0, keep_dims=True)  # [1, M]
    too_far = (tl.max(base - gates.read, 1) > _SEGMENT_BITS) & (rows > start)
    end = tl.min(tl.where(too_far, rows, S.chunk))
    # Both are centred on 1, or small gradients would underflow. The cap touches only pairs that
    # are not visible, and keeps them finite.
    inside = ((rows >= start) & (rows < end))[:, None]
    rise = tl.where(inside, tl.exp2(gates.read - base + _SEGMENT_BITS // 2), 0)
    fall = tl.exp2(tl.minimum(base - gates.written, _SEGMENT_BITS) - _SEGMENT_BITS // 2)
    return rise, fall, end
