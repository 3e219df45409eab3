"""What both scans share: finding a program's chunk, and carrying a state from chunk to chunk.

Boundary b holds the state before a chunk, and b + 1 the state after it. Each chunk first stores
its own part of the later one, all chunks at once. `carry` then adds up the parts along each
sequence. Gradients go the other way through the same boundaries.
`Sequences` says where packed sequences lie.
"""

import triton
import triton.language as tl
from torch import Tensor

from slotfuse.sequences import Sequences
from slotfuse.triton_kernels.launch import View, ceil_div, launch, padded, view
from slotfuse.triton_kernels.tiles import head_matrix, load_tile, store_tile

_CARRY_ELEMENTS = 256
_STEPS_IN_FLIGHT = tl.constexpr(8)
_ZEROING_PROGRAMS, _ZEROING_BLOCK = 256, 1024


def sequence_arguments(sequences: Sequences) -> tuple[View | None, int, int]:
    """A kernel's `cu_seqlens, T, N`."""
    return view(sequences.cu_seqlens), sequences.length, sequences.total


@triton.jit
def _offset(cu_seqlens: tl.tuple, sequence: tl.tensor, T: tl.tensor) -> tl.tensor:
    """Clamped, so that wrong offsets never lead outside a tensor."""
    offset = tl.load(cu_seqlens[0] + sequence * cu_seqlens[1])
    return tl.minimum(tl.maximum(offset, 0), T).to(tl.int32)


@triton.jit
def locate_chunk(
    index: tl.tensor, cu_seqlens: tl.tuple | None, T: tl.tensor, N: tl.tensor, chunk: tl.tensor
) -> tl.tuple:
    """The chunk's sample, first token, length (0 or less for a spare chunk), and first boundary."""
    if cu_seqlens is None:
        per_sequence = tl.cdiv(T, chunk)
        sequence = index // per_sequence
        sample, first, end = sequence, index % per_sequence * chunk, T
    else:
        sequence, past = index * 0, N
        while past - sequence > 1:
            middle = (sequence + past) // 2
            reached = _offset(cu_seqlens, middle, T) // chunk + middle <= index
            sequence, past = tl.where(reached, middle, sequence), tl.where(reached, past, middle)
        start = _offset(cu_seqlens, sequence, T)
        sample, first = index * 0, start + (index - sequence - start // chunk) * chunk
        end = tl.where(first < start, first, _offset(cu_seqlens, sequence + 1, T))
    return sample, first, tl.minimum(end - first, chunk), index + sequence


@triton.jit
def _locate_sequence(
    sequence: tl.tensor, cu_seqlens: tl.tuple | None, T: tl.tensor, chunk: tl.tensor
) -> tl.tuple:
    """The sequence's first boundary, and its number of chunks."""
    if cu_seqlens is None:
        count = tl.cdiv(T, chunk)
        boundary = sequence * (count + 1)
    else:
        start = _offset(cu_seqlens, sequence, T)
        count = tl.cdiv(tl.maximum(_offset(cu_seqlens, sequence + 1, T) - start, 0), chunk)
        boundary = start // chunk + 2 * sequence
    return boundary, count


@triton.jit
def _carry_tile(
    entering: tl.tuple | None,
    boundaries: tl.tuple,
    leaving: tl.tuple,
    decays: tl.tensor,
    place: tl.tuple,
    cols: tl.tensor,
    G: tl.constexpr,
    M: tl.constexpr,
    D: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    sequence, boundary, count, head, slots = place
    state = tl.zeros((slots.shape[0], cols.shape[0]), decays.dtype.element_ty)  # [M, D]
    if entering is not None:
        state += load_tile(head_matrix(entering, sequence, 0, head), slots, M, cols, D)
    start = boundary + count if REVERSE else boundary
    store_tile(head_matrix(boundaries, start, 0, head), slots, M, cols, D, state)
    # Only the sums depend on each other, so the loads of several steps are in flight at once.
    for first in tl.range(0, count, _STEPS_IN_FLIGHT, num_stages=1):
        steps = ()  # type: tl.tuple
        for ahead in tl.static_range(_STEPS_IN_FLIGHT):
            crossed = start - 1 - first - ahead if REVERSE else start + first + ahead
            reached = head_matrix(boundaries, crossed if REVERSE else crossed + 1, 0, head)
            rows = tl.where(first + ahead < count, M, 0)
            decay = tl.load(decays + (crossed.to(tl.int64) * G + head) * M + slots, slots < rows, 1)
            steps += ((reached, rows, decay, load_tile(reached, slots, rows, cols, D)),)
        for ahead in tl.static_range(_STEPS_IN_FLIGHT):
            state = steps[ahead][2][:, None] * state + steps[ahead][3]
            store_tile(steps[ahead][0], slots, steps[ahead][1], cols, D, state)
    store_tile(head_matrix(leaving, sequence, 0, head), slots, M, cols, D, state)


@triton.jit(do_not_specialize=["T", "N", "chunk"])
def _carry_kernel(
    entering: tl.tuple | None,
    boundaries: tl.tuple,
    leaving: tl.tuple,
    entering_2: tl.tuple | None,
    boundaries_2: tl.tuple | None,
    leaving_2: tl.tuple | None,
    decays: tl.tensor,
    cu_seqlens: tl.tuple | None,
    T: tl.tensor,
    N: tl.tensor,
    chunk: tl.tensor,
    G: tl.constexpr,
    M: tl.constexpr,
    D: tl.constexpr,
    D_2: tl.constexpr,
    SLOTS: tl.constexpr,
    COLS: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    FIRST_BLOCKS: tl.constexpr = (D + COLS - 1) // COLS
    COL_BLOCKS: tl.constexpr = FIRST_BLOCKS + (D_2 + COLS - 1) // COLS
    SLOT_BLOCKS: tl.constexpr = (M + SLOTS - 1) // SLOTS
    block, rest = tl.program_id(0) % COL_BLOCKS, tl.program_id(0) // COL_BLOCKS
    slots, rest = rest % SLOT_BLOCKS * SLOTS + tl.arange(0, SLOTS), rest // SLOT_BLOCKS
    head, sequence = rest % G, rest // G
    boundary, count = _locate_sequence(sequence, cu_seqlens, T, chunk)
    place = (sequence, boundary, count, head, slots)
    if block < FIRST_BLOCKS:
        cols = block * COLS + tl.arange(0, COLS)
        _carry_tile(entering, boundaries, leaving, decays, place, cols, G, M, D, REVERSE)
    elif D_2 > 0:
        cols = (block - FIRST_BLOCKS) * COLS + tl.arange(0, COLS)
        _carry_tile(entering_2, boundaries_2, leaving_2, decays, place, cols, G, M, D_2, REVERSE)


def carry(
    sequences: Sequences,
    decays: Tensor,
    first: tuple[Tensor | None, Tensor, Tensor],
    second: tuple[Tensor | None, Tensor, Tensor] | None = None,
    *,
    reverse: bool,
) -> None:
    """Turn the chunks' own parts into whole states, in place: s <- decay * s + own.

    `decays` is a contiguous [boundaries, G, M]. `first` and `second` are each the state entering
    every sequence (None for zeros), the boundaries, and the state leaving it, all [rows, M, G, D].
    """
    _, n_slots, groups, width = first[1].shape
    second_width = 0 if second is None else second[1].shape[3]
    cols = min(padded(max(width, second_width)), 64)
    slots = _CARRY_ELEMENTS // cols
    tiles = ceil_div(n_slots, slots) * (ceil_div(width, cols) + ceil_div(second_width, cols))
    launch(
        _carry_kernel,
        sequences.total * groups * tiles,
        decays.device,
        *map(view, (*first, *(second or (None, None, None)))),
        decays,
        *sequence_arguments(sequences),
        sequences.chunk,
        G=groups,
        M=n_slots,
        D=width,
        D_2=second_width,
        SLOTS=slots,
        COLS=cols,
        REVERSE=reverse,
        num_warps=1,
    )


@triton.jit
def _zero_range(tokens: tl.tuple, start: tl.tensor, end: tl.tensor, BLOCK: tl.constexpr) -> None:
    pointer, width = tokens
    stop = end.to(tl.int64) * width
    first = start.to(tl.int64) * width + tl.program_id(0) * BLOCK
    for at in range(first, stop, tl.num_programs(0) * BLOCK):
        places = at + tl.arange(0, BLOCK).to(tl.int64)
        tl.store(pointer + places, tl.zeros((BLOCK,), tl.float32), places < stop)


@triton.jit(do_not_specialize=["T", "N"])
def _zero_outside_kernel(
    outputs: tl.tuple, cu_seqlens: tl.tuple, T: tl.tensor, N: tl.tensor, BLOCK: tl.constexpr
) -> None:
    for i in tl.static_range(len(outputs)):
        _zero_range(outputs[i], T * 0, _offset(cu_seqlens, 0, T), BLOCK)
        _zero_range(outputs[i], _offset(cu_seqlens, N, T), T, BLOCK)


def zero_outside(sequences: Sequences, *outputs: Tensor) -> None:
    """Zero the tokens of contiguous [1, T, ...] outputs that belong to no packed sequence."""
    if sequences.cu_seqlens is None or sequences.length == 0:
        return
    rows = tuple((x, x.numel() // sequences.length) for x in outputs)
    programs = min(ceil_div(outputs[0].numel(), _ZEROING_BLOCK), _ZEROING_PROGRAMS)
    device = outputs[0].device
    launch(
        _zero_outside_kernel,
        programs,
        device,
        rows,
        *sequence_arguments(sequences),
        BLOCK=_ZEROING_BLOCK,
    )
