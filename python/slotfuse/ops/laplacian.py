"""The normalised Laplacian, as a dense matrix and as an operator."""

from torch import Tensor

from slotfuse.graph import Graph, graph_arguments
from slotfuse.ops.arguments import Arguments
from slotfuse.reference import laplacian as reference


def normalized_laplacian(adjacency: Tensor) -> Tensor:
    check = Arguments("normalized_laplacian")
    check.tensor("adjacency", adjacency, "B J J")
    return reference.normalized_laplacian(adjacency)


def laplacian_apply(graph: Graph, x: Tensor) -> Tensor:
    graph_arguments("laplacian_apply", graph).tensor("x", x, "B J F")
    return reference.laplacian_apply(graph.bits, graph.degrees, x)
