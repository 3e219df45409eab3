"""`algebraic_connectivity`: how hard a graph is to cut in two."""

from torch import Tensor

from slotfuse.graph import Graph, graph_arguments
from slotfuse.reference import connectivity as reference


def algebraic_connectivity(graph: Graph) -> Tensor:
    graph_arguments("algebraic_connectivity", graph).at_least(2, "J")
    return reference.algebraic_connectivity(graph.bits, graph.degrees)
