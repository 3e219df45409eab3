"""The tokens, head and columns that a program serves, and its tiles of each tensor."""

from typing import NamedTuple

import triton
import triton.language as tl

from slotfuse.triton_kernels.chunks import locate_chunk
from slotfuse.triton_kernels.tiles import head_matrix, load_tile, store_tile


class Span(NamedTuple):
    """The run of tokens that a program walks."""

    sample: tl.tensor
    before: tl.tensor  # tokens of earlier samples
    first: tl.tensor  # token
    end: tl.tensor  # one past its last token; a spare span ends before it starts
    boundary: tl.tensor  # the row of the states before its first token
    group: tl.tensor  # key/value head
    block: tl.tensor  # of columns


class Chunk(NamedTuple):
    """The tokens that are the rows of a tile. Other rows load as zero, and are not stored."""

    span: Span
    first: tl.tensor  # token
    length: tl.tensor


@triton.jit
def locate(
    cu_seqlens: tl.tuple | None,
    T: tl.tensor,
    N: tl.tensor,
    L: tl.tensor,
    GROUPS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> Span:
    """This program's span, of at most L tokens."""
    block, rest = tl.program_id(0) % BLOCKS, tl.program_id(0) // BLOCKS
    sample, first, length, boundary = locate_chunk(rest // GROUPS, cu_seqlens, T, N, L)
    before = sample.to(tl.int64) * T
    return Span(sample, before, first, first + length, boundary, rest % GROUPS, block)


@triton.jit
def chunk_of(span: Span, index: tl.tensor, step: tl.tensor) -> Chunk:
    first = span.first + index * step
    return Chunk(span, first, tl.minimum(span.end - first, step))


@triton.jit
def count_chunks(span: Span, step: tl.tensor) -> tl.tensor:
    return tl.cdiv(span.end - span.first, step)


@triton.jit
def _columns(span: Span, WIDTH: tl.constexpr) -> tl.tensor:
    return span.block * WIDTH.cols + tl.arange(0, WIDTH.cols)


@triton.jit
def load_tokens(
    view: tl.tuple, chunk: Chunk, head: tl.tensor, WIDTH: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """[C, cols] of a [B, T, heads, D] view."""
    matrix = head_matrix(view, chunk.span.sample, chunk.first, head)
    cols = _columns(chunk.span, WIDTH)
    return load_tile(matrix, tl.arange(0, S.chunk), chunk.length, cols, WIDTH.D)


@triton.jit
def store_tokens(
    view: tl.tuple, chunk: Chunk, head: tl.tensor, WIDTH: tl.constexpr, tile: tl.tensor
) -> None:
    matrix = head_matrix(view, chunk.span.sample, chunk.first, head)
    cols = _columns(chunk.span, WIDTH)
    store_tile(matrix, tl.arange(0, tile.shape[0]), chunk.length, cols, WIDTH.D, tile)


@triton.jit
def load_slots(view: tl.tuple, chunk: Chunk, head: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """[C, M] of a [B, T, heads, M] view."""
    matrix = head_matrix(view, chunk.span.sample, chunk.first, head)
    return load_tile(matrix, tl.arange(0, S.chunk), chunk.length, tl.arange(0, S.slots), S.M)


@triton.jit
def store_slots(
    view: tl.tuple, chunk: Chunk, head: tl.tensor, tile: tl.tensor, S: tl.constexpr
) -> None:
    matrix = head_matrix(view, chunk.span.sample, chunk.first, head)
    store_tile(matrix, tl.arange(0, S.chunk), chunk.length, tl.arange(0, S.slots), S.M, tile)


@triton.jit
def load_parts(view: tl.tuple, chunk: Chunk, head: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """[C, M]: the sum of what each block of columns gave `store_part`."""
    total = load_slots(view, chunk, head * S.blocks, S)
    for block in tl.static_range(1, S.blocks):
        total = total.to(S.math.wide) + load_slots(view, chunk, head * S.blocks + block, S)
    return total


@triton.jit
def store_part(
    view: tl.tuple, chunk: Chunk, head: tl.tensor, tile: tl.tensor, S: tl.constexpr
) -> None:
    """Store this program's part of a sum over columns, in a [B, T, heads * blocks, M] view."""
    store_slots(view, chunk, head * S.blocks + chunk.span.block, tile, S)


@triton.jit
def per_token(view: tl.tuple, chunk: Chunk, head: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """[C] pointers into a [B, T, heads, 1] view, and which of them are inside the chunk."""
    start, stride, _ = head_matrix(view, chunk.span.sample, chunk.first, head)
    rows = tl.arange(0, S.chunk)
    return start + rows * stride, rows < chunk.length


@triton.jit
def load_state(
    states: tl.tuple, boundary: tl.tensor, span: Span, WIDTH: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """[M, cols] of a [boundaries, M, G, D] view, widened."""
    matrix = head_matrix(states, boundary, 0, span.group)
    tile = load_tile(matrix, tl.arange(0, S.slots), S.M, _columns(span, WIDTH), WIDTH.D)
    return tile.to(S.math.wide)


@triton.jit
def store_state(
    states: tl.tuple,
    boundary: tl.tensor,
    span: Span,
    WIDTH: tl.constexpr,
    tile: tl.tensor,
    S: tl.constexpr,
) -> None:
    matrix = head_matrix(states, boundary, 0, span.group)
    store_tile(matrix, tl.arange(0, S.slots), S.M, _columns(span, WIDTH), WIDTH.D, tile)
