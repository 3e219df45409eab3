"""The reference for `field_logs`."""

import torch
from torch import Tensor

from slotfuse.precision import wide_dtype
from slotfuse.reference.graph import exact_matmul, unit_rows
from slotfuse.torch_internals import always_recomputed

SPREAD_SAMPLE = 128
PREFERRED_SPREAD = 0.8


@always_recomputed
def field_logs(field: Tensor, adjacency: Tensor, scale: Tensor, lots: Tensor | None) -> Tensor:
    field = field.to(wide_dtype(field))
    penalty = spread_penalty(field, scale, lots).to(field.dtype)
    return torch.stack([_variation(field, adjacency.to(field.dtype)), penalty], -1)


def spread_penalty(field: Tensor, scale: Tensor, lots: Tensor | None) -> Tensor:
    if lots is not None and field.shape[1] > SPREAD_SAMPLE:
        field = field.index_select(1, lots.topk(SPREAD_SAMPLE, sorted=False).indices)
    # The mean cosine over all pairs is the squared length of the mean direction.
    mean_cosine = unit_rows(field).mean(1).square().sum(-1)
    return scale.abs() * (2 - PREFERRED_SPREAD - 2 * mean_cosine).square()


def _variation(field: Tensor, adjacency: Tensor) -> Tensor:
    """Through one matrix product, which is quick and has no usable gradient."""
    centred = field - field.mean(1, keepdim=True)
    products = exact_matmul(centred, centred.mT)
    squares = products.diagonal(dim1=1, dim2=2).clone()
    lengths = products.mul_(-2).add_(squares[:, None]).add_(squares[..., None]).relu_().sqrt_()
    return (lengths * adjacency).sum((1, 2)) / adjacency.sum((1, 2)).clamp_min(1)
