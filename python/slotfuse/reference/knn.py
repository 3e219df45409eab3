"""References for `knn` and `knn_graph`."""

import torch
from torch import Tensor

from slotfuse.precision import wide_dtype
from slotfuse.reference.graph import by_rows, exact_matmul, from_dense, unit_rows

# Both rank below every cosine.
_NAN_SCORE = -2.0
_SELF_SCORE = -3.0


def knn(features: Tensor, k: int) -> Tensor:
    unit = unit_rows(features.to(wide_dtype(features)))
    index = torch.arange(features.shape[1], device=features.device)

    def tile(graphs: slice, rows: slice) -> Tensor:
        scores = exact_matmul(unit[graphs, rows], unit[graphs].mT).nan_to_num(_NAN_SCORE)
        return _best(scores.masked_fill(index[rows, None] == index, _SELF_SCORE), index, k)

    return by_rows(tile, features, features.shape[1])


def knn_graph(features: Tensor, k: int) -> tuple[Tensor, Tensor]:
    batch, nodes, _ = features.shape
    chosen = features.new_zeros((batch, nodes, nodes), dtype=torch.bool)
    return from_dense(chosen.scatter(-1, knn(features, k), True))


def _best(scores: Tensor, index: Tensor, k: int) -> Tensor:
    """Where the k highest scores of each row are, the lower index first among equals."""
    if scores.dtype == torch.float64:
        return scores.argsort(dim=-1, descending=True, stable=True)[..., :k].contiguous()
    # topk is several times faster than a sort but breaks ties as it likes, so give it none: turn
    # sign and magnitude into an integer of the same order, and put the index below its last bit.
    raw = scores.view(torch.int32)
    order = raw.sign() * (raw & 0x7FFFFFFF)
    return ((order.long() << 32) - index).topk(k).indices
