"""Distances, neighbours and spectra of a field's nodes."""

import torch
from torch import Tensor

from slotfuse.ops.arguments import INTEGERS, Arguments
from slotfuse.ops.edge_metrics import total_variation
from slotfuse.ops.graph import Graph
from slotfuse.ops.knn import knn
from slotfuse.ops.laplacian import normalized_laplacian
from slotfuse.precision import wide_dtype, without_autocast
from slotfuse.reference.graph import DEGREE_EPS, NORM_EPS, exact_matmul, identity, unit_rows

Adjacency = Tensor | Graph
"""Dense ``[B, J, J]`` with any weights, or the compact form that the kernels take."""


def pairwise_cosine(x: Tensor, y: Tensor | None = None, eps: float = NORM_EPS) -> Tensor:
    """``[B, N, D]`` and ``[B, M, D]`` (by default `x` again) to the cosines ``[B, N, M]``."""
    unit = unit_rows(x, eps)
    return unit @ (unit if y is None else unit_rows(y, eps)).mT


def knn_indices(x: Tensor, K: int) -> Tensor:
    """`slotfuse.knn` under the authors' name."""
    return knn(x, K)


def build_adjacency(indices: Tensor, J: int) -> Tensor:
    """Neighbours ``[B, J, K]`` to a symmetric float32 ``[B, J, J]`` with a zero diagonal."""
    Arguments("build_adjacency").tensor("indices", indices, f"B {J} K", dtypes=INTEGERS)
    chosen = indices.new_zeros((indices.shape[0], J, J), dtype=torch.bool)
    return Graph.from_dense(chosen.scatter(-1, indices.long(), True)).adjacency()


def normalized_graph_laplacian(A: Tensor, eps: float = DEGREE_EPS) -> Tensor:
    """``I - D^-1/2 A D^-1/2``, where D holds the row sums of `A` plus `eps`."""
    if eps == DEGREE_EPS:
        return normalized_laplacian(A)
    Arguments("normalized_graph_laplacian").tensor("A", A, "B J J")
    scale = (A.sum(-1, keepdim=True) + eps).rsqrt()
    return identity(A.shape[-1], A.device).to(A.dtype) - scale * A * scale.mT


def sym_spd_from_cholesky(L_tri: Tensor, eps: float = 1e-4) -> Tensor:
    """``L L^T + eps I`` for ``[B, k, k]``, in float32 or wider, since bfloat16 would lose `eps`."""
    factor = L_tri.to(wide_dtype(L_tri))
    metric = exact_matmul(factor, factor.mT)
    metric.diagonal(dim1=-2, dim2=-1).add_(eps)
    return metric


def batched_geodesic_sq(x: Tensor, y: Tensor, g: Tensor) -> Tensor:
    """``(x_i - y_j)^T g (x_i - y_j)`` as ``[B, N, M]``, in float32 or wider.

    `x` is ``[B, N, k]``, `y` ``[B, M, k]`` and `g` ``[B, k, k]``. No ``[B, N, M, k]`` is built.
    """
    check = Arguments("batched_geodesic_sq")
    check.tensor("x", x, "B N k")
    check.tensor("y", y, "B M k")
    check.tensor("g", g, "B k k")
    wide = wide_dtype(x, y, g)
    # The expanded square cancels far from the origin, so move the origin into the cloud.
    centre = x.detach().mean(1, keepdim=True, dtype=wide)
    x, y, g = x - centre, y - centre, g.to(wide)
    metric = (g + g.mT) / 2
    with without_autocast(x):
        lowered = x @ metric
        lengths = (lowered * x).sum(-1)[:, :, None] + (y @ metric * y).sum(-1)[:, None]
        return torch.baddbmm(lengths, lowered, y.mT, alpha=-2).clamp_min(0)


def safe_eigvalsh(L: Tensor, k_smallest: int = 3) -> Tensor:
    """The lowest eigenvalues of a symmetric ``[B, J, J]``, ascending; all J if that is fewer.

    This is PyTorch's dense solver, which waits for the device.
    """
    matrix = L.to(wide_dtype(L))
    try:
        eigenvalues = torch.linalg.eigvalsh(matrix)
    except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
        eigenvalues = torch.linalg.eigvalsh(matrix + 1e-4 * identity(L.shape[-1], L.device))
    return eigenvalues[..., :k_smallest]


def total_weight(adjacency: Adjacency) -> Tensor:
    """``sum_ij A_ij`` as ``[B]``."""
    if isinstance(adjacency, Graph):
        return adjacency.degrees.sum(-1)
    return adjacency.sum((1, 2), dtype=wide_dtype(adjacency))


def edge_mean(pair_values: Tensor, adjacency: Tensor) -> Tensor:
    """The mean ``[B]`` of ``[B, J, J]`` under dense weights, counting their sum as at least 1."""
    return (pair_values * adjacency).sum((1, 2)) / total_weight(adjacency).clamp_min(1)


def mean_edge_length(field: Tensor, adjacency: Adjacency) -> Tensor:
    """`slotfuse.total_variation`, also for dense weights. Coincident nodes get no gradient."""
    if isinstance(adjacency, Graph):
        return total_variation(adjacency, field)
    field = field.to(wide_dtype(field))
    lengths = torch.cdist(field, field, compute_mode="donot_use_mm_for_euclid_dist")
    return edge_mean(lengths, adjacency)


def check_field(op: str, field: Tensor, adjacency: Adjacency) -> None:
    """Check that a field and its dense adjacency fit. The graph ops check a `Graph` themselves."""
    if not isinstance(adjacency, Graph):
        check = Arguments(op)
        check.tensor("F_t", field, "B J k")
        check.tensor("A", adjacency, "B J J", "1 J J")
