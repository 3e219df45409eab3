"""Sums over each node's neighbours, for the references of the ops that take a `Graph`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from slotfuse.backend import can_read
from slotfuse.reference.graph import by_rows, exact_matmul, part, unpack
from slotfuse.reference.on_host import array_of, by_choice, product, unpack_flags, unpack_numbers
from slotfuse.torch_internals import bare_apply, in_forward_mode, is_batched_gradient

_FEW_COLUMNS = 16  # below this, a CPU is quicker at the transpose of a product


def differentiable(function: Any, x: Tensor, *rest: Any) -> Tensor:
    """``function.apply(x, *rest)`` for an autograd Function of `x`, by the cheapest route.

    Forward-mode differentiation keeps nothing, so it follows the plain operators.
    """
    if in_forward_mode():
        return function.forward(x, *rest)
    if not can_read(x):
        return function.apply(x, *rest)
    tracked = x.requires_grad and torch.is_grad_enabled()
    return (bare_apply(function) if tracked else function.forward)(x, *rest)


def neighbour_sum(x: Tensor, bits: Tensor) -> Tensor:
    """``A @ x``, keeping only the bits of A for the backward pass."""
    return differentiable(_Symmetric, x, bits, None)


def less_neighbours(x: Tensor, bits: Tensor, scale: Tensor) -> Tensor:
    """``x - scale * A @ (scale * x)``. The ``scale [B, J, 1]`` gets no gradient."""
    return differentiable(_Symmetric, x, bits, scale)


class _Symmetric(torch.autograd.Function):
    """Either of the two maps above. Both are linear and symmetric, so each is its own gradient."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, bits: Tensor, scale: Tensor | None) -> Tensor:
        if scale is None:
            return _adjacency_times(x, bits)
        return torch.addcmul(x, scale, _adjacency_times(scale * x, bits), value=-1)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, None, None]:
        return differentiable(_Symmetric, d_output, *ctx.saved_tensors), None, None


def _adjacency_times(x: Tensor, bits: Tensor) -> Tensor:
    _, nodes, width = x.shape

    def anywhere(graphs: slice, rows: slice) -> Tensor:
        return exact_matmul(unpack(bits[graphs, rows], nodes, x.dtype), x[graphs])

    if not can_read(x) or is_batched_gradient(x):
        return by_rows(anywhere, x, nodes)
    words = array_of(bits)

    def on_host(graphs: slice, rows: slice) -> Tensor:
        adjacency = unpack_numbers(words[graphs, rows], nodes, x.dtype)
        columns = part(x, graphs)
        if width < _FEW_COLUMNS and rows.stop is None:
            return product(columns.mT, adjacency).mT.contiguous()
        return product(adjacency, columns)

    dense = by_rows(on_host, x, nodes)
    # A dense product passes NaN and infinity to every node of the graph, so to the first as well.
    finite = np.isfinite(array_of(dense)[:, :1]).all((1, 2)).tolist()
    return by_choice(finite, dense, lambda: sum_over_edges(lambda _, other: other, x, bits))


def sum_over_edges(term: Callable[[Tensor, Tensor], Tensor], x: Tensor, bits: Tensor) -> Tensor:
    """``sum_j A_ij term(x_i, x_j)``, where Python `can_read` the bits. `term` gets ``[E, F]``."""
    _, nodes, width = x.shape
    words = array_of(bits)

    def tile(graphs: slice, rows: slice) -> Tensor:
        flags = unpack_flags(words[graphs, rows], nodes)
        batch, count, _ = flags.shape
        pairs = np.flatnonzero(flags)
        places = pairs // nodes
        # A tile has whole graphs, or rows of one graph.
        own = torch.from_numpy(places + (rows.start or 0))
        other = torch.from_numpy(pairs + (places // count - places) * nodes)
        listed = part(x, graphs).flatten(0, 1)
        terms = term(listed.index_select(0, own), listed.index_select(0, other))
        sums = terms.new_zeros((batch * count, terms.shape[1]))
        targets = torch.from_numpy(places[:, None]).expand_as(terms)
        return sums.scatter_add(0, targets, terms).view(batch, count, terms.shape[1])

    # A tile is sized for an eighth of all pairs. A denser one takes up to eight times the memory.
    return by_rows(tile, x, nodes * max(width // 8, 1))
