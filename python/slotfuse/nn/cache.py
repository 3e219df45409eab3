"""The keys and values that one attention layer keeps during generation."""

from typing import NamedTuple

import torch
from torch import Tensor

from slotfuse.nn.attention import additive_mask

_LEAST_CAPACITY = 512


class KVCache(NamedTuple):
    """Keys and values indexed by position, for a prompt and a step alike.

    Each row is filled to its own length, and a place can be written again. The rest must be
    finite, since a masked NaN would still reach the output.
    """

    keys: Tensor  # [B, capacity, G, D]
    values: Tensor

    def write(self, k: Tensor, v: Tensor, positions: Tensor) -> "KVCache":
        """Store ``[B, T, G, D]`` at `positions`, ``[T]`` or ``[B, T]``."""
        for stored, new in zip(self, (k, v), strict=True):
            stored.scatter_(1, positions[..., None, None].expand_as(new), new.to(stored.dtype))
        return self

    def first(self, count: int) -> "KVCache":
        """A view of the first `count` positions."""
        return KVCache(self.keys[:, :count], self.values[:, :count])

    def mask(self, last_visible: Tensor) -> Tensor:
        """``[B, 1, T, capacity]``, under which each query sees up to its `last_visible`."""
        positions = torch.arange(self.keys.shape[1], device=last_visible.device)
        return additive_mask(positions <= last_visible[:, None, :, None], self.keys.dtype)


def capacity_for(length: int, limit: int) -> int:
    """Room for `length` tokens and more. A cache that grows costs a capture, so it doubles."""
    return min(max(_LEAST_CAPACITY, 2 ** length.bit_length()), limit)
