"""`knn` and `knn_graph`: each node's nearest neighbours by cosine."""

import torch
from torch import Tensor

from slotfuse.graph import Graph
from slotfuse.ops.arguments import Arguments
from slotfuse.reference import knn as reference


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
    return reference.knn(features.detach(), k)


def knn_graph(features: Tensor, k: int) -> Graph:
    """The graph that joins two nodes if either is among the other's `knn`."""
    _check("knn_graph", features, k)
    return Graph(*reference.knn_graph(features.detach(), k))


def _check(op: str, features: Tensor, k: int) -> None:
    check = Arguments(op)
    check.tensor("features", features, "B J F")
    check.at_least(1, "F")
    if isinstance(k, bool) or not isinstance(k, (int, torch.SymInt)):
        raise TypeError(f"{op}: k must be an int, got {type(k).__name__}")
    if not 1 <= k < check["J"]:
        raise ValueError(f"{op}: k must be from 1 to J - 1 = {check['J'] - 1}, got {k}")
