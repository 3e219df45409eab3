"""The search behind the reference for `knn`, where Python can read the points.

PyTorch scores the pairs, and NumPy ranks them. Its vectorised sort is several times faster than
`topk`, even with each index packed beside its score, which settles ties at no further cost.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from slotfuse.reference.graph import part
from slotfuse.reference.on_host import array_of, distances, product

Search = Callable[[slice, slice], Tensor]
"""From a tile's graphs and rows to the indices of their nearest nodes, nearest first."""

_BLOCK = 16  # nodes
_WORTH_A_PRODUCT = 2048  # coordinates in a graph


def by_cosine(unit: Tensor, k: int, mask: Tensor | None) -> Search:
    return _among_all(product, unit, _in_whole_blocks(unit).mT, k, mask)


def by_distance(points: Tensor, k: int, mask: Tensor | None) -> Search:
    among_all = _among_all(_closeness, points, _in_whole_blocks(points), k, mask)
    _, nodes, width = points.shape
    count = k + 4 + k // 8 + width // 64  # later ranks lie closer, and a long product rounds more
    if nodes * width < _WORTH_A_PRODUCT or nodes < 2 * count:
        return among_all
    return _among_candidates(points, k, count, mask, among_all)


def _closeness(a: Tensor, b: Tensor) -> Tensor:
    return distances(a, b).neg_()


def _among_all(
    score: Callable[..., Tensor], points: Tensor, others: Tensor, k: int, mask: Tensor | None
) -> Search:
    all_finite = math.isfinite(points.sum().item())

    def search(graphs: slice, rows: slice) -> Tensor:
        scores = score(part(points, graphs, rows), part(others, graphs)).numpy()
        # As in csrc/rules.h, NaN and infinity rank last, before the node itself and padding.
        if not all_finite:
            np.fmax(scores, np.finfo(scores.dtype).min, out=scores)
        _rule_out(scores, points.shape[1], mask, graphs, rows)
        return torch.from_numpy(_best(_ranked, scores, k))

    return search


def _among_candidates(
    points: Tensor, k: int, count: int, mask: Tensor | None, among_all: Search
) -> Search:
    """What `among_all` finds, from the distances to `count` nodes that a matrix product proposes.

    The product is quick but cancels, so a tile where it may have missed a node takes `among_all`.
    """
    batch, nodes, width = points.shape
    if mask is None:
        centred = points - points.mean(1, keepdim=True)
    else:
        real = mask[..., None]
        centre = points.sum(1, keepdim=True) / real.sum(1, keepdim=True)
        centred = (points - centre).where(real, 0)
    squares = centred.square().sum(-1, keepdim=True)
    limits, ones = torch.finfo(points.dtype), torch.ones_like(squares)
    # The product is ``-|x_i - x_j|^2 - margin``, and rounding moves it by under half the margin.
    margin = 16 * (width + 3) * (limits.eps * squares.amax(1, keepdim=True) + limits.tiny)
    left = torch.cat([centred, ones, squares + margin], -1)
    right = _in_whole_blocks(torch.cat([2 * centred, -squares, -ones], -1)).mT
    margins, first_nodes = margin.numpy()[:, 0], np.arange(batch)[:, None, None] * nodes
    # `_roughly_ranked` cuts digits off in rows of at most so many scores, on both sides of a gap.
    leeway = 1 + 4 * limits.eps * max(nodes // _BLOCK + 1, 2 * count * _BLOCK)
    listed = points.reshape(-1, width)

    def search(graphs: slice, rows: slice) -> Tensor:
        if not np.isfinite(margins[graphs]).all():
            return among_all(graphs, rows)
        rough = product(part(left, graphs, rows), part(right, graphs)).numpy()
        _rule_out(rough, nodes, mask, graphs, rows)
        candidates = _best(_roughly_ranked, rough, count)
        gap = _take(rough, candidates[..., [k - 1, -1]])
        if (gap[..., 0] * leeway - margins[graphs] < gap[..., 1]).any():
            return among_all(graphs, rows)
        candidates.sort()
        found = torch.embedding(listed, torch.from_numpy(candidates + first_nodes[graphs]))
        scores = _closeness(points[graphs, rows, None], found).numpy()[:, :, 0]
        if mask is not None:  # a graph may then have too few nodes to fill the list
            scores[_take(rough, candidates) == -np.inf] = -np.inf
        return torch.from_numpy(_take(candidates, _ranked(scores, k)))

    return search


def _in_whole_blocks(points: Tensor) -> Tensor:
    """Zeros after the last node, up to a multiple of `_BLOCK` nodes.

    A CPU's matrix product rounds left-over columns in another way, so equal nodes would not tie.
    """
    missing = -points.shape[1] % _BLOCK
    return torch.nn.functional.pad(points, (0, 0, 0, missing)) if missing else points


def _rule_out(
    scores: np.ndarray, nodes: int, mask: Tensor | None, graphs: slice, rows: slice
) -> None:
    """Give the node itself and all padding a score of minus infinity."""
    columns = scores.shape[2]
    scores.reshape(len(scores), -1)[:, rows.start or 0 :: columns + 1] = -np.inf
    if nodes < columns:
        scores[..., nodes:] = -np.inf
    if mask is not None:
        np.copyto(scores[..., :nodes], -np.inf, where=~array_of(mask)[graphs, None])


def _best(rank: Callable[[np.ndarray, int], np.ndarray], scores: np.ndarray, k: int) -> np.ndarray:
    """``rank(scores, k)``. In a long row, only the k blocks with the best scores are searched."""
    if scores.shape[-1] < 2 * k * _BLOCK:
        return rank(scores, k)
    blocks = rank(torch.max_pool1d(torch.from_numpy(scores), _BLOCK).numpy(), k)
    blocks.sort()
    members = _take(scores.reshape(*blocks.shape[:2], -1, _BLOCK), blocks)
    places = rank(members.reshape(*blocks.shape[:2], -1), k)
    return _take(blocks, places // _BLOCK) * _BLOCK + (places & _BLOCK - 1)


def _roughly_ranked(scores: np.ndarray, k: int) -> np.ndarray:
    """`_ranked` for negative scores, in a third of the time. Indices replace their last digits."""
    columns = scores.shape[-1]
    low_bits = (1 << columns.bit_length()) - 1
    keys = _as_integers(scores) & ~low_bits
    keys |= np.arange(columns, dtype=keys.dtype)
    keys.sort()
    return np.bitwise_and(keys[..., :k], low_bits, dtype=np.int64)


def _ranked(scores: np.ndarray, k: int) -> np.ndarray:
    """Where the k highest scores of each row are, the lower index first among equals."""
    columns, is_wide = scores.shape[-1], scores.itemsize == 8
    low_bits = (1 << columns.bit_length()) - 1
    # Sign and magnitude become an integer of the opposite order, with the index in its low bits.
    raw = _as_integers(scores)
    keys = raw & (1 << 8 * scores.itemsize - 1) - 1
    keys *= np.sign(raw)
    keys = -keys & ~low_bits if is_wide else np.multiply(keys, -(2**32), dtype=np.int64)
    keys |= np.arange(columns)
    keys.sort()
    best = keys[..., :k] & low_bits
    if is_wide:  # the index took the place of the last digits, which a near tie needs
        near = (np.diff(keys[..., : k + 1] | low_bits) == 0).any(-1)
        best[near] = np.argsort(-scores[near], kind="stable")[:, :k]
    return best


def _as_integers(scores: np.ndarray) -> np.ndarray:
    return scores.view(np.int64 if scores.itemsize == 8 else np.int32)


def _take(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    """``values[b, i, places[b, i]]``, several times faster than `np.take_along_axis`."""
    batch, rows, columns, *rest = values.shape
    starts = np.arange(batch * rows).reshape(batch, rows, 1) * columns
    return values.reshape(-1, *rest).take(places + starts, 0)
