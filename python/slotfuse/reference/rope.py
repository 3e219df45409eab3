"""Reference for `rope` and `rms_norm_rope`."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from slotfuse.backend import is_transformed
from slotfuse.precision import as_dtype, wide_dtype
from slotfuse.reference.norm import rms_norm
from slotfuse.torch_internals import bare_apply, in_dispatch_mode, materialized


def rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None, interleaved: bool
) -> tuple[Tensor, Tensor]:
    cos, sin = (_phases(table, positions, q.shape[1], wide_dtype(q, k)) for table in (cos, sin))
    q, k = rotate((q, k), cos, sin, interleaved=interleaved)
    return q, k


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
    return as_dtype(q_out, q.dtype), as_dtype(k_out, k.dtype)


def _phases(table: Tensor, positions: Tensor | None, length: int, dtype: torch.dtype) -> Tensor:
    """The row of each token, ``[..., T, 1, R/2]``, and NaN for a position outside the table."""
    table = table.detach()
    if positions is None:
        return as_dtype(table[:length, None], dtype)
    nearest = positions.clamp(0, table.shape[0] - 1)
    rows = table[nearest].masked_fill((nearest != positions)[..., None], torch.nan)
    return rows.unsqueeze(-2).to(dtype)


def rotate(
    heads: Sequence[Tensor], cos: Tensor, sin: Tensor, *, interleaved: bool = False
) -> list[Tensor]:
    """Rotate as many pairs of features as the phases have columns. The rest pass through."""
    if is_transformed() or cos.requires_grad or sin.requires_grad:
        return [_definition(x, cos, sin, interleaved) for x in heads]
    # One cosine for each feature, and a 1 for those that pass through.
    scale = cos.repeat_interleave(2, -1) if interleaved else torch.cat([cos, cos], -1)
    if passing := heads[0].shape[-1] - scale.shape[-1]:
        scale = F.pad(scale, (0, passing), value=1)
    return [_rotation(x, scale, sin, interleaved, 1) for x in heads]


def _pairs(x: Tensor, count: int, interleaved: bool) -> Sequence[Tensor]:
    """The first and the second features of `count` pairs, and the rest, as views."""
    if not interleaved:
        return x.split_with_sizes([count, count, x.shape[-1] - 2 * count], -1)
    return x[..., : 2 * count : 2], x[..., 1 : 2 * count : 2], x[..., 2 * count :]


def _definition(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    first, second, rest = _pairs(x.to(cos.dtype), cos.shape[-1], interleaved)
    turned = [torch.addcmul(first * cos, second, -sin), torch.addcmul(second * cos, first, sin)]
    if interleaved:
        turned = [torch.stack(turned, -1).flatten(-2)]
    return torch.cat([*turned, rest], -1).to(x.dtype)


def _rotation(x: Tensor, scale: Tensor, sin: Tensor, interleaved: bool, sign: int) -> Tensor:
    """`_definition` into one new tensor, in the direction of `sign`."""
    if x.requires_grad and torch.is_grad_enabled():
        return _tracked_rotation(x, scale, sin, interleaved, sign)
    if in_dispatch_mode():  # a selective checkpoint may keep any tensor, and forbids changing it
        cos = _pairs(scale, sin.shape[-1], interleaved)[0]
        return _definition(x, cos, sin if sign > 0 else -sin, interleaved)
    wide = as_dtype(x, scale.dtype)
    out = wide * scale
    (first, second, _), turned = (_pairs(each, sin.shape[-1], interleaved) for each in (wide, out))
    turned[0].addcmul_(second, sin, value=-sign)
    turned[1].addcmul_(first, sin, value=sign)
    return as_dtype(out, x.dtype)


class _Rotation(torch.autograd.Function):
    """The transpose of a rotation is the rotation back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, sin: Tensor, *options: Any) -> Tensor:
        ctx.save_for_backward(scale, sin)
        ctx.options = options
        return _rotation(x, scale, sin, *options)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (scale, sin), (interleaved, sign) = ctx.saved_tensors, ctx.options
        return (
            _rotation(materialized(d_out), scale, sin, interleaved, -sign),
            None,
            None,
            None,
            None,
        )


_tracked_rotation = bare_apply(_Rotation)
