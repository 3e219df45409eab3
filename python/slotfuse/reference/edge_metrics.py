"""References for `total_variation` and `synchrony`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from slotfuse.backend import can_read
from slotfuse.precision import wide_dtype
from slotfuse.reference.graph import by_rows, neighbour_sum, unit_rows, unpack
from slotfuse.torch_internals import in_forward_mode


def total_variation(bits: Tensor, degrees: Tensor, x: Tensor) -> Tensor:
    if x.shape[-1] == 0:
        return x.sum((1, 2))
    # Forward-mode differentiation keeps nothing, so it follows the plain operators.
    mean_distance = _MeanDistance.forward if in_forward_mode() else _MeanDistance.apply
    return mean_distance(bits, _terms(degrees), x.to(wide_dtype(x))).to(x.dtype)


def synchrony(bits: Tensor, degrees: Tensor, x: Tensor) -> Tensor:
    unit = unit_rows(x.to(wide_dtype(x)))
    return ((unit * neighbour_sum(bits, unit)).sum((1, 2)) / _terms(degrees)).to(x.dtype)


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


def _sum_over_edges(term: Callable[[_Offsets], Tensor], bits: Tensor, x: Tensor) -> Tensor:
    """``sum_j A_ij term(x_i - x_j)``, as ``[B, J, ...]``. Expanding the square would cancel."""
    nodes, width = x.shape[1:]

    def over_all_pairs(graphs: slice, rows: slice) -> Tensor:
        differences = x[graphs, rows, :, None] - x[graphs].mT.contiguous()[:, None]
        joined = unpack(bits[graphs, rows], nodes, torch.bool)[:, :, None]
        return term(_offsets(differences, joined, rescale=True)).sum(-1)

    # Listing the edges, and seeing whether they need rescaling, would make a GPU or a tracer wait.
    if not can_read(x):
        return by_rows(over_all_pairs, x, nodes * width)
    magnitude = x.detach().abs()
    rescale = bool(((magnitude > 2.0**50) | ((magnitude < 2.0**-35) & (magnitude != 0))).any())

    def over_edges(graphs: slice, rows: slice) -> Tensor:
        own, others = x[graphs, rows], x[graphs].flatten(0, 1)
        i, j = unpack(bits[graphs, rows], nodes, torch.bool).flatten(0, 1).nonzero().unbind(1)
        j = j + (torch.arange(len(others), device=x.device) // own.shape[1] * nodes)[i]
        differences = own.flatten(0, 1).index_select(0, i) - others.index_select(0, j)
        terms = term(_offsets(differences[..., None], True, rescale))[..., 0]
        sums = terms.new_zeros((own.shape[0] * own.shape[1], terms.shape[1]))
        return sums.scatter_add(0, i[:, None].expand_as(terms), terms).unflatten(0, own.shape[:2])

    # A tile is sized for an eighth of all pairs. A denser one takes up to eight times the memory.
    return by_rows(over_edges, x, nodes * max(width // 8, 1))


class _MeanDistance(torch.autograd.Function):
    """``sum_ij A_ij |x_i - x_j| / terms``, keeping only x and the bits of A."""

    generate_vmap_rule = True

    @staticmethod
    def forward(bits: Tensor, terms: Tensor, x: Tensor) -> Tensor:
        return (_sum_over_edges(_Offsets.lengths, bits, x)[..., 0] / terms[:, None]).sum(-1)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, d_mean: Tensor) -> tuple[None, None, Tensor]:
        bits, terms, x = ctx.saved_tensors
        directions = _sum_over_edges(_Offsets.directions, bits, x)
        return None, None, (2 * d_mean / terms)[:, None, None] * directions
