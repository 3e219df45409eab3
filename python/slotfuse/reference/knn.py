"""References for `knn` and `knn_graph`."""

import math

import torch
from torch import Tensor

from slotfuse.backend import can_read
from slotfuse.reference import knn_on_host
from slotfuse.reference.graph import by_rows, exact_matmul, from_choices, unit_rows, widened
from slotfuse.reference.on_host import are_moderate
from slotfuse.torch_internals import always_recomputed, in_function_transform


@always_recomputed
def knn(features: Tensor, k: int, metric: str = "cosine", mask: Tensor | None = None) -> Tensor:
    batch, nodes, width = features.shape
    points = widened(features)
    if mask is not None:
        points = points.where(mask[..., None], 0)
    count = k if mask is None else min(k, nodes)
    cost = nodes
    if not (can_read(points) and batch):
        search = _search(points, count, metric, mask)
        cost = nodes if metric == "cosine" else nodes * width
    elif metric == "cosine":
        search = knn_on_host.by_cosine(unit_rows(points), count, mask)
    else:
        points = points if all(are_moderate(points)) else _rescaled(points)
        search = knn_on_host.by_distance(points, count, mask)
    if mask is None:
        return by_rows(search, features, cost)
    index = torch.arange(nodes, device=features.device)

    def among_real_nodes(graphs: slice, rows: slice) -> Tensor:
        best, own = search(graphs, rows), index[rows, None]
        best = best.where(mask[graphs].gather(1, best.flatten(1)).view(best.shape), own)
        best = best.where(mask[graphs, rows, None], own)
        return torch.cat([best, own.expand(best.shape[0], -1, k - count)], -1)

    return by_rows(among_real_nodes, features, cost)


def knn_graph(
    features: Tensor, k: int, metric: str = "cosine", mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    return from_choices(knn(features, k, metric, mask))


def _search(points: Tensor, k: int, metric: str, mask: Tensor | None) -> knn_on_host.Search:
    """A search that reads no value, for GPUs and tracers."""
    points = unit_rows(points) if metric == "cosine" else _rescaled(points)
    columns = points.mT if metric == "cosine" else points.mT.contiguous()
    index = torch.arange(points.shape[1], device=points.device)
    # As in csrc/rules.h, NaN and infinity rank last, before the node itself and padding.
    last = torch.finfo(points.dtype).min

    def search(graphs: slice, rows: slice) -> Tensor:
        if metric == "cosine":
            scores = exact_matmul(points[graphs, rows], columns[graphs])
        else:  # from differences, since a matrix product would cancel far from the origin
            scores = -(points[graphs, rows, :, None] - columns[graphs, None]).square().sum(2)
        scores = scores.nan_to_num(last, last, last)
        own = index[rows]
        scores[:, index[: own.shape[0]], own] = scores.new_full((), -math.inf)
        if mask is not None:
            scores = scores.where(mask[graphs, None], -math.inf)
        return _best(scores, index, k)

    return search


def _rescaled(points: Tensor) -> Tensor:
    """Each graph's points times a power of two, which is `point_scale` in csrc/rules.h."""
    target, most = (480, 1000) if points.dtype == torch.float64 else (48, 120)
    peak = points.abs().nan_to_num(0, 0).amax((1, 2), keepdim=True)
    return points * (target - 1 - peak.log2().floor()).clamp_max(most).exp2()


def _best(scores: Tensor, index: Tensor, k: int) -> Tensor:
    """Where the k highest scores of each row are, the lower index first among equals."""
    # The view below fails under torch.jit.trace, and under the vmap of torch 2.11.
    if scores.dtype == torch.float64 or torch.jit.is_tracing() or in_function_transform():
        return scores.argsort(dim=-1, descending=True, stable=True)[..., :k].contiguous()
    # topk is several times faster than a sort, so give it no ties: turn
    # sign and magnitude into an integer of the same order, and put the index below its last bit.
    raw = scores.view(torch.int32)
    order = raw.sign() * (raw & 0x7FFFFFFF)
    return ((order.long() << 32) - index).topk(k).indices
