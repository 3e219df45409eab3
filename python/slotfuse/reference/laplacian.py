"""References for `normalized_laplacian`, `Graph.laplacian` and `laplacian_apply`."""

import torch
from torch import Tensor

from slotfuse.backend import can_read
from slotfuse.precision import wide_dtype
from slotfuse.reference.graph import degree_scale, identity, neighbour_sum, unpack
from slotfuse.torch_internals import in_forward_mode


def normalized_laplacian(adjacency: Tensor) -> Tensor:
    weights = adjacency.to(wide_dtype(adjacency))
    scale = degree_scale(weights.sum(-1), weights.dtype)
    return _subtracted_from_identity(scale[:, :, None] * weights, scale).to(adjacency.dtype)


def graph_laplacian(bits: Tensor, degrees: Tensor, dtype: torch.dtype) -> Tensor:
    scale = degree_scale(degrees, torch.promote_types(dtype, torch.float32))
    rows = unpack(bits, bits.shape[1], scale.dtype).mul_(scale[:, :, None])
    return _subtracted_from_identity(rows, scale).to(dtype)


def _subtracted_from_identity(rows: Tensor, scale: Tensor) -> Tensor:
    """``I - rows @ diag(scale)``. It overwrites `rows` unless autograd or a tracer needs them."""
    nodes = rows.shape[1]
    if not can_read(rows) or in_forward_mode():
        diagonal = identity(nodes, rows.device).to(rows.dtype)
        return torch.addcmul(diagonal, rows, scale[:, None], value=-1)
    diagonal = torch.eye(nodes, dtype=rows.dtype, device=rows.device)
    out = None if rows.requires_grad else rows
    return torch.addcmul(diagonal, rows, -scale[:, None], out=out)


def laplacian_apply(bits: Tensor, degrees: Tensor, x: Tensor) -> Tensor:
    wide = x.to(wide_dtype(x))
    scale = degree_scale(degrees, wide.dtype)[..., None]
    return (wide - scale * neighbour_sum(bits, scale * wide)).to(x.dtype)
