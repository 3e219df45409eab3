"""References for `knn` and `knn_graph`."""

import math

import torch
from torch import Tensor

from slotfuse.backend import can_read
from slotfuse.precision import wide_dtype
from slotfuse.reference.graph import by_rows, exact_matmul, from_choices, unit_rows
from slotfuse.torch_internals import in_function_transform

_BLOCK = 16


def knn(features: Tensor, k: int, metric: str = "cosine", mask: Tensor | None = None) -> Tensor:
    nodes, width = features.shape[1:]
    points = features.to(wide_dtype(features))
    if mask is not None:
        points = points.where(mask[..., None], 0)
    by_cosine = metric == "cosine"
    points = unit_rows(points) if by_cosine else _rescaled(points)
    columns = _in_whole_blocks(points).mT if by_cosine else points.mT.contiguous()
    # As in csrc/rules.h, NaN and infinity rank last, before the node itself and padding.
    last = torch.finfo(points.dtype).min
    all_finite = can_read(points) and math.isfinite(points.sum())
    index = torch.arange(nodes, device=features.device)

    def tile(graphs: slice, rows: slice) -> Tensor:
        if by_cosine:
            scores = exact_matmul(points[graphs, rows], columns[graphs])[..., :nodes]
        else:
            scores = _minus_squared_distances(points[graphs, rows], columns[graphs])
        if not all_finite:
            scores = scores.nan_to_num(last, last, last)
        own = index[rows, None]
        scores[:, index[: own.shape[0]], own[:, 0]] = scores.new_full((), -math.inf)
        if mask is None:
            return _best(scores, index, k)
        best = _best(scores.where(mask[graphs, None], -math.inf), index, min(k, nodes))
        best = best.where(mask[graphs].gather(1, best.flatten(1)).view(best.shape), own)
        best = best.where(mask[graphs, rows, None], own)
        return torch.cat([best, own.expand(best.shape[0], -1, k - best.shape[2])], -1)

    return by_rows(tile, features, nodes if by_cosine or can_read(points) else nodes * width)


def knn_graph(
    features: Tensor, k: int, metric: str = "cosine", mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    return from_choices(knn(features, k, metric, mask))


def _in_whole_blocks(points: Tensor) -> Tensor:
    """Zeros after the last node, up to a multiple of `_BLOCK` nodes.

    A CPU's matrix product rounds left-over columns in another way, so equal nodes would not tie.
    """
    if not can_read(points) or points.shape[1] % _BLOCK == 0:
        return points
    return torch.nn.functional.pad(points, (0, 0, 0, -points.shape[1] % _BLOCK))


def _minus_squared_distances(own: Tensor, columns: Tensor) -> Tensor:
    """From differences, since a matrix product would cancel far from the origin."""
    if not can_read(own):
        return -(own[..., None] - columns[:, None]).square().sum(2)
    # On a CPU, a feature at a time stays in the cache.
    scores = own.new_zeros((*own.shape[:2], columns.shape[2]))
    difference = torch.empty_like(scores)
    for mine, theirs in zip(own.split(1, 2), columns.split(1, 1), strict=True):
        torch.sub(mine, theirs, out=difference)
        scores.addcmul_(difference, difference, value=-1)
    return scores


def _rescaled(points: Tensor) -> Tensor:
    """Each graph's points times a power of two, which is `point_scale` in csrc/rules.h."""
    target, most = (480, 1000) if points.dtype == torch.float64 else (48, 120)
    peak = points.abs().nan_to_num(0, 0).amax((1, 2), keepdim=True)
    return points * (target - 1 - peak.log2().floor()).clamp_max(most).exp2()


def _best(scores: Tensor, index: Tensor, k: int) -> Tensor:
    """Where the k highest scores of each row are, the lower index first among equals."""
    if not can_read(scores) or k == scores.shape[-1]:
        return _best_among_ties(scores, index, k)
    # topk breaks ties as it likes, but few rows have any, and here it is free to look.
    values, best = _topk(scores, index, k + 1)
    tied = (values[..., 1:] == values[..., :-1]).any(-1)
    best = best[..., :k].contiguous()
    if tied.any():
        best[tied] = _best_among_ties(scores[tied], index, k)
    return best


def _topk(scores: Tensor, index: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """``scores.topk(k)``. A long row is dealt into groups, and only the k best groups searched."""
    nodes = scores.shape[-1]
    size = math.isqrt(nodes // k + 1)
    if size < 4:
        return scores.topk(k)
    groups = nodes // size
    dealt = groups * size
    maxima = scores[..., :dealt].unflatten(-1, (size, groups)).amax(-2)
    best_groups = maxima.topk(k, sorted=False).indices
    members = (best_groups[..., None, :] + index[:dealt:groups, None]).flatten(-2)
    if dealt < nodes:
        members = torch.cat([members, index[dealt:].expand(*members.shape[:-1], -1)], -1)
    values, places = scores.gather(-1, members).topk(k)
    return values, members.gather(-1, places)


def _best_among_ties(scores: Tensor, index: Tensor, k: int) -> Tensor:
    # The view below fails under torch.jit.trace, and under the vmap of torch 2.11.
    if scores.dtype == torch.float64 or torch.jit.is_tracing() or in_function_transform():
        return scores.argsort(dim=-1, descending=True, stable=True)[..., :k].contiguous()
    # topk is several times faster than a sort, so give it no ties: turn
    # sign and magnitude into an integer of the same order, and put the index below its last bit.
    raw = scores.view(torch.int32)
    order = raw.sign() * (raw & 0x7FFFFFFF)
    return ((order.long() << 32) - index).topk(k).indices
