"""References for `Graph`, and the tiling that keeps the graph references' memory bounded."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from slotfuse.precision import without_autocast

WORD_BITS = 32
DEGREE_EPS = 1e-8
NORM_EPS = 1e-8

# Elements in a tile's largest temporary: about a cache's worth, or enough to keep a GPU busy.
_CPU_TILE = 2**19
_ACCELERATOR_TILE = 2**25


def word_count(nodes: int) -> int:
    """Words in one row of the bit matrix."""
    return (nodes + WORD_BITS - 1) // WORD_BITS


def pack(edges: Tensor) -> Tensor:
    """Boolean ``[..., J]`` to int32 ``[..., W]``, lowest bit first."""
    nodes = edges.shape[-1]
    words = word_count(nodes)
    # Widened first: Inductor's C++ for padding a boolean tensor does not compile.
    padded = torch.nn.functional.pad(edges.int(), (0, words * WORD_BITS - nodes))
    shifts = torch.arange(WORD_BITS, dtype=torch.int32, device=edges.device)
    return (padded.unflatten(-1, (words, WORD_BITS)) << shifts).sum(-1, dtype=torch.int32)


def unpack(bits: Tensor, nodes: int, dtype: torch.dtype) -> Tensor:
    """int32 ``[..., W]`` to zeros and ones ``[..., J]``."""
    shifts = torch.arange(WORD_BITS, dtype=torch.int32, device=bits.device)
    return ((bits[..., None] >> shifts).flatten(-2)[..., :nodes] & 1).to(dtype).contiguous()


def identity(nodes: int, device: torch.device) -> Tensor:
    """Boolean ``[J, J]``. Unlike `torch.eye`, it leaves J symbolic under tracing."""
    index = torch.arange(nodes, device=device)
    return index[:, None] == index


def from_dense(adjacency: Tensor) -> tuple[Tensor, Tensor]:
    index = torch.arange(adjacency.shape[1], device=adjacency.device)

    def tile(graphs: slice, rows: slice) -> Tensor:
        edges = (adjacency[graphs, rows] | adjacency.mT[graphs, rows]) & (
            index[rows, None] != index
        )
        return torch.cat([pack(edges), edges.sum(-1, keepdim=True, dtype=torch.int32)], -1)

    both = by_rows(tile, adjacency, adjacency.shape[1])
    return both[..., :-1].contiguous(), both[..., -1].contiguous()


def degree_scale(degrees: Tensor, dtype: torch.dtype) -> Tensor:
    """The diagonal of ``D^-1/2``."""
    return (degrees.to(dtype) + DEGREE_EPS).rsqrt()


def unit_rows(x: Tensor) -> Tensor:
    return torch.nn.functional.normalize(x, dim=-1, eps=NORM_EPS)


def by_graphs(compute: Callable[[slice], Tensor], like: Tensor, cost: int) -> Tensor:
    """Concatenate ``compute(graphs)`` over the batch of `like`, at `cost` elements a graph."""
    return _in_steps(compute, like, 0, cost)


def by_rows(compute: Callable[[slice, slice], Tensor], like: Tensor, cost: int) -> Tensor:
    """Assemble ``compute(graphs, rows)`` over ``like [B, J, ...]``, at `cost` elements a row."""

    def whole_graphs(graphs: slice) -> Tensor:
        return _in_steps(lambda rows: compute(graphs, rows), like, 1, cost)

    return by_graphs(whole_graphs, like, like.shape[1] * cost)


def _in_steps(compute: Callable[[slice], Tensor], like: Tensor, dim: int, cost: int) -> Tensor:
    # A loop would fix the sizes of a compiled graph.
    if torch.compiler.is_compiling() or like.is_meta:
        return compute(slice(None))
    step = max(1, (_CPU_TILE if like.is_cpu else _ACCELERATOR_TILE) // max(1, cost))
    if like.shape[dim] <= step:
        return compute(slice(None))
    starts = range(0, like.shape[dim], step)
    return torch.cat([compute(slice(start, start + step)) for start in starts], dim)


class NeighbourSum(torch.autograd.Function):
    """``A @ x``, keeping only the bits of A. A is symmetric, so this is its own gradient."""

    generate_vmap_rule = True

    @staticmethod
    def forward(bits: Tensor, x: Tensor) -> Tensor:
        nodes = x.shape[1]

        def tile(graphs: slice, rows: slice) -> Tensor:
            return unpack(bits[graphs, rows], nodes, x.dtype) @ x[graphs]

        with without_autocast(x):
            return by_rows(tile, x, nodes)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0])

    @staticmethod
    def backward(ctx: Any, d_sum: Tensor) -> tuple[None, Tensor]:
        return None, NeighbourSum.apply(ctx.saved_tensors[0], d_sum)
