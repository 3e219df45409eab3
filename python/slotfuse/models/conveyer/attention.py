"""Conveyer's attention between its two projections, over a prefix and the tokens behind it."""

from typing import NamedTuple

import torch
from torch import Tensor

from slotfuse.models.conveyer.rotary import rotate
from slotfuse.nn.attention import attend
from slotfuse.ops.prefix_attention import prefix_attention
from slotfuse.reference.prefix_attention import visible


class KeysValues(NamedTuple):
    """One layer's keys and values, each ``[B, T, H, D]``."""

    keys: Tensor
    values: Tensor

    def followed_by(self, later: "KeysValues") -> "KeysValues":
        """New tensors that hold these tokens and then the `later` ones, in the dtype of those."""
        keys = torch.cat([self.keys.to(later.keys.dtype), later.keys], 1)
        return KeysValues(keys, torch.cat([self.values.to(later.values.dtype), later.values], 1))


class Placement(NamedTuple):
    """Where the tokens of one pass stand, and what they see."""

    cos: Tensor
    sin: Tensor
    mask: Tensor | None = None
    causal: bool = False
    returns_keys: bool = True  # whether the caller needs these tokens' keys and values
    prefix_length: Tensor | None = None  # [] or [B]: the prefix is hidden from there on as well

    def with_full_mask(self, room: int, tokens: int) -> "Placement":
        """The same, with `prefix_length` as a part of the mask. The prefix has so much `room`."""
        if self.prefix_length is None:
            return self
        mask = None if self.mask is None else self.mask[:, 0]
        return self._replace(
            mask=visible(self.prefix_length, mask, room, tokens)[:, None], prefix_length=None
        )


class CachedPrefix(NamedTuple):
    """A prefix in generation. The keys of the tokens behind it come back without their rotation."""

    keys: Tensor  # [B, capacity, H, D]
    values: Tensor
    lengths: Tensor  # [B]


Prefix = KeysValues | CachedPrefix | None


def swap_layout(keys: Tensor, values: Tensor) -> KeysValues:
    """Between our ``[B, T, H, D]`` and the author's ``[B, H, T, D]``, in either direction."""
    return KeysValues(keys.transpose(1, 2), values.transpose(1, 2))


def self_attention(
    qkv: Tensor, heads: int, dropout: float, at: Placement, prefix: Prefix
) -> tuple[Tensor, KeysValues | None]:
    """From ``[B, T, 3 H D]`` to ``[B, T, H D]``, and these tokens' own keys and values if asked."""
    qkv = qkv.unflatten(-1, (3, heads, -1))
    if isinstance(prefix, CachedPrefix):
        keys, values, lengths = prefix
        out = prefix_attention(qkv, at.cos, at.sin, keys, values, lengths=lengths, mask=at.mask)
        return out.flatten(2), KeysValues(qkv[:, :, 1], qkv[:, :, 2])
    if isinstance(prefix, KeysValues) and not (dropout or at.causal or at.returns_keys):
        mask = at.mask
        if mask is None or (mask.dtype == torch.bool and mask.dim() == 4 and mask.shape[1] == 1):
            keys, values = (x.to(qkv.dtype) for x in prefix)
            batch, tokens = qkv.shape[:2]
            if mask is not None:
                mask = mask[:, 0].expand(batch, tokens, keys.shape[1] + tokens)
            cos, sin = (phases.expand(batch, -1, -1) for phases in (at.cos, at.sin))
            out = prefix_attention(qkv, cos, sin, keys, values, lengths=at.prefix_length, mask=mask)
            return out.flatten(2), None

    q, k, v = qkv.unbind(2)
    q, k = rotate(q, k, at.cos, at.sin)
    own = KeysValues(k, v)
    if isinstance(prefix, KeysValues):
        at = at.with_full_mask(prefix.keys.shape[1], q.shape[1])
        k, v = prefix.followed_by(own)
    out = attend(q, k, v, causal=at.causal, mask=at.mask, dropout=dropout)
    return out.flatten(2), own if at.returns_keys else None
