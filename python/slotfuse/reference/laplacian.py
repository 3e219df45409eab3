"""References for `normalized_laplacian`, `Graph.laplacian` and `laplacian_apply`."""

import torch
from torch import Tensor

from slotfuse.precision import wide_dtype
from slotfuse.reference.graph import degree_scale, identity, neighbour_sum


def normalized_laplacian(adjacency: Tensor) -> Tensor:
    weights = adjacency.to(wide_dtype(adjacency))
    scale = degree_scale(weights.sum(-1), weights.dtype)
    diagonal = identity(weights.shape[1], weights.device).to(weights.dtype)
    laplacian = torch.addcmul(diagonal, scale[:, :, None] * weights, scale[:, None], value=-1)
    return laplacian.to(adjacency.dtype)


def laplacian_apply(bits: Tensor, degrees: Tensor, x: Tensor) -> Tensor:
    wide = x.to(wide_dtype(x))
    scale = degree_scale(degrees, wide.dtype)[..., None]
    return (wide - scale * neighbour_sum(bits, scale * wide)).to(x.dtype)
