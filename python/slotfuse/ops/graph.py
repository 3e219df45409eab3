"""`Graph`: a batch of undirected graphs, one bit for each pair of nodes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from slotfuse.backend import takes_kernel
from slotfuse.extension import cuda_toolkit, launch
from slotfuse.ops.arguments import FLOATS, Arguments
from slotfuse.ops.kernel_op import holds_data, kernel_op
from slotfuse.reference import graph as reference
from slotfuse.reference.laplacian import normalized_laplacian


@dataclass(frozen=True, eq=False)
class Graph:
    """B undirected graphs of J nodes each, without weights or self-loops.

    `knn_graph` and `from_dense` make one.

    Attributes:
        bits: int32 ``[B, J, ceil(J / 32)]``; bit ``j % 32`` of word ``j // 32`` in row i is A_ij.
        degrees: int32 ``[B, J]``, the number of bits set in each row.
    """

    bits: Tensor
    degrees: Tensor

    @staticmethod
    def from_dense(adjacency: Tensor) -> "Graph":
        """Join i and j where the boolean ``[B, J, J]`` has either entry, except on the diagonal."""
        check = Arguments("Graph.from_dense")
        check.tensor("adjacency", adjacency, "B J J", dtypes=(torch.bool,))
        check.at_least(1, "J")
        if takes_kernel("Graph.from_dense", adjacency, toolkit=cuda_toolkit):
            return Graph(*_from_dense(adjacency))
        return Graph(*reference.from_dense(adjacency))

    @staticmethod
    def cat(graphs: Sequence["Graph"]) -> "Graph":
        """Concatenate batches that have the same number of nodes."""
        if len(graphs) == 0:
            raise ValueError("Graph.cat: graphs must hold at least one Graph, got none")
        for graph in graphs:
            if graph_arguments("Graph.cat", graph)["J"] != graphs[0].num_nodes:
                raise ValueError(
                    f"Graph.cat: graphs must all have {graphs[0].num_nodes} nodes like the first, "
                    f"got {graph.num_nodes}"
                )
        bits = torch.cat([graph.bits for graph in graphs])
        return Graph(bits, torch.cat([graph.degrees for graph in graphs]))

    def __len__(self) -> int:
        return self.bits.shape[0]

    def __getitem__(self, index: int | slice | list[int] | Tensor) -> "Graph":
        """Select along the batch. A single index gives a batch of one."""
        if isinstance(index, tuple):
            raise TypeError("Graph: only the batch can be indexed, got a tuple of indices")
        bits = self.bits[index].reshape(-1, *self.bits.shape[1:])
        return Graph(bits, self.degrees[index].reshape(-1, self.num_nodes))

    def __repr__(self) -> str:
        return f"Graph(graphs={len(self)}, nodes={self.num_nodes}, device={self.device})"

    @property
    def num_nodes(self) -> int:
        return self.bits.shape[1]

    @property
    def device(self) -> torch.device:
        return self.bits.device

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Graph":
        """The same graphs on `device`."""
        bits = self.bits.to(device=device, non_blocking=non_blocking)
        return Graph(bits, self.degrees.to(device=device, non_blocking=non_blocking))

    def edge_counts(self) -> Tensor:
        """int64 ``[B]``: the edges of each graph, which is half the sum of its adjacency."""
        return self.degrees.sum(-1) // 2

    def edge_index(self) -> Tensor:
        """int64 ``[2, E]`` as PyTorch Geometric batches it: node i of graph b is ``b * J + i``.

        Each edge appears in both directions, sorted. Finding E waits for the device.
        """
        graph, row, word = self.bits.nonzero(as_tuple=True)
        words = self.bits[graph, row, word][:, None]
        entry, bit = reference.unpack(words, reference.WORD_BITS, torch.bool).nonzero(as_tuple=True)
        ends = torch.stack([row[entry], word[entry] * reference.WORD_BITS + bit])
        return graph[entry] * self.num_nodes + ends

    def adjacency(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Dense ``[B, J, J]`` of zeros and ones, in a floating `dtype` or bool."""
        _check_dense("Graph.adjacency", self, dtype, (*FLOATS, torch.bool))
        if takes_kernel("Graph.adjacency", self.bits, toolkit=cuda_toolkit):
            return _expand("graph_adjacency", self.bits, self.degrees, dtype)
        return reference.unpack(self.bits, self.num_nodes, dtype)

    def laplacian(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Dense ``[B, J, J]``: ``I - D^-1/2 A D^-1/2``."""
        _check_dense("Graph.laplacian", self, dtype, FLOATS)
        if takes_kernel("Graph.laplacian", self.bits, toolkit=cuda_toolkit):
            return _expand("graph_laplacian", self.bits, self.degrees, dtype)
        return normalized_laplacian(reference.unpack(self.bits, self.num_nodes, dtype))


torch.export.register_dataclass(Graph, serialized_type_name="slotfuse.Graph")
# Files that version 0.1.0 saved know the class by the second name.
torch.serialization.add_safe_globals([Graph, (Graph, "slotfuse.graph.Graph")])


def graph_arguments(op: str, graph: Graph) -> Arguments:
    """Start checking a call of `op` with its graph, which sets B and J."""
    if not isinstance(graph, Graph):
        raise TypeError(
            f"{op}: graph must be a Graph, got {type(graph).__name__}; "
            "make one with knn_graph or Graph.from_dense"
        )
    check = Arguments(op)
    check.tensor("graph.degrees", graph.degrees, "B J", dtypes=(torch.int32,))
    check.sizes["W"] = reference.word_count(check["J"])
    check.tensor("graph.bits", graph.bits, "B J W", dtypes=(torch.int32,))
    return check


def new_graph_tensors(like: Tensor) -> tuple[Tensor, Tensor]:
    """Uninitialised bits and degrees for the nodes of ``like [B, J, ...]``."""
    batch, nodes = like.shape[:2]
    bits = like.new_empty((batch, nodes, reference.word_count(nodes)), dtype=torch.int32)
    return bits, bits.new_empty((batch, nodes))


def _check_dense(
    op: str, graph: Graph, dtype: torch.dtype, dtypes: tuple[torch.dtype, ...]
) -> None:
    graph_arguments(op, graph)
    if dtype not in dtypes:
        expected = " or ".join([str(each) for each in dtypes])
        raise TypeError(f"{op}: dtype must be {expected}, got {dtype}")


@kernel_op("graph_from_dense")
def _from_dense(adjacency: Tensor) -> tuple[Tensor, Tensor]:
    bits, degrees = new_graph_tensors(adjacency)
    if holds_data(bits):
        launch("graph_from_dense", adjacency, bits, degrees)
    return bits, degrees


@kernel_op("graph_to_dense")
def _expand(kernel: str, bits: Tensor, degrees: Tensor, dtype: torch.dtype) -> Tensor:
    batch, nodes = degrees.shape
    dense = bits.new_empty((batch, nodes, nodes), dtype=dtype)
    if holds_data(dense):
        launch(kernel, bits, degrees, dense)
    return dense
