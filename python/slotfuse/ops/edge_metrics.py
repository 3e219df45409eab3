"""`total_variation` and `synchrony`: means over the edges of a graph."""

from torch import Tensor

from slotfuse.graph import Graph, graph_arguments
from slotfuse.reference import edge_metrics as reference


def total_variation(graph: Graph, x: Tensor) -> Tensor:
    graph_arguments("total_variation", graph).tensor("x", x, "B J F")
    return reference.total_variation(graph.bits, graph.degrees, x)


def synchrony(graph: Graph, x: Tensor) -> Tensor:
    graph_arguments("synchrony", graph).tensor("x", x, "B J F")
    return reference.synchrony(graph.bits, graph.degrees, x)
