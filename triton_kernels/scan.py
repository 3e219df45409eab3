"""Kernels for `gated_scan`. A program holds an [M, D] tile of the state and steps through a chunk.

    forward    slots_t = s                         s  <- (1 - g_t) s + g_t v_t
    backward   dg_t = ds . (v_t - slots_t)         dv_t = g_t . ds
               ds <- (1 - g_t) ds + dslots_t

Both are bound by the traffic of the slots. Where whole sequences would leave the GPU idle, each
kernel runs twice over shorter chunks: first for their own parts of the state (OWN_PART), and,
once `carry` has joined those, for the outputs.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from slotfuse.sequences import Sequences
from slotfuse.triton_kernels.chunks import carry, locate_chunk, sequence_arguments, zero_outside
from slotfuse.triton_kernels.launch import ceil_div, launch, padded, triton_dtype, view
from slotfuse.triton_kernels.tiles import head_matrix, load_tile, store_tile

_ELEMENTS_PER_WARP = 1024
# About a warp for each of an H100's 132 multiprocessors. More chunks would only add two launches.
_ENOUGH_PROGRAMS = 128


@triton.jit
def _locate(
    cu_seqlens: tl.tuple | None,
    T: tl.tensor,
    N: tl.tensor,
    D: tl.constexpr,
    COLS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tuple:
    """As `locate_chunk`, and the block of columns. Without a CHUNK, boundaries are samples."""
    BLOCKS: tl.constexpr = (D + COLS - 1) // COLS
    index, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    if CHUNK is None:
        sample, first, length, boundary = index, index * 0, T, index
    else:
        sample, first, length, boundary = locate_chunk(index, cu_seqlens, T, N, CHUNK)
    return sample.to(tl.int64), first.to(tl.int64), length, boundary, block


@triton.jit
def _row(view: tl.tuple, sample: tl.tensor, token: tl.tensor, cols: tl.tensor) -> tl.tensor:
    """Pointers to `view[sample, token, cols]`."""
    return view[0] + sample * view[1] + token * view[2] + cols.to(tl.int64) * view[3]


@triton.jit
def _slots_at(view: tl.tuple, sample: tl.tensor, token: tl.tensor) -> tl.tuple:
    return view[0] + sample * view[1] + token * view[2], view[3], view[4]


@triton.jit(do_not_specialize=["T", "N"])
def _forward_kernel(
    gates: tl.tuple,
    values: tl.tuple,
    slots_out: tl.tuple,
    entering: tl.tuple | None,
    leaving: tl.tuple | None,
    decays_out: tl.tensor | None,
    cu_seqlens: tl.tuple | None,
    T: tl.tensor,
    N: tl.tensor,
    M: tl.constexpr,
    D: tl.constexpr,
    SLOTS: tl.constexpr,
    COLS: tl.constexpr,
    CHUNK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    OWN_PART: tl.constexpr = decays_out is not None
    sample, first, length, boundary, block = _locate(cu_seqlens, T, N, D, COLS, CHUNK)
    slots, cols = tl.arange(0, SLOTS), block * COLS + tl.arange(0, COLS)
    state, decay = tl.zeros((SLOTS, COLS), WIDE), tl.full((SLOTS,), 1, WIDE)
    if entering is not None:
        state += load_tile(head_matrix(entering, boundary, 0, 0), slots, M, cols, D)
    for step in tl.range(length, num_stages=8):
        token = first + step
        gate = tl.load(_row(gates, sample, token, slots), slots < M, 0).to(WIDE)
        value = tl.load(_row(values, sample, token, cols), cols < D, 0).to(WIDE)
        if OWN_PART:
            decay *= 1 - gate
        else:
            store_tile(_slots_at(slots_out, sample, token), slots, M, cols, D, state)
        state = (1 - gate)[:, None] * state + gate[:, None] * value[None, :]
    if leaving is not None:
        store_tile(head_matrix(leaving, boundary, 0, 0), slots, M, cols, D, state)
    if OWN_PART:
        if block == 0:
            tl.store(decays_out + boundary.to(tl.int64) * M + slots, decay, slots < M)


@triton.jit(do_not_specialize=["T", "N"])
def _backward_kernel(
    gates: tl.tuple,
    values: tl.tuple,
    slots_in: tl.tuple,
    d_slots: tl.tuple | None,
    d_gates_out: tl.tuple,
    d_values_out: tl.tuple,
    entering: tl.tuple | None,
    leaving: tl.tuple | None,
    decays_out: tl.tensor | None,
    cu_seqlens: tl.tuple | None,
    T: tl.tensor,
    N: tl.tensor,
    M: tl.constexpr,
    D: tl.constexpr,
    SLOTS: tl.constexpr,
    COLS: tl.constexpr,
    CHUNK: tl.constexpr,
    WIDE: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    OWN_PART: tl.constexpr = decays_out is not None
    sample, first, length, boundary, block = _locate(cu_seqlens, T, N, D, COLS, CHUNK)
    slots, cols = tl.arange(0, SLOTS), block * COLS + tl.arange(0, COLS)
    d_state, decay = tl.zeros((SLOTS, COLS), WIDE), tl.full((SLOTS,), 1, WIDE)
    if entering is not None:
        d_state += load_tile(head_matrix(entering, boundary, 0, 0), slots, M, cols, D)
    for step in tl.range(length, num_stages=STAGES):
        token = first + length - 1 - step
        gate = tl.load(_row(gates, sample, token, slots), slots < M, 0).to(WIDE)
        if OWN_PART:
            decay *= 1 - gate
        else:
            value = tl.load(_row(values, sample, token, cols), cols < D, 0).to(WIDE)
            state = load_tile(_slots_at(slots_in, sample, token), slots, M, cols, D).to(WIDE)
            d_gate = tl.sum(d_state * (value[None, :] - state), 1)
            d_value = tl.sum(d_state * gate[:, None], 0)
            tl.store(_row(d_gates_out, sample, token, block * M + slots), d_gate, slots < M)
            tl.store(_row(d_values_out, sample, token, cols), d_value, cols < D)
        d_state *= (1 - gate)[:, None]
        if d_slots is not None:
            d_state += load_tile(_slots_at(d_slots, sample, token), slots, M, cols, D)
    if leaving is not None:
        store_tile(head_matrix(leaving, boundary, 0, 0), slots, M, cols, D, d_state)
    if OWN_PART:
        if block == 0:
            tl.store(decays_out + boundary.to(tl.int64) * M + slots, decay, slots < M)


def _tile(n_slots: int, width: int) -> tuple[int, int]:
    """All the slots by as many columns as a warp holds, which is [16, 64] for CDM."""
    slots = padded(n_slots)
    return slots, min(max(_ELEMENTS_PER_WARP // slots, 16), 64, padded(width))


def _run(
    kernel: Any,
    tensors: tuple[Tensor | None, ...],
    entering: Tensor | None,
    leaving: Tensor,
    sequences: Sequences,
    **settings: Any,
) -> None:
    _, n_slots, width = leaving.shape
    slots, cols = _tile(n_slots, width)
    blocks = ceil_div(width, cols)

    def with_head(state: Tensor | None) -> Any:
        return None if state is None else state.unsqueeze(2)

    def step_through(
        start: Tensor | None, end: Tensor | None, decays: Tensor | None, chunk: int | None
    ) -> None:
        launch(
            kernel,
            (sequences.chunks if chunk else sequences.batch) * blocks,
            leaving.device,
            *map(view, (*tensors, start, end)),
            decays,
            *sequence_arguments(sequences),
            M=n_slots,
            D=width,
            SLOTS=slots,
            COLS=cols,
            CHUNK=chunk,
            WIDE=triton_dtype(leaving.dtype),
            num_warps=ceil_div(slots * cols, _ELEMENTS_PER_WARP),
            **settings,
        )

    entering, leaving = with_head(entering), with_head(leaving)
    busy = sequences.length <= 2 * sequences.chunk or sequences.batch * blocks >= _ENOUGH_PROGRAMS
    if busy and sequences.cu_seqlens is None:
        step_through(entering, leaving, None, None)
        return
    boundaries = leaving.new_empty(sequences.boundaries, *leaving.shape[1:])
    decays = leaving.new_empty(len(boundaries), 1, n_slots)
    reverse = kernel is _backward_kernel
    start, end = (boundaries[1:], boundaries) if reverse else (boundaries, boundaries[1:])
    step_through(None, end, decays, sequences.chunk)
    carry(sequences, decays, (entering, boundaries, leaving), reverse=reverse)
    step_through(start, None, None, sequences.chunk)


def forward(
    gates: Tensor,
    values: Tensor,
    initial: Tensor | None,
    sequences: Sequences,
    slots: Tensor,
    final: Tensor,
) -> None:
    zero_outside(sequences, slots)
    _run(_forward_kernel, (gates, values, slots), initial, final, sequences)


def backward(
    gates: Tensor,
    values: Tensor,
    slots: Tensor,
    d_slots: Tensor | None,
    d_final: Tensor | None,
    sequences: Sequences,
    d_gates: Tensor,
    d_values: Tensor,
    d_initial: Tensor,
) -> None:
    batch, length, n_slots, width = slots.shape
    tile = _tile(n_slots, width)
    parts = d_gates.new_empty(batch, length, ceil_div(width, tile[1]), n_slots)  # one per block
    zero_outside(sequences, parts, d_values)
    # Each stage of the pipeline keeps two tiles in shared memory, of which 64 KiB are spent.
    stages = max(min(32768 // (tile[0] * tile[1] * slots.element_size()), 8), 1)
    tensors = (gates, values, slots, d_slots, parts.flatten(2), d_values)
    _run(_backward_kernel, tensors, d_final, d_initial, sequences, STAGES=stages)
    torch.sum(parts, 2, out=d_gates)
