"""References for `normalized_laplacian`, `Graph.laplacian` and `laplacian_apply`."""

import torch
from torch import Tensor

from slotfuse.backend import can_read
from slotfuse.precision import as_dtype
from slotfuse.reference.graph import degree_scale, identity, unpack, widened
from slotfuse.reference.neighbours import less_neighbours
from slotfuse.torch_internals import always_recomputed, in_forward_mode


def normalized_laplacian(adjacency: Tensor) -> Tensor:
    weights = widened(adjacency)
    scale = degree_scale(weights.sum(-1), weights.dtype)
    return as_dtype(_subtracted_from_identity(scale * weights, scale), adjacency.dtype)


@always_recomputed
def graph_laplacian(bits: Tensor, degrees: Tensor, dtype: torch.dtype) -> Tensor:
    scale = degree_scale(degrees, torch.float64 if dtype == torch.float64 else torch.float32)
    rows = unpack(bits, bits.shape[1], scale.dtype).mul_(scale)
    return as_dtype(_subtracted_from_identity(rows, scale), dtype)


def _subtracted_from_identity(rows: Tensor, scale: Tensor) -> Tensor:
    """``I - rows @ diag(scale)``. It overwrites `rows` unless autograd or a tracer needs them."""
    nodes = rows.shape[1]
    if can_read(rows) and not in_forward_mode():
        diagonal = torch.eye(nodes, dtype=rows.dtype, device=rows.device)
        if not rows.requires_grad:
            return torch.addcmul(diagonal, rows, (-scale).mT, out=rows)
    else:
        diagonal = identity(nodes, rows.device).to(rows.dtype)
    return torch.addcmul(diagonal, rows, (-scale).mT)


def laplacian_apply(bits: Tensor, degrees: Tensor, x: Tensor) -> Tensor:
    wide = widened(x)
    return as_dtype(less_neighbours(wide, bits, degree_scale(degrees, wide.dtype)), x.dtype)
