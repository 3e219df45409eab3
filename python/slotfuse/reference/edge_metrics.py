"""References for `total_variation` and `synchrony`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from slotfuse.precision import wide_dtype
from slotfuse.reference.graph import by_rows, neighbour_sum, unit_rows, unpack
from slotfuse.torch_internals import in_dispatch_mode, in_forward_mode, in_function_transform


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

    size: Tensor | float  # [B, rows, J], a power of two near the largest of the features
    scaled: Tensor  # [B, rows, F, J]
    squared: Tensor  # [B, rows, J], the squared length of `scaled`
    apart: Tensor  # [B, rows, J], whether i and j are joined and do not coincide


def _offsets(bits: Tensor, x: Tensor, rows: slice, rescale: bool) -> _Offsets:
    # Expanding the square instead would cancel.
    scaled = x[:, rows, :, None] - x.mT.contiguous()[:, None]
    size: Tensor | float = 1.0
    if rescale:
        peak = scaled.detach().abs().amax(2).clamp_min(torch.finfo(x.dtype).tiny)
        size = peak.log2().floor().exp2()
        scaled = scaled / size[:, :, None]
    squared = scaled.square().sum(2)
    apart = unpack(bits[:, rows], x.shape[1], torch.bool) & (squared != 0)
    return _Offsets(size, scaled, squared, apart)


def _may_be_extreme(x: Tensor) -> bool:
    """Rescaling doubles the cost, so look whether it is needed wherever looking is free."""
    traced = torch.compiler.is_compiling() or in_function_transform() or in_dispatch_mode()
    if traced or torch.jit.is_tracing() or not x.is_cpu:
        return True
    magnitude = x.detach().abs()
    return bool(((magnitude > 2.0**50) | ((magnitude < 2.0**-35) & (magnitude != 0))).any())


class _MeanDistance(torch.autograd.Function):
    """``sum_ij A_ij |x_i - x_j| / terms``, keeping only x and the bits of A."""

    generate_vmap_rule = True

    @staticmethod
    def forward(bits: Tensor, terms: Tensor, x: Tensor) -> Tensor:
        rescale = _may_be_extreme(x)

        def tile(graphs: slice, rows: slice) -> Tensor:
            size, _, squared, apart = _offsets(bits[graphs], x[graphs], rows, rescale)
            return (size * squared.where(apart, 1).sqrt()).where(apart, 0).sum(-1)

        return (by_rows(tile, x, x.shape[1] * x.shape[2]) / terms[:, None]).sum(-1)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, d_mean: Tensor) -> tuple[None, None, Tensor]:
        bits, terms, x = ctx.saved_tensors
        rescale = _may_be_extreme(x)

        def tile(graphs: slice, rows: slice) -> Tensor:
            _, scaled, squared, apart = _offsets(bits[graphs], x[graphs], rows, rescale)
            return (scaled * squared.where(apart, torch.inf).rsqrt()[:, :, None]).sum(-1)

        directions = by_rows(tile, x, x.shape[1] * x.shape[2])
        return None, None, (2 * d_mean / terms)[:, None, None] * directions
