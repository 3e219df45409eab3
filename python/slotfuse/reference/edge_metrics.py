"""References for `total_variation` and `synchrony`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from slotfuse.backend import can_read
from slotfuse.precision import as_dtype
from slotfuse.reference.graph import by_graphs, by_rows, part, unit_rows, unpack, widened
from slotfuse.reference.neighbours import differentiable, neighbour_sum, sum_over_edges
from slotfuse.reference.on_host import are_moderate, array_of, by_choice, distances, unpack_numbers
from slotfuse.torch_internals import distance_gradient, in_forward_mode

_FEW_COORDINATES = 2048  # in a graph. Up to here, all pairs cost less than listing the edges.
_FAR_FROM_UNDERFLOW = 2.0**-30


def total_variation(bits: Tensor, degrees: Tensor, x: Tensor) -> Tensor:
    if x.shape[-1] == 0:
        return x.sum((1, 2))
    wide = widened(x)
    return as_dtype(differentiable(_MeanDistance, wide, bits, _terms(degrees)), x.dtype)


def synchrony(bits: Tensor, degrees: Tensor, x: Tensor) -> Tensor:
    unit = unit_rows(widened(x))
    return as_dtype((unit * neighbour_sum(unit, bits)).sum((1, 2)) / _terms(degrees), x.dtype)


def _terms(degrees: Tensor) -> Tensor:
    """The divisor of a mean over the edges."""
    return degrees.sum(-1).clamp_min(1)


class _Offsets(NamedTuple):
    """``x_i - x_j`` as ``size * scaled``, so that no square overflows or underflows."""

    size: Tensor | float  # [..., 1, n], a power of two near the largest of the features
    scaled: Tensor  # [..., F, n]
    squared: Tensor  # [..., 1, n], the squared length of `scaled`
    apart: Tensor  # [..., 1, n], whether i and j are joined and do not coincide

    def lengths(self) -> Tensor:
        return (self.size * self.squared.where(self.apart, 1).sqrt()).where(self.apart, 0)

    def directions(self) -> Tensor:
        return self.scaled * self.squared.where(self.apart, torch.inf).rsqrt()


def _offsets(differences: Tensor, joined: Tensor | bool, rescale: bool) -> _Offsets:
    size: Tensor | float = 1.0
    if rescale:
        peak = differences.detach().abs().amax(-2, keepdim=True)
        size = peak.clamp_min(torch.finfo(peak.dtype).tiny).log2().floor().exp2()
        differences = differences / size
    squared = differences.square().sum(-2, keepdim=True)
    return _Offsets(size, differences, squared, (squared != 0) & joined)


def _sum_of(term: Callable[[_Offsets], Tensor], x: Tensor, bits: Tensor) -> Tensor:
    """``sum_j A_ij term(x_i - x_j)``, as ``[B, J, ...]``. Expanding the square would cancel."""
    nodes, width = x.shape[1:]

    def over_all_pairs(graphs: slice, rows: slice) -> Tensor:
        differences = x[graphs, rows, :, None] - x[graphs].mT.contiguous()[:, None]
        joined = unpack(bits[graphs, rows], nodes, torch.bool)[:, :, None]
        return term(_offsets(differences, joined, rescale=True)).sum(-1)

    # Listing the edges, and seeing whether they need rescaling, would make a GPU or a tracer wait.
    if not can_read(x):
        return by_rows(over_all_pairs, x, nodes * width)
    rescale = not all(are_moderate(x))
    return sum_over_edges(
        lambda own, other: term(_offsets((own - other)[..., None], True, rescale))[..., 0], x, bits
    )


def _is_small(x: Tensor) -> bool:
    """Whether to take the distances of all pairs in one call, which has no second derivative."""
    differentiated = in_forward_mode() or (x.requires_grad and torch.is_grad_enabled())
    return can_read(x) and not differentiated and x.shape[1] * x.shape[2] <= _FEW_COORDINATES


def _from_all_pairs(finish: Callable[..., Tensor], x: Tensor, bits: Tensor) -> Tensor:
    """``finish(adjacency, x, distances)``, for a few graphs at a time."""
    words, nodes = array_of(bits), x.shape[1]

    def tile(graphs: slice) -> Tensor:
        points = part(x, graphs)
        adjacency = unpack_numbers(words[graphs], nodes, x.dtype)
        return finish(adjacency, points, distances(points, points))

    return by_graphs(tile, x, nodes**2)


def _total(adjacency: Tensor, _: Tensor, lengths: Tensor) -> Tensor:
    return lengths.mul_(adjacency).sum((1, 2))


class _MeanDistance(torch.autograd.Function):
    """``sum_ij A_ij |x_i - x_j| / terms``, keeping only x and the bits of A."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, bits: Tensor, terms: Tensor) -> Tensor:
        def rescaled() -> Tensor:
            return (_sum_of(_Offsets.lengths, x, bits)[..., 0] / terms.unsqueeze(1)).sum(-1)

        if not _is_small(x):
            return rescaled()
        mean = _from_all_pairs(_total, x, bits).div_(terms)
        in_range = [_FAR_FROM_UNDERFLOW < each < math.inf for each in mean.tolist()]
        return by_choice(in_range, mean, rescaled)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, d_mean: Tensor) -> tuple[Tensor, None, None]:
        x, bits, terms = ctx.saved_tensors

        def rescaled() -> Tensor:
            return _sum_of(_Offsets.directions, x, bits)

        if _is_small(x):
            finite = map(math.isfinite, x.sum((1, 2)).tolist())
            in_range = [*map(min, finite, are_moderate(x))]
            directions = by_choice(in_range, _from_all_pairs(distance_gradient, x, bits), rescaled)
        else:
            directions = rescaled()
        return ((d_mean + d_mean) / terms)[:, None, None] * directions, None, None
