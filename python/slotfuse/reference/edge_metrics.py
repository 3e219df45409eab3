"""References for `total_variation` and `synchrony`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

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
    """``x_i - x_j`` as ``size * scaled``, so that no square overflows or underflows.

    Where i and j coincide or are not joined, `size` and `scaled` are 0, and `norm` is 1.
    """

    size: Tensor  # [B, rows, J], the largest magnitude among the features
    scaled: Tensor  # [B, rows, F, J]
    norm: Tensor  # [B, rows, J], of `scaled`


def _offsets(bits: Tensor, x: Tensor, graphs: slice, rows: slice) -> _Offsets:
    # Expanding the square instead would cancel.
    differences = x[graphs, rows, :, None] - x[graphs].mT.contiguous()[:, None]
    size = differences.detach().abs().amax(2)
    coincident = size < torch.finfo(x.dtype).tiny
    apart = unpack(bits[graphs, rows], x.shape[1], torch.bool) & ~coincident
    scaled = differences / size.where(apart, torch.inf)[:, :, None]
    return _Offsets(size.where(apart, 0), scaled, scaled.square().sum(2).where(apart, 1).sqrt())


class _MeanDistance(torch.autograd.Function):
    """``sum_ij A_ij |x_i - x_j| / terms``, keeping only x and the bits of A."""

    generate_vmap_rule = True

    @staticmethod
    def forward(bits: Tensor, terms: Tensor, x: Tensor) -> Tensor:
        def tile(graphs: slice, rows: slice) -> Tensor:
            offsets = _offsets(bits, x, graphs, rows)
            return (offsets.size * offsets.norm).sum(-1)

        return (by_rows(tile, x, x.shape[1] * x.shape[2]) / terms[:, None]).sum(-1)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, d_mean: Tensor) -> tuple[None, None, Tensor]:
        bits, terms, x = ctx.saved_tensors

        def tile(graphs: slice, rows: slice) -> Tensor:
            offsets = _offsets(bits, x, graphs, rows)
            return (offsets.scaled / offsets.norm[:, :, None]).sum(-1)

        directions = by_rows(tile, x, x.shape[1] * x.shape[2])
        return None, None, (2 * d_mean / terms)[:, None, None] * directions
