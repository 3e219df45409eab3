"""Reference for `rope` and `rms_norm_rope`."""

import torch
from torch import Tensor

from slotfuse.precision import wide_dtype
from slotfuse.reference.norm import rms_norm


def rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None
) -> tuple[Tensor, Tensor]:
    cos, sin = (_phases(table, positions, q.shape[1], wide_dtype(q, k)) for table in (cos, sin))
    return rotate(q, cos, sin), rotate(k, cos, sin)


def rms_norm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor]:
    wide = wide_dtype(q, k, q_weight, k_weight)
    normed = rms_norm(q, q_weight, eps, wide), rms_norm(k, k_weight, eps, wide)
    q_out, k_out = rope(*normed, cos, sin, positions)
    return q_out.to(q.dtype), k_out.to(k.dtype)


def _phases(table: Tensor, positions: Tensor | None, length: int, dtype: torch.dtype) -> Tensor:
    """The row of each token, ``[..., T, 1, D/2]``, and NaN for a position outside the table."""
    table = table.detach()
    if positions is None:
        return table[:length, None].to(dtype)
    nearest = positions.clamp(0, table.shape[0] - 1)
    rows = table[nearest].masked_fill((nearest != positions)[..., None], torch.nan)
    return rows.unsqueeze(-2).to(dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.to(cos.dtype).chunk(2, -1)
    halves = torch.addcmul(first * cos, second, -sin), torch.addcmul(second * cos, first, sin)
    return torch.cat(halves, -1).to(x.dtype)
