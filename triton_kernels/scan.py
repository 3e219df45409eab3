"""Kernels for `gated_scan`. A program holds an [M, D] tile of the state and steps through a chunk.

    forward    slots_t = s                         s  <- (1 - g_t) s + g_t v_t
    backward   dg_t = ds . (v_t - slots_t)         dv_t = g_t . ds
               ds <- (1 - g_t) ds + dslots_t

Both are bound by the traffic of the slots. A loop turn loads and stores a run of K tokens at once.
The backward pass reads the slots only at the start of each run, and recomputes the others.

Where whole sequences would leave the GPU idle, each kernel runs twice over shorter chunks: first
for their own parts of the state, and, once `carry` has joined those, for the outputs.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from slotfuse.sequences import Sequences
from slotfuse.triton_kernels.chunks import carry, locate_chunk, sequence_arguments, zero_outside
from slotfuse.triton_kernels.launch import Constants, ceil_div, launch, padded, triton_dtype, view
from slotfuse.triton_kernels.rows import dense_view
from slotfuse.triton_kernels.tiles import head_matrix, load_tile, store_tile
from slotfuse.triton_kernels.tuning import tile_rule

# About one and a half for each of an H100's 132 multiprocessors. With fewer, waiting for one token
# after another takes longer than a second pass over shorter chunks.
_ENOUGH_WARPS = 192
# Chunks are as long as still gives each multiprocessor about eight warps.
_WARPS_OVER_CHUNKS, _SHORTEST_CHUNK = 1024, 32
_PREFETCH_BYTES = 49152  # of shared memory, for the runs that are on their way
_SUM_ELEMENTS = 512


@dataclass(frozen=True, eq=False)
class ScanSettings(Constants):
    """The sizes of a call, and in lower case those of its tiles."""

    M: int
    D: int
    slots: int
    cols: int
    tokens: int
    stages: int
    wide: tl.dtype


@triton.jit
def _locate(chunks: tl.tuple, REVERSE: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    """This program's chunk and tile. A `chunk` of None stands for whole samples.

    `ends` says that no chunk of the sequence comes after this one, in the direction of the pass.
    """
    cu_seqlens, T, N, chunk = chunks
    COL_BLOCKS: tl.constexpr = (S.D + S.cols - 1) // S.cols
    SLOT_BLOCKS: tl.constexpr = (S.M + S.slots - 1) // S.slots
    block, rest = tl.program_id(0) % COL_BLOCKS, tl.program_id(0) // COL_BLOCKS
    first_slot, index = rest % SLOT_BLOCKS * S.slots, rest // SLOT_BLOCKS
    if chunk is None:
        sample, first, length, boundary, sequence, ends = index, index * 0, T, index, index, True
    else:
        sample, first, length, boundary = locate_chunk(index, cu_seqlens, T, N, chunk)
        sequence, after = boundary - index, index - 1 if REVERSE else index + 1
        _, _, after_length, after_boundary = locate_chunk(after, cu_seqlens, T, N, chunk)
        goes_on = (after >= 0) & (after_length > 0) & (after_boundary - after == sequence)
        ends = (length > 0) & ~goes_on
    cols = tl.max_contiguous(block * S.cols + tl.arange(0, S.cols), min(S.cols, 4))
    return (sample, first, length, boundary, sequence, ends), block, first_slot, cols


@triton.jit
def _tokens_of(view: tl.tuple, sample: tl.tensor, first: tl.tensor) -> tl.tuple:
    """The matrix `view[sample, first:]`, as `load_tile` takes it."""
    return view[0] + sample.to(tl.int64) * view[1] + first.to(tl.int64) * view[2], view[2], view[3]


@triton.jit
def _run_of_slots(
    view: tl.tuple, location: tl.tuple, start: tl.tensor, K: tl.constexpr, S: tl.constexpr
) -> tl.tuple:
    """Pointers to the slots of K tokens of the chunk, and which of them exist.

    Both are [K M, D]. Triton spreads such rows over threads in order, so that a thread holds the
    same elements for all K tokens.
    """
    place, _, first_slot, cols = location
    rows = tl.arange(0, K * S.slots)[:, None]
    tokens, slots, cols = start + rows // S.slots, first_slot + rows % S.slots, cols[None, :]
    pointers = _tokens_of(view, place[0], place[1])[0] + tokens.to(tl.int64) * view[2]
    pointers += slots.to(tl.int64) * view[3] + cols.to(tl.int64) * view[4]
    return pointers, (tokens < place[2]) & (slots < S.M) & (cols < S.D)


@triton.jit
def _load_slots(
    view: tl.tuple, location: tl.tuple, start: tl.tensor, K: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    pointers, inside = _run_of_slots(view, location, start, K, S)
    return tl.load(pointers, inside, 0).reshape(K, S.slots, S.cols).to(S.wide)


@triton.jit
def _get(run: tl.tensor, k: tl.constexpr) -> tl.tensor:
    """`run[k : k + 1]`. A thread holds all K tokens, so the compiler only picks registers."""
    BITS: tl.constexpr = tl.int64 if run.dtype == tl.float64 else tl.int32
    wanted = tl.arange(0, run.shape[0])[:, None, None] == k
    bits = tl.sum(tl.where(wanted, run.to(BITS, bitcast=True), 0), 0, keep_dims=True)
    return bits.to(run.dtype, bitcast=True)


@triton.jit
def _put(run: tl.tensor, k: tl.constexpr, tile: tl.tensor) -> tl.tensor:
    """`run` with `tile` as its token `k`."""
    return tl.where(tl.arange(0, run.shape[0])[:, None, None] == k, tile, run)


@triton.jit
def _write_run(state: tl.tensor, gate: tl.tensor, value: tl.tensor) -> tl.tuple:
    """The [K, M, D] slots that a run of tokens finds, and the state that it leaves."""
    written = gate * value
    keep, found = tl.broadcast_to(1 - gate, written.shape), tl.zeros_like(written)
    for k in tl.static_range(written.shape[0]):
        found = _put(found, k, state)
        state = _get(keep, k) * state + _get(written, k)
    return found, state


@triton.jit
def _enter(
    entering: tl.tuple | None, leaving: tl.tuple, location: tl.tuple, S: tl.constexpr
) -> tl.tensor:
    """[1, M, D]: the state at the chunk's boundary.

    Zeros come from a load of no rows. As constants, Triton would spread them over the threads in
    a second way, and compute the whole recurrence twice.
    """
    place, _, first_slot, cols = location
    states = leaving if entering is None else entering
    n_slots = tl.minimum(place[2], 0) if entering is None else S.M
    slots = first_slot + tl.arange(0, S.slots)
    state = load_tile(head_matrix(states, place[3], 0, 0), slots, n_slots, cols, S.D)
    return state.reshape(1, S.slots, S.cols).to(S.wide)


@triton.jit
def _multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def _leave(
    leaving: tl.tuple,
    decays_out: tl.tensor | None,
    state: tl.tensor,
    kept: tl.tensor,
    location: tl.tuple,
    S: tl.constexpr,
) -> None:
    """Store a chunk's own part and its decay, or else the state that leaves the sequence.

    `kept` is [K, M]: the products of 1 - g over the runs.
    """
    place, block, first_slot, cols = location
    slots = first_slot + tl.arange(0, S.slots)
    _, _, _, boundary, sequence, ends = place
    state = state.reshape(S.slots, S.cols)
    if decays_out is not None:
        store_tile(head_matrix(leaving, boundary, 0, 0), slots, S.M, cols, S.D, state)
        if block == 0:
            decay = tl.reduce(kept, 0, _multiply)
            tl.store(decays_out + boundary.to(tl.int64) * S.M + slots, decay, slots < S.M)
    elif ends:
        store_tile(head_matrix(leaving, sequence, 0, 0), slots, S.M, cols, S.D, state)


@triton.jit(do_not_specialize=["T", "N", "chunk"])
def _forward_kernel(
    gates: tl.tuple,
    values: tl.tuple,
    slots_out: tl.tuple,
    entering: tl.tuple | None,
    leaving: tl.tuple,
    decays_out: tl.tensor | None,
    cu_seqlens: tl.tuple | None,
    T: tl.tensor,
    N: tl.tensor,
    chunk: tl.tensor | None,
    S: tl.constexpr,
) -> None:
    location = _locate((cu_seqlens, T, N, chunk), False, S)
    place, _, first_slot, cols = location
    slots = first_slot + tl.arange(0, S.slots)
    sample, first, length, _, _, ends = place
    if decays_out is not None:
        length = tl.where(ends, 0, length)  # no other chunk needs this one's part
    gates, values = _tokens_of(gates, sample, first), _tokens_of(values, sample, first)
    state = _enter(entering, leaving, location, S)
    kept = tl.full((S.tokens, S.slots), 1, S.wide)
    for start in tl.range(0, length, S.tokens, num_stages=S.stages):
        tokens = start + tl.arange(0, S.tokens)
        gate = load_tile(gates, tokens, length, slots, S.M).to(S.wide)
        kept, gate = kept * (1 - gate), gate[:, :, None]  # [K, M] and [K, M, 1]
        value = load_tile(values, tokens, length, cols, S.D)[:, None, :].to(S.wide)  # [K, 1, D]
        found, state = _write_run(state, gate, value)
        if decays_out is None:
            pointers, inside = _run_of_slots(slots_out, location, start, S.tokens, S)
            tl.store(
                pointers, found.reshape(inside.shape).to(slots_out[0].dtype.element_ty), inside
            )
    _leave(leaving, decays_out, state, kept, location, S)


@triton.jit(do_not_specialize=["T", "N", "chunk"])
def _backward_kernel(
    gates: tl.tuple,
    values: tl.tuple,
    slots_in: tl.tuple,
    d_slots: tl.tuple | None,
    d_gates_out: tl.tuple,
    d_values_out: tl.tuple,
    entering: tl.tuple | None,
    leaving: tl.tuple,
    decays_out: tl.tensor | None,
    cu_seqlens: tl.tuple | None,
    T: tl.tensor,
    N: tl.tensor,
    chunk: tl.tensor | None,
    S: tl.constexpr,
) -> None:
    location = _locate((cu_seqlens, T, N, chunk), True, S)
    place, block, first_slot, cols = location
    slots = first_slot + tl.arange(0, S.slots)
    sample, first, length, _, _, ends = place
    if decays_out is not None:
        length = tl.where(ends, 0, length)  # no other chunk needs this one's part
    gates, values = _tokens_of(gates, sample, first), _tokens_of(values, sample, first)
    d_gates_out = head_matrix(d_gates_out, sample, first, block)
    d_values_out = _tokens_of(d_values_out, sample, first)
    d_state = _enter(entering, leaving, location, S)
    kept = tl.full((S.tokens, S.slots), 1, S.wide)
    runs = tl.cdiv(length, S.tokens)
    for turn in tl.range(runs, num_stages=S.stages):
        start = (runs - 1 - turn) * S.tokens
        tokens = start + tl.arange(0, S.tokens)
        gate = load_tile(gates, tokens, length, slots, S.M).to(S.wide)
        kept, gate = kept * (1 - gate), gate[:, :, None]  # [K, M] and [K, M, 1]
        d_found = tl.zeros((S.tokens, S.slots, S.cols), S.wide)
        if d_slots is not None:
            d_found = _load_slots(d_slots, location, start, S.tokens, S)
        keep, d_left = tl.broadcast_to(1 - gate, d_found.shape), tl.zeros_like(d_found)
        for k in tl.static_range(S.tokens - 1, -1, -1):
            d_left = _put(d_left, k, d_state)  # the gradient of the state that token k leaves
            d_state = _get(keep, k) * d_state + _get(d_found, k)
        if decays_out is None:
            value = load_tile(values, tokens, length, cols, S.D)[:, None, :].to(S.wide)
            found, _state = _write_run(_load_slots(slots_in, location, start, 1, S), gate, value)
            d_gate = tl.sum(d_left * (value - found), 2)  # [K, M], from this block of columns
            store_tile(d_gates_out, tokens, length, slots, S.M, d_gate)
            store_tile(d_values_out, tokens, length, cols, S.D, tl.sum(d_left * gate, 1))
    _leave(leaving, decays_out, d_state, kept, location, S)


@triton.jit(do_not_specialize=["n_tokens"])
def _sum_blocks_kernel(
    parts: tl.tensor,
    total_out: tl.tensor,
    n_tokens: tl.tensor,
    BLOCKS: tl.constexpr,
    M: tl.constexpr,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """Sum a contiguous [tokens, BLOCKS, M] over its blocks of columns."""
    tokens, slots = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, SLOTS)
    total = tl.zeros((ROWS, SLOTS), parts.dtype.element_ty)
    for block in tl.range(BLOCKS, loop_unroll_factor=min(BLOCKS, 16)):
        total += load_tile((parts + block * M, BLOCKS * M, 1), tokens, n_tokens, slots, M)
    store_tile((total_out, M, 1), tokens, n_tokens, slots, M, total)


class ScanTiles(NamedTuple):
    slots: int
    cols: int
    tokens: int  # of a run
    stages: int
    warps: int


_CANDIDATES = {"cols": (16, 32, 64), "tokens": (2, 4, 8), "stages": (2, 3, 4), "warps": (1, 2, 4)}


def _columns(slots: int, width: int, usual: int) -> int:
    """The `usual` number or fewer, but so many that each thread has four elements of the state."""
    return max(min(padded(width), usual), 128 // slots)


@tile_rule("gated_scan forward", slots=(2, 4, 8, 16), **_CANDIDATES)
def _forward_tiles(n_slots: int, width: int) -> ScanTiles:
    """Slots do not interact here, so small tiles can spread a short batch over many warps."""
    slots = min(padded(n_slots), max(512 // padded(width), 8))
    cols = _columns(slots, width, 64 if n_slots > 8 else 32)
    return ScanTiles(slots, cols, tokens=8, stages=4, warps=1)


@tile_rule("gated_scan backward", **_CANDIDATES)
def _backward_tiles(n_slots: int, width: int, element_bytes: int) -> ScanTiles:
    """A tile has all the slots, since `dv` sums over them, and up to 16 elements a thread."""
    slots = padded(n_slots)
    cols = _columns(slots, width, 32 if slots <= 64 else 16)
    warps = ceil_div(slots * cols, 512)
    tokens = 8 if slots <= 8 else 4  # as many as the registers hold
    if warps > 8 or element_bytes > 4:
        tokens //= 2
    run_bytes = (tokens + 1) * slots * cols * element_bytes
    return ScanTiles(slots, cols, tokens, 1 + min(_PREFETCH_BYTES // run_bytes, 2), warps)


@cache
def _settings(n_slots: int, width: int, tiles: ScanTiles, wide: torch.dtype) -> ScanSettings:
    return ScanSettings(n_slots, width, *tiles[:4], triton_dtype(wide))


def _chunk_length(sequences: Sequences, warps_per_chunk: int) -> int | None:
    """How many tokens a program takes, or None for a whole sample."""
    if sequences.cu_seqlens is None:
        busy = sequences.batch * warps_per_chunk >= _ENOUGH_WARPS
        if busy or sequences.length <= 2 * _SHORTEST_CHUNK:
            return None
    tokens = sequences.batch * sequences.length
    return padded(tokens * warps_per_chunk // _WARPS_OVER_CHUNKS, _SHORTEST_CHUNK)


def _run(
    kernel: Any,
    tiles: ScanTiles,
    tensors: tuple[Tensor | None, ...],
    entering: Tensor | None,
    leaving: Tensor,
    sequences: Sequences,
) -> None:
    _, n_slots, width = leaving.shape
    blocks = ceil_div(n_slots, tiles.slots) * ceil_div(width, tiles.cols)
    chunk = _chunk_length(sequences, blocks * tiles.warps)
    if chunk is not None:
        sequences = sequences._replace(chunk=chunk)

    def step_through(start: Tensor | None, end: Tensor, decays: Tensor | None) -> None:
        launch(
            kernel,
            (sequences.chunks if chunk else sequences.batch) * blocks,
            end.device,
            *map(dense_view, tensors),
            view(start),
            view(end),
            decays,
            *sequence_arguments(sequences),
            chunk,
            S=_settings(n_slots, width, tiles, end.dtype),
            num_warps=tiles.warps,
        )

    entering, leaving = None if entering is None else entering.unsqueeze(2), leaving.unsqueeze(2)
    if chunk is not None:
        boundaries = leaving.new_empty(sequences.boundaries, *leaving.shape[1:])
        decays = leaving.new_empty(len(boundaries), 1, n_slots)
        reverse = kernel is _backward_kernel
        step_through(None, boundaries if reverse else boundaries[1:], decays)
        carry(sequences, decays, (entering, boundaries, leaving), reverse=reverse)
        entering = boundaries[1:] if reverse else boundaries
    step_through(entering, leaving, None)


def forward(
    gates: Tensor,
    values: Tensor,
    initial: Tensor | None,
    sequences: Sequences,
    slots: Tensor,
    final: Tensor,
) -> None:
    zero_outside(sequences, slots)
    tiles = _forward_tiles(*slots.shape[2:])
    _run(_forward_kernel, tiles, (gates, values, slots), initial, final, sequences)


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
    tiles = _backward_tiles(n_slots, width, slots.element_size())
    blocks = ceil_div(width, tiles.cols)
    shape = batch, length, blocks, n_slots
    parts = d_gates.new_empty(shape) if blocks > 1 else d_gates.view(shape)
    zero_outside(sequences, parts, d_values)
    tensors = (gates, values, slots, d_slots, parts, d_values)
    _run(_backward_kernel, tiles, tensors, d_final, d_initial, sequences)
    if blocks > 1:
        rows = max(_SUM_ELEMENTS // tiles.slots, 1)
        programs, arguments = ceil_div(batch * length, rows), (parts, d_gates, batch * length)
        sizes = {"BLOCKS": blocks, "M": n_slots, "ROWS": rows, "SLOTS": tiles.slots}
        launch(_sum_blocks_kernel, programs, parts.device, *arguments, **sizes, num_warps=4)
