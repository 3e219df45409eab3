"""`Graph`: a batch of undirected graphs, one bit for each pair of nodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from slotfuse.backend import takes_kernel
from slotfuse.extension import extension_toolkit, launch
from slotfuse.ops.arguments import FLOATS, Arguments
from slotfuse.ops.edge_index import read_edge_index
from slotfuse.ops.kernel_op import holds_data, kernel_op
from slotfuse.reference import graph as reference
from slotfuse.reference.laplacian import graph_laplacian
from slotfuse.torch_internals import in_dispatch_mode

MAX_NODES = 65_536  # the bits of one such graph take 512 MiB
MAX_GIB_FROM_EDGES = 16  # padding can make a short `edge_index` into a batch of any size


@dataclass(frozen=True, eq=False)
class Graph:
    """B undirected graphs of J nodes each, without weights or self-loops.

    `knn_graph`, `from_dense` and `from_edge_index` make one. Smaller graphs are padded to J nodes.

    Attributes:
        bits: int32 ``[B, J, ceil(J / 32)]``; bit ``j % 32`` of word ``j // 32`` in row i is A_ij.
        degrees: int32 ``[B, J]``, the number of bits set in each row.
        mask: boolean ``[B, J]``, true for real nodes. None means all. Padding has no edges.
    """

    bits: Tensor
    degrees: Tensor
    mask: Tensor | None = None

    @staticmethod
    def from_dense(adjacency: Tensor, *, mask: Tensor | None = None) -> "Graph":
        """Join i and j where the boolean ``[B, J, J]`` has either entry, except on the diagonal.

        The entries of nodes that are false in `mask` ``[B, J]`` are ignored.
        """
        check = Arguments("Graph.from_dense")
        check.tensor("adjacency", adjacency, "B J J", dtypes=(torch.bool,))
        check.optional("mask", mask, "B J", dtypes=(torch.bool,))
        check.at_least(1, "J")
        if mask is not None:
            adjacency, mask = adjacency & mask[:, :, None] & mask[:, None], mask.clone()
        if takes_kernel("Graph.from_dense", adjacency, toolkit=extension_toolkit):
            return Graph(*_from_dense(adjacency), mask)
        return Graph(*reference.from_dense(adjacency), mask)

    @staticmethod
    def from_edge_index(
        edge_index: Tensor, batch: Tensor | None = None, *, num_nodes: int | None = None
    ) -> "Graph":
        """The inverse of `edge_index` and `batch`, which are PyTorch Geometric's format.

        An edge may be listed in either direction and more than once, and self-loops are ignored.
        Smaller graphs are padded at the end, and the result has a mask even if none is smaller.
        Checking the indices waits for the device.

        Args:
            edge_index: integers ``[2, E]``, which number the N nodes of all graphs together.
            batch: ascending integers ``[N]``, each node's graph. By default there is one graph.
            num_nodes: N. By default it is the length of `batch`, or else the highest index plus 1.
        """
        op = "Graph.from_edge_index"
        sizes, graphs, ends = read_edge_index(op, edge_index, batch, num_nodes)
        nodes = max(int(sizes.max()) if len(sizes) else 0, 1)
        check_node_count(op, nodes, "keep a larger graph as its edge_index")
        gib = len(sizes) * nodes * reference.word_count(nodes) * 4 / 2**30
        if gib > MAX_GIB_FROM_EDGES:
            raise ValueError(
                f"{op}: the bits must take at most {MAX_GIB_FROM_EDGES} GiB, but batch gives "
                f"{len(sizes)} graphs padded to {nodes} nodes, which take {gib:,.1f} GiB; "
                "put graphs of similar sizes in each batch"
            )
        mask = torch.arange(nodes, device=sizes.device) < sizes[:, None]
        bits, degrees = reference.from_edges(graphs, ends, len(sizes), nodes)
        return Graph(bits, degrees, mask)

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
        degrees = torch.cat([graph.degrees for graph in graphs])
        if all(graph.mask is None for graph in graphs):
            return Graph(bits, degrees)
        return Graph(bits, degrees, torch.cat([graph._real_nodes() for graph in graphs]))

    def __len__(self) -> int:
        return self.bits.shape[0]

    def __getitem__(self, index: int | slice | list[int] | Tensor) -> "Graph":
        """Select along the batch. A single index gives a batch of one."""
        if isinstance(index, tuple):
            raise TypeError("Graph: only the batch can be indexed, got a tuple of indices")
        return self._map(lambda tensor: tensor[index].reshape(-1, *tensor.shape[1:]))

    def __repr__(self) -> str:
        padded = "" if self.mask is None else ", padded"
        return f"Graph(graphs={len(self)}, nodes={self.num_nodes}{padded}, device={self.device})"

    @property
    def num_nodes(self) -> int:
        return self.bits.shape[1]

    @property
    def device(self) -> torch.device:
        return self.bits.device

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Graph":
        """The same graphs on `device`."""
        return self._map(lambda tensor: tensor.to(device=device, non_blocking=non_blocking))

    def edge_counts(self) -> Tensor:
        """int64 ``[B]``: the edges of each graph, which is half the sum of its adjacency."""
        return self.degrees.sum(-1) // 2

    def edge_index(self) -> Tensor:
        """int64 ``[2, E]`` as PyTorch Geometric batches it, with the real nodes numbered in turn.

        So without a mask node i of graph b is ``b * J + i``, and with one it indexes ``x[mask]``.
        Each edge appears in both directions, sorted. Finding E waits for the device.
        """
        graph, row, word = self.bits.nonzero(as_tuple=True)
        words = self.bits[graph, row, word][:, None]
        entry, bit = reference.unpack(words, reference.WORD_BITS, torch.bool).nonzero(as_tuple=True)
        ends = torch.stack([row[entry], word[entry] * reference.WORD_BITS + bit])
        rows = graph[entry] * self.num_nodes + ends
        return rows if self.mask is None else (self.mask.flatten().cumsum(0) - 1)[rows]

    def batch(self) -> Tensor:
        """int64 ``[N]``: the graph of each node of `edge_index`. Finding N waits for the device."""
        return self._real_nodes().nonzero()[:, 0].contiguous()

    def adjacency(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Dense ``[B, J, J]`` of zeros and ones, in a floating `dtype` or bool."""
        _check_dense("Graph.adjacency", self, dtype, (*FLOATS, torch.bool))
        if takes_kernel("Graph.adjacency", self.bits, toolkit=extension_toolkit):
            return _expand("graph_adjacency", self.bits, self.degrees, dtype)
        return reference.unpack(self.bits, self.num_nodes, dtype)

    def laplacian(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Dense ``[B, J, J]``: ``I - D^-1/2 A D^-1/2``, with zeros for padding."""
        _check_dense("Graph.laplacian", self, dtype, FLOATS)
        if takes_kernel("Graph.laplacian", self.bits, toolkit=extension_toolkit):
            dense = _expand("graph_laplacian", self.bits, self.degrees, dtype)
        else:
            dense = graph_laplacian(self.bits, self.degrees, dtype)
        if self.mask is None:
            return dense
        if not torch.compiler.is_compiling() and in_dispatch_mode():
            return dense * self.mask[..., None]  # a selective checkpoint may have kept `dense`
        dense.diagonal(dim1=1, dim2=2).mul_(self.mask)
        return dense

    def _real_nodes(self) -> Tensor:
        return torch.ones_like(self.degrees, dtype=torch.bool) if self.mask is None else self.mask

    def _map(self, function: Callable[[Tensor], Tensor]) -> "Graph":
        mask = None if self.mask is None else function(self.mask)
        return Graph(function(self.bits), function(self.degrees), mask)


torch.export.register_dataclass(Graph, serialized_type_name="slotfuse.Graph")
# Files that version 0.1.0 saved know the class by the second name.
torch.serialization.add_safe_globals([Graph, (Graph, "slotfuse.graph.Graph")])


def graph_arguments(op: str, graph: Graph) -> Arguments:
    """Start checking a call of `op` with its graph, which sets B and J."""
    if not isinstance(graph, Graph):
        raise TypeError(
            f"{op}: graph must be a Graph, got {type(graph).__name__}; "
            "make one with knn_graph, Graph.from_dense or Graph.from_edge_index"
        )
    check = Arguments(op)
    check.tensor("graph.degrees", graph.degrees, "B J", dtypes=(torch.int32,))
    check.sizes["W"] = reference.word_count(check["J"])
    check.tensor("graph.bits", graph.bits, "B J W", dtypes=(torch.int32,))
    check.optional("graph.mask", graph.mask, "B J", dtypes=(torch.bool,))
    return check


def check_node_count(
    op: str, nodes: int, advice: str = "slotfuse.knn finds the neighbours of any number of nodes"
) -> None:
    """Refuse to make a `Graph` whose bits would take too much memory."""
    if nodes > MAX_NODES:
        raise ValueError(
            f"{op}: a Graph takes a bit for each pair of nodes, so J must be at most {MAX_NODES}, "
            f"got {nodes}; {advice}"
        )


def without_padding(graph: Graph, x: Tensor) -> Tensor:
    """``x [B, J, F]`` with zeros for padding, which may hold NaN and gets no gradient."""
    return x if graph.mask is None else x.where(graph.mask[..., None], 0)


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
