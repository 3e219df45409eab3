"""The chunk and head that a program serves, and its tiles of each tensor."""

from typing import NamedTuple

import triton
import triton.language as tl

from slotfuse.triton_kernels.chunks import locate_chunk
from slotfuse.triton_kernels.tiles import head_matrix, load_tile, store_tile


class Chunk(NamedTuple):
    sample: tl.tensor
    first: tl.tensor  # token
    length: tl.tensor
    boundary: tl.tensor  # before the chunk
    group: tl.tensor  # key/value head


@triton.jit
def locate(cu_seqlens: tl.tuple | None, T: tl.tensor, N: tl.tensor, S: tl.constexpr) -> Chunk:
    index, group = tl.program_id(0) // S.G, tl.program_id(0) % S.G
    sample, first, length, boundary = locate_chunk(index, cu_seqlens, T, N, S.chunk)
    return Chunk(sample, first, length, boundary, group)


@triton.jit
def load_tokens(
    view: tl.tuple, chunk: Chunk, head: tl.tensor, cols: tl.tensor, D: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """[C, cols] of a [B, T, heads, D] view. Padding is zero: it neither writes nor decays."""
    matrix = head_matrix(view, chunk.sample, chunk.first, head)
    return load_tile(matrix, tl.arange(0, S.chunk), chunk.length, cols, D)


@triton.jit
def store_tokens(
    view: tl.tuple,
    chunk: Chunk,
    head: tl.tensor,
    cols: tl.tensor,
    D: tl.constexpr,
    tile: tl.tensor,
) -> None:
    matrix = head_matrix(view, chunk.sample, chunk.first, head)
    store_tile(matrix, tl.arange(0, tile.shape[0]), chunk.length, cols, D, tile)


@triton.jit
def load_slots(view: tl.tuple, chunk: Chunk, head: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """[C, M] of a [B, T, heads, M] view, widened."""
    return load_tokens(view, chunk, head, tl.arange(0, S.slots), S.M, S).to(S.math.wide)


@triton.jit
def store_slots(
    view: tl.tuple, chunk: Chunk, head: tl.tensor, tile: tl.tensor, S: tl.constexpr
) -> None:
    store_tokens(view, chunk, head, tl.arange(0, S.slots), S.M, tile)


@triton.jit
def load_state(
    states: tl.tuple,
    boundary: tl.tensor,
    chunk: Chunk,
    cols: tl.tensor,
    D: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    """[M, cols] of the state at a boundary."""
    matrix = head_matrix(states, boundary, 0, chunk.group)
    return load_tile(matrix, tl.arange(0, S.slots), S.M, cols, D)
