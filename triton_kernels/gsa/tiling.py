"""The rules that cut a call into spans and blocks of columns, and give each kernel its settings."""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
import triton.language as tl

from slotfuse.precision import log_keep_floor
from slotfuse.sequences import Sequences
from slotfuse.triton_kernels.launch import Constants, ceil_div, padded
from slotfuse.triton_kernels.products import Arithmetic
from slotfuse.triton_kernels.tuning import TileRule, tile_rule

CHUNK = 16
_SHORTEST_SPAN = 2 * CHUNK


class Sizes(NamedTuple):
    """All that the compiled code of a call depends on."""

    R: int  # query heads for each key/value head
    G: int
    M: int
    Dk: int
    Dv: int
    gate_sets: int  # 1 or G
    read_before_write: bool
    activations: torch.dtype
    wide: torch.dtype
    math: Arithmetic


class Cut(NamedTuple):
    """How a call is shared out. It sets what the forward stores, so the backward must repeat it."""

    cols: int  # the most columns of a state that one program holds
    warps: int  # of a program
    resident_warps: int  # spans get shorter until the call has about this many warps
    together: bool  # whether a program holds the keys' and the values' states at once


class Loops(NamedTuple):
    """How one kernel's loops over chunks and over a group's heads are compiled."""

    stages: int  # of the software pipeline in the innermost loop
    unrolled_heads: int  # a group of at most this many heads gets no loop


@tile_rule(
    "gated_slot_attention cut",
    cols=(32, 64, 128),
    warps=(1, 2, 4),
    resident_warps=(528, 1056, 2112),
    together=(False, True),
)
def cut_for(sizes: Sizes) -> Cut:
    slots = padded(sizes.M, 16)
    cols = min(padded(max(sizes.Dk, sizes.Dv), 16), 2048 // _operand_bits(sizes))
    # Each warp takes 16 slots. With no more slots than that, two warps share the widest states.
    warps = max(slots // 16, 2 if sizes.math.operand == tl.bfloat16 and cols > 64 else 1)
    # At 255 registers, each of an H100's 132 multiprocessors holds eight warps.
    return Cut(cols, warps, 1056, together=warps <= 2 and _is_light(sizes, cols, warps))


def _operand_bits(sizes: Sizes) -> int:
    return int(sizes.math.operand.primitive_bitwidth)


def _is_light(sizes: Sizes, cols: int, warps: int) -> bool:
    """Whether a warp's share of a state leaves it the registers for a second one."""
    return padded(sizes.M, 16) * cols * _operand_bits(sizes) <= 16384 * warps


def _loops_rule(kernel: str, unrolled_heads: int) -> TileRule[[Sizes, Cut], Loops]:
    @tile_rule(f"gated_slot_attention {kernel}", stages=(1, 2, 3), unrolled_heads=(1, 2, 4))
    def loops_for(sizes: Sizes, cut: Cut) -> Loops:
        # Wider operands would not fit 99 KB of shared memory in a pipeline.
        if kernel == "write" or _operand_bits(sizes) > 16:
            return Loops(1, 1)
        if not _is_light(sizes, cut.cols, cut.warps):
            return Loops(1 if kernel == "scores" and sizes.R > 1 else 3, 1)
        return Loops(2 if cut.warps == 1 and unrolled_heads >= sizes.R else 3, unrolled_heads)

    return loops_for


LOOPS = {
    kernel: _loops_rule(kernel, unrolled_heads)
    for kernel, unrolled_heads in {
        "write": 1,
        "read": 2,
        "scores": 1,
        "query": 4,
        "token": 4,
    }.items()
}


def count_blocks(sizes: Sizes, cut: Cut) -> int:
    return ceil_div(max(sizes.Dk, sizes.Dv), cut.cols)


def _wanted_spans(sizes: Sizes, cut: Cut) -> int:
    return cut.resident_warps // (sizes.G * count_blocks(sizes, cut) * cut.warps)


def _longest_span(sizes: Sizes) -> int:
    """Rounding errors in the gates' gradients grow along a span, and float32 allows fewer.

    Both passes must cut the same spans. So this ignores the TF32 setting, which can change.
    """
    return 128 if sizes.activations == sizes.wide == torch.float32 else 256


def span_length(sequences: Sequences, sizes: Sizes, cut: Cut) -> int:
    """The shortest span at which all programs run at once, or else the longest."""
    longest = min(_longest_span(sizes), ceil_div(sequences.length, CHUNK) * CHUNK)
    for length in range(_SHORTEST_SPAN, longest, CHUNK):
        spans = sequences._replace(chunk=length).chunks
        if sequences.cu_seqlens is not None:  # about every other sequence leaves a span unused
            spans -= sequences.total // 2
        if spans <= _wanted_spans(sizes, cut):
            return length
    return max(longest, _SHORTEST_SPAN)


def most_boundaries(tokens: int, sequences: int, sizes: Sizes, cut: Cut) -> int:
    """A bound on the rows of states, in a form that `torch.compile` follows for any B and T."""
    filling = torch.sym_min(tokens // _SHORTEST_SPAN, _wanted_spans(sizes, cut))
    return torch.sym_max(tokens // _longest_span(sizes), filling) + 2 * sequences


@dataclass(frozen=True, eq=False)
class Width(Constants):
    D: int
    cols: int


@dataclass(frozen=True, eq=False)
class _GateSettings(Constants):
    M: int
    gate_sets: int
    read_before_write: bool
    most_bits: int  # that a slot can lose in one token
    math: Arithmetic
    slots: int  # of a tile


@dataclass(frozen=True, eq=False)
class WalkSettings(_GateSettings):
    R: int
    G: int
    key_width: Width
    value_width: Width
    blocks: int
    warps: int
    chunk: int
    probe_rows: int
    stages: int
    head_stages: int
    unroll: int


@dataclass(frozen=True, eq=False)
class GateGradientSettings(_GateSettings):
    parts: int  # that are summed for each set of gates
    rows: int


def _gate_settings(sizes: Sizes) -> tuple[int, int, bool, int, Arithmetic]:
    most_bits = round(-log_keep_floor(sizes.wide) / math.log(2))
    return sizes.M, sizes.gate_sets, sizes.read_before_write, most_bits, sizes.math


@cache
def walk_settings(sizes: Sizes, cut: Cut, loops: Loops) -> WalkSettings:
    slots, unrolled = padded(sizes.M, 16), loops.unrolled_heads >= sizes.R
    return WalkSettings(
        *_gate_settings(sizes),
        slots=slots,
        R=sizes.R,
        G=sizes.G,
        key_width=Width(sizes.Dk, min(cut.cols, padded(sizes.Dk, 16))),
        value_width=Width(sizes.Dv, min(cut.cols, padded(sizes.Dv, 16))),
        blocks=count_blocks(sizes, cut),
        warps=cut.warps,
        chunk=CHUNK,
        probe_rows=max(1024 * cut.warps // slots, 8),
        stages=loops.stages if unrolled else 1,
        head_stages=1 if unrolled else loops.stages,
        unroll=sizes.R if unrolled else 1,
    )


@cache
def gate_gradient_settings(sizes: Sizes, cut: Cut, span: int) -> GateGradientSettings:
    parts = sizes.G // sizes.gate_sets * count_blocks(sizes, cut)
    return GateGradientSettings(*_gate_settings(sizes), slots=16, parts=parts, rows=span)
