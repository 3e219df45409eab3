"""Reads a batch of graphs in PyTorch Geometric's format, for `Graph.from_edge_index`."""

from typing import NamedTuple

import torch
from torch import Tensor

from slotfuse.ops.arguments import INTEGERS, Arguments

MAX_EMPTY_GRAPHS = 65_536  # a `batch` that skips more holds something other than graph numbers
_HIGHEST = torch.iinfo(torch.int64).max


class Edges(NamedTuple):
    sizes: Tensor  # [B], the nodes of each graph
    graphs: Tensor  # [E], the graph of each edge
    ends: Tensor  # [2, E], numbered within that graph


def read_edge_index(
    op: str, edge_index: Tensor, batch: Tensor | None, num_nodes: int | None
) -> Edges:
    """Check the arguments, values included, and number the nodes of each graph from 0."""
    check = Arguments(op)
    check.tensor("edge_index", edge_index, "2 E", dtypes=INTEGERS)
    if num_nodes is not None:
        if isinstance(num_nodes, bool) or not isinstance(num_nodes, int):
            raise TypeError(f"{op}: num_nodes must be an int, got {type(num_nodes).__name__}")
        if num_nodes < 0:
            raise ValueError(f"{op}: num_nodes must be at least 0, got {num_nodes}")
        check.sizes["num_nodes"] = num_nodes
    check.optional("batch", batch, "num_nodes", dtypes=INTEGERS)

    ends = edge_index.long()
    total = check.sizes.get("num_nodes")
    outside = ends < 0 if total is None else (ends < 0) | (ends > min(total - 1, _HIGHEST))
    if (edge := _first(outside.any(0))) is not None:
        expected = "at least 0" if total is None else f"from 0 to num_nodes - 1 = {total - 1}"
        raise ValueError(
            f"{op}: edge_index must be {expected}, but edge {edge} is {ends[:, edge].tolist()}"
        )
    if total is None:
        total = int(ends.max()) + 1 if ends.numel() else 0
    if batch is None:
        return Edges(ends.new_tensor([min(total, _HIGHEST)]), torch.zeros_like(ends[0]), ends)

    batch = batch.long()
    if (node := _first(batch.diff(prepend=batch.new_zeros(1)) < 0)) is not None:
        raise ValueError(
            f"{op}: batch must be ascending and not negative, "
            f"but node {node} has {int(batch[node])}"
        )
    is_first = batch.diff(prepend=batch[:1] - 1) > 0
    if (node := _first(batch - (is_first.cumsum(0) - 1) > MAX_EMPTY_GRAPHS)) is not None:
        raise ValueError(
            f"{op}: batch must number the graphs from 0 and skip at most {MAX_EMPTY_GRAPHS} "
            f"numbers, but node {node} has {int(batch[node])}"
        )
    graphs = batch[ends]
    if (edge := _first(graphs[0] != graphs[1])) is not None:
        raise ValueError(
            f"{op}: edge_index must join nodes of the same graph, but edge {edge} is "
            f"{ends[:, edge].tolist()}, which batch puts in graphs {graphs[:, edge].tolist()}"
        )
    sizes = batch.bincount()
    return Edges(sizes, graphs[0], ends - (sizes.cumsum(0) - sizes)[graphs])


def _first(flags: Tensor) -> int | None:
    return int(flags.nonzero()[0]) if flags.any() else None
