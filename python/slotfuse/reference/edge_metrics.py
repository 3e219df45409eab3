"""References for `total_variation` and `synchrony`."""

from typing import Any

import torch
from torch import Tensor

from slotfuse.precision import wide_dtype
from slotfuse.reference.graph import NeighbourSum, by_rows, unit_rows, unpack


def total_variation(bits: Tensor, degrees: Tensor, x: Tensor) -> Tensor:
    return _per_edge(_DistanceSum.apply(bits, x.to(wide_dtype(x))), degrees).to(x.dtype)


def synchrony(bits: Tensor, degrees: Tensor, x: Tensor) -> Tensor:
    unit = unit_rows(x.to(wide_dtype(x)))
    return _per_edge((unit * NeighbourSum.apply(bits, unit)).sum((1, 2)), degrees).to(x.dtype)


def _per_edge(total: Tensor, degrees: Tensor) -> Tensor:
    return total / degrees.sum(-1).clamp_min(1)


def _differences(x: Tensor, rows: slice) -> Tensor:
    """``x_i - x_j`` as ``[B, rows, F, J]``. Expanding the square instead would cancel."""
    return x[:, rows, :, None] - x.mT.contiguous()[:, None]


class _DistanceSum(torch.autograd.Function):
    """``sum_ij A_ij |x_i - x_j|``, keeping only x and the bits of A."""

    generate_vmap_rule = True

    @staticmethod
    def forward(bits: Tensor, x: Tensor) -> Tensor:
        _, nodes, width = x.shape

        def tile(graphs: slice, rows: slice) -> Tensor:
            distance = _differences(x[graphs], rows).square().sum(2).sqrt()
            return distance.where(unpack(bits[graphs, rows], nodes, torch.bool), 0).sum(-1)

        return by_rows(tile, x, nodes * width).sum(-1)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, d_sum: Tensor) -> tuple[None, Tensor]:
        bits, x = ctx.saved_tensors
        _, nodes, width = x.shape

        def tile(graphs: slice, rows: slice) -> Tensor:
            differences = _differences(x[graphs], rows)
            squared = differences.square().sum(2)
            apart = unpack(bits[graphs, rows], nodes, torch.bool) & (squared != 0)
            return (differences * squared.where(apart, torch.inf).rsqrt()[:, :, None]).sum(-1)

        return None, 2 * d_sum[:, None, None] * by_rows(tile, x, nodes * width)
