"""`knn` and `knn_graph`: each node's nearest neighbours by cosine."""

import torch
from torch import Tensor

from slotfuse.backend import takes_kernel
from slotfuse.extension import cuda_toolkit, launch
from slotfuse.ops.arguments import Arguments
from slotfuse.ops.graph import Graph, new_graph_tensors
from slotfuse.ops.kernel_op import holds_data, kernel_op
from slotfuse.precision import wide_dtype
from slotfuse.reference import knn as reference

MAX_NEIGHBOURS = 128


def knn(features: Tensor, k: int) -> Tensor:
    """The k other nodes with the highest cosine to each node, nearest first.

    Ties go to the lower index, a row of zeros has cosine 0 to everything, and NaN ranks last.
    Cosines are float32 or wider, also under autocast.

    Args:
        features: ``[B, J, F]``.
        k: from 1 to J - 1.

    Returns:
        int64 ``[B, J, k]``.
    """
    _check("knn", features, k)
    if takes_knn_kernel("knn", features, k):
        return _knn(features.detach(), k)
    return reference.knn(features.detach(), k)


def knn_graph(features: Tensor, k: int) -> Graph:
    """The graph that joins two nodes if either is among the other's `knn`."""
    _check("knn_graph", features, k)
    if takes_knn_kernel("knn_graph", features, k):
        return Graph(*_knn_graph(features.detach(), k))
    return Graph(*reference.knn_graph(features.detach(), k))


def _check(op: str, features: Tensor, k: int) -> None:
    check = Arguments(op)
    check.tensor("features", features, "B J F")
    check_neighbours(check, k)


def check_neighbours(check: Arguments, k: int) -> None:
    """Check that J nodes of F features can each choose `k` others."""
    check.at_least(1, "F")
    if isinstance(k, bool) or not isinstance(k, (int, torch.SymInt)):
        raise TypeError(f"{check.op}: k must be an int, got {type(k).__name__}")
    if not 1 <= k < check["J"]:
        raise ValueError(f"{check.op}: k must be from 1 to J - 1 = {check['J'] - 1}, got {k}")


def takes_knn_kernel(op: str, features: Tensor, k: int) -> bool:
    limit = f"the kernel takes k up to {MAX_NEIGHBOURS}" if k > MAX_NEIGHBOURS else None
    return takes_kernel(op, features, toolkit=cuda_toolkit, limit=limit)


def unit_workspace(features: Tensor) -> Tensor:
    """Where the kernel keeps the unit vectors."""
    batch, nodes, width = features.shape
    return features.new_empty((batch, width, (nodes + 3) // 4 * 4), dtype=wide_dtype(features))


@kernel_op("knn")
def _knn(features: Tensor, k: int) -> Tensor:
    indices = features.new_empty((*features.shape[:2], k), dtype=torch.int64)
    if holds_data(indices):
        launch("knn", features, unit_workspace(features), indices)
    return indices


@kernel_op("knn_graph")
def _knn_graph(features: Tensor, k: int) -> tuple[Tensor, Tensor]:
    bits, degrees = new_graph_tensors(features)
    if holds_data(bits):
        launch("knn_graph", features, k, unit_workspace(features), bits, degrees)
    return bits, degrees
