"""Reference for `rope` and `rms_norm_rope`."""

import torch
from torch import Tensor

from slotfuse.precision import wide_dtype
from slotfuse.reference.norm import rms_norm


def rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None, interleaved: bool
) -> tuple[Tensor, Tensor]:
    cos, sin = (_phases(table, positions, q.shape[1], wide_dtype(q, k)) for table in (cos, sin))
    return rotate(q, cos, sin, interleaved=interleaved), rotate(
        k, cos, sin, interleaved=interleaved
    )


def rms_norm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    interleaved: bool,
    eps: float,
) -> tuple[Tensor, Tensor]:
    wide = wide_dtype(q, k, q_weight, k_weight)
    normed = rms_norm(q, q_weight, eps, wide), rms_norm(k, k_weight, eps, wide)
    q_out, k_out = rope(*normed, cos, sin, positions, interleaved)
    return q_out.to(q.dtype), k_out.to(k.dtype)


def _phases(table: Tensor, positions: Tensor | None, length: int, dtype: torch.dtype) -> Tensor:
    """The row of each token, ``[..., T, 1, R/2]``, and NaN for a position outside the table."""
    table = table.detach()
    if positions is None:
        return table[:length, None].to(dtype)
    nearest = positions.clamp(0, table.shape[0] - 1)
    rows = table[nearest].masked_fill((nearest != positions)[..., None], torch.nan)
    return rows.unsqueeze(-2).to(dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """Rotate as many pairs of features as the phases have columns. The rest pass through."""
    width = 2 * cos.shape[-1]
    if width < x.shape[-1]:
        rotary, rest = x.split([width, x.shape[-1] - width], -1)
        return torch.cat([rotate(rotary, cos, sin, interleaved=interleaved), rest], -1)
    wide = x.to(cos.dtype)
    first, second = wide.unflatten(-1, (-1, 2)).unbind(-1) if interleaved else wide.chunk(2, -1)
    halves = torch.addcmul(first * cos, second, -sin), torch.addcmul(second * cos, first, sin)
    return (torch.stack(halves, -1).flatten(-2) if interleaved else torch.cat(halves, -1)).to(
        x.dtype
    )
