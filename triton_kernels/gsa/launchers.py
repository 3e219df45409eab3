"""Tile settings and launches for `gated_slot_attention`: three kernels each way."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from slotfuse.precision import log_keep_floor
from slotfuse.sequences import Sequences
from slotfuse.triton_kernels.chunks import carry, sequence_arguments, zero_outside
from slotfuse.triton_kernels.gsa.backward import query_kernel, token_kernel
from slotfuse.triton_kernels.gsa.forward import output_kernel, own_states_kernel
from slotfuse.triton_kernels.launch import Constants, gates_view, launch, padded, view
from slotfuse.triton_kernels.products import Arithmetic, arithmetic


class Call(NamedTuple):
    """The arguments that the forward and the backward share."""

    q: Tensor
    k: Tensor
    v: Tensor
    write: Tensor
    log_keep: Tensor
    sequences: Sequences
    scale: float
    read_before_write: bool


class Saved(NamedTuple):
    """What the forward leaves for the backward."""

    states: tuple[Tensor, Tensor]  # keys and values at each boundary, [boundaries, M, G, D]
    decays: Tensor  # over the chunk after each boundary, [boundaries, G, M]
    probs: Tensor  # [B, T, H, M]


@dataclass(frozen=True, eq=False)
class Settings(Constants):
    """The sizes of a call, and in lower case those of its tiles."""

    R: int
    G: int
    M: int
    Dk: int
    Dv: int
    read_before_write: bool
    floor_bits: int
    math: Arithmetic
    chunk: int
    slots: int
    cols: int
    deposit_cols: int
    warps: int
    token_warps: int


@cache
def _settings(
    sizes: tuple[int, int, int, int, int],
    read_before_write: bool,
    chunk: int,
    wide: torch.dtype,
    arithmetic: Arithmetic,
) -> Settings:
    *_, n_slots, key_width, value_width = sizes
    slots, bits = padded(n_slots, 16), arithmetic.operand.primitive_bitwidth
    # In bfloat16, one warp at M = 16 and four at M = 64. Wider operands get more, or they spill.
    warps = min(slots // 16 * (1 if bits == 16 else 2), 8)
    cols = min(padded(max(key_width, value_width), 16), 1024 // bits)
    return Settings(
        *sizes,
        read_before_write,
        round(log_keep_floor(wide) / math.log(2)),
        arithmetic,
        chunk=chunk,
        slots=slots,
        cols=cols,
        # These are the rows of a dot: 64 of them on four warps would take Hopper's wgmma path.
        deposit_cols=cols if warps < 4 else min(cols, 32),
        warps=warps,
        token_warps=max(warps, 2),  # it holds three more [C, M] sums, which spill on one warp
    )


def _settings_of(call: Call, wide: torch.dtype) -> Settings:
    *_, groups, key_width = call.k.shape
    sizes = (call.q.shape[2] // groups, groups, call.write.shape[-1], key_width, call.v.shape[3])
    products = arithmetic(call.q.dtype, wide)
    return _settings(sizes, call.read_before_write, call.sequences.chunk, wide, products)


def _per_chunk(kernel: Any, call: Call, settings: Settings, warps: int, *args: Any) -> None:
    launch(
        kernel,
        call.sequences.chunks * call.k.shape[2],
        call.q.device,
        *args,
        *sequence_arguments(call.sequences),
        S=settings,
        num_warps=int(warps),
        num_stages=1,
    )


def forward(
    call: Call,
    initial: tuple[Tensor | None, Tensor | None],
    out: Tensor,
    final: tuple[Tensor, Tensor],
    saved: Saved,
) -> None:
    sequences, settings = call.sequences, _settings_of(call, saved.decays.dtype)
    plan = (call, settings, settings.warps)
    q, k, v, *states = map(view, (call.q, call.k, call.v, *saved.states))
    gates = gates_view(call.write), gates_view(call.log_keep)

    zero_outside(sequences, out)
    _per_chunk(own_states_kernel, *plan, k, v, *gates, *states, saved.decays)
    carry(sequences, saved.decays, *zip(initial, saved.states, final, strict=True), reverse=False)
    tensors = (q, k, v, *states, view(out), view(saved.probs))
    _per_chunk(output_kernel, *plan, tensors, *gates, call.scale)


def backward(
    call: Call,
    saved: Saved,
    d_out: Tensor,
    d_final: tuple[Tensor | None, Tensor | None],
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    d_gates: Tensor,
    d_initial: tuple[Tensor, Tensor],
) -> None:
    sequences, settings = call.sequences, _settings_of(call, saved.decays.dtype)
    plan = (call, settings)
    d_scores, *d_states = map(torch.empty_like, (saved.probs, *saved.states))
    d_write, d_log_keep = d_gates.unbind()
    k, v, key_states, value_states = map(view, (call.k, call.v, *saved.states))
    gates = gates_view(call.write), gates_view(call.log_keep)
    # What reads the keys and the values: queries, their weights on the slots, and the sum of both.
    of_keys = tuple(map(view, (call.q, d_scores, d_states[0])))
    of_values = tuple(map(view, (d_out, saved.probs, d_states[1])))

    zero_outside(sequences, dq, dk, dv, d_write, d_log_keep)
    tensors = (k, v, key_states, value_states, view(dq))
    _per_chunk(
        query_kernel, *plan, settings.warps, tensors, *of_keys, *of_values, *gates, call.scale
    )
    carry(sequences, saved.decays, *zip(d_final, d_states, d_initial, strict=True), reverse=True)
    sides = (*of_keys, k, key_states), (*of_values, v, value_states)
    outputs = map(view, (dk, dv, d_write, d_log_keep))
    _per_chunk(token_kernel, *plan, settings.token_warps, *sides, *outputs, *gates)
