"""`knn` and `knn_graph`: each node's nearest neighbours, by cosine or by distance."""

from typing import Literal, get_args

import torch
from torch import Tensor

from slotfuse import extension
from slotfuse.backend import takes_kernel
from slotfuse.extension import extension_toolkit, launch, workspace_size
from slotfuse.ops.arguments import Arguments
from slotfuse.ops.graph import Graph, check_node_count, new_graph_tensors
from slotfuse.ops.kernel_op import holds_data, kernel_op
from slotfuse.precision import wide_dtype
from slotfuse.reference import knn as reference

MAX_NEIGHBOURS = 128  # of the CUDA kernel

Metric = Literal["cosine", "euclidean"]
METRICS = get_args(Metric)  # in the order of Metric in csrc/api.h


def knn(
    features: Tensor, k: int, *, metric: Metric = "cosine", mask: Tensor | None = None
) -> Tensor:
    """The k other nodes that are nearest to each node, nearest first.

    Ties go to the lower index, a row of zeros has cosine 0 to everything, and NaN ranks last.
    The arithmetic is float32 or wider, also under autocast.

    Args:
        features: ``[B, J, F]``.
        k: from 1 to J - 1. With a `mask` it may be larger.
        metric: ``"cosine"`` for the highest cosine, or ``"euclidean"`` for the least distance.
        mask: boolean ``[B, J]``, true for real nodes. Padding is nobody's neighbour and has none.

    Returns:
        int64 ``[B, J, k]``. A rank for which a node has no neighbour holds the node's own index.
    """
    _check("knn", features, k, metric, mask)
    if takes_knn_kernel("knn", features, k):
        return _knn(features.detach(), mask, METRICS.index(metric), k)
    return reference.knn(features.detach(), k, metric, mask)


def knn_graph(
    features: Tensor, k: int, *, metric: Metric = "cosine", mask: Tensor | None = None
) -> Graph:
    """The graph that joins two nodes if either is among the other's `knn`.

    It keeps a copy of `mask`. Where k or fewer nodes are real, it joins them all.
    """
    _check("knn_graph", features, k, metric, mask)
    check_node_count("knn_graph", features.shape[1])
    if mask is not None:
        k = min(k, features.shape[1])
    if takes_knn_kernel("knn_graph", features, k):
        bits, degrees = _knn_graph(features.detach(), mask, METRICS.index(metric), k)
    else:
        bits, degrees = reference.knn_graph(features.detach(), k, metric, mask)
    return Graph(bits, degrees, None if mask is None else mask.clone())


def _check(op: str, features: Tensor, k: int, metric: str, mask: Tensor | None) -> None:
    check = Arguments(op)
    check.tensor("features", features, "B J F")
    check.optional("mask", mask, "B J", dtypes=(torch.bool,))
    if metric not in METRICS:
        raise ValueError(f"{op}: metric must be 'cosine' or 'euclidean', got {metric!r}")
    check_neighbours(check, k, padded=mask is not None)


def check_neighbours(check: Arguments, k: int, padded: bool = False) -> None:
    """Check that J nodes of F features can each choose `k` others.

    A `padded` batch may have too few, since J is then only the size of its largest graph.
    """
    check.at_least(1, "F", "J")
    if isinstance(k, bool) or not isinstance(k, (int, torch.SymInt)):
        raise TypeError(f"{check.op}: k must be an int, got {type(k).__name__}")
    if k < 1 or (k >= check["J"] and not padded):
        expected = "at least 1" if padded else f"from 1 to J - 1 = {check['J'] - 1}"
        raise ValueError(f"{check.op}: k must be {expected}, got {k}")


def takes_knn_kernel(op: str, features: Tensor, k: int) -> bool:
    too_many = not extension.takes_cpu_kernels(features.device) and k > MAX_NEIGHBOURS
    limit = f"the kernel takes k up to {MAX_NEIGHBOURS}" if too_many else None
    return takes_kernel(op, features, toolkit=extension_toolkit, limit=limit)


def unit_workspace(features: Tensor) -> Tensor:
    """Where the kernel keeps the unit vectors, or the scaled points."""
    batch, nodes, width = features.shape
    columns = workspace_size("knn_columns", features.device, nodes)
    return features.new_empty((batch, width, columns), dtype=wide_dtype(features))


@kernel_op("knn")
def _knn(features: Tensor, mask: Tensor | None, metric: int, k: int) -> Tensor:
    indices = features.new_empty((*features.shape[:2], k), dtype=torch.int64)
    if holds_data(indices):
        launch("knn", features, mask, metric, unit_workspace(features), indices)
    return indices


@kernel_op("knn_graph")
def _knn_graph(features: Tensor, mask: Tensor | None, metric: int, k: int) -> tuple[Tensor, Tensor]:
    bits, degrees = new_graph_tensors(features)
    if holds_data(bits):
        launch("knn_graph", features, mask, metric, k, unit_workspace(features), bits, degrees)
    return bits, degrees
