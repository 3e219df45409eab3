"""The keys and values that one attention layer keeps during generation."""

import torch
import torch.nn.functional as F
from torch import Tensor

from slotfuse.nn.attention import MASK_ALIGNMENT, additive_mask


class KVCache:
    """Keys and values indexed by position, for a prompt and a step alike.

    Each row is filled to its own length, and a place can be written again. The buffers are made by
    the first `write`, and stay where they are until `reserve` grows them, as a captured step needs.
    They start as zeros, since a masked NaN would still reach the output.
    """

    keys: Tensor  # [B, capacity, G, D]
    values: Tensor

    def __init__(self, capacity: int) -> None:
        self.capacity = 0
        self._allocated = False
        self.reserve(capacity)

    def reserve(self, capacity: int) -> None:
        """Make room for at least `capacity` positions, keeping what is stored."""
        extra = capacity + -capacity % MASK_ALIGNMENT - self.capacity
        if extra <= 0:
            return
        self.capacity += extra
        if self._allocated:
            after = (0, 0, 0, 0, 0, extra)
            self.keys, self.values = F.pad(self.keys, after), F.pad(self.values, after)

    def write(self, k: Tensor, v: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Store ``[B, T, G, D]`` at `positions`, ``[T]`` or ``[B, T]``, and return both buffers."""
        if not self._allocated:
            self.keys = k.new_zeros(k.shape[0], self.capacity, *k.shape[2:])
            self.values = v.new_zeros(v.shape[0], self.capacity, *v.shape[2:])
            self._allocated = True
        index = positions[..., None, None]
        self.keys.scatter_(1, index.expand_as(k), k)
        self.values.scatter_(1, index.expand_as(v), v)
        return self.keys, self.values

    def mask(self, last_visible: Tensor, dtype: torch.dtype) -> Tensor:
        """The mask under which each query, ``[B, T]``, sees the positions up to its `last_visible`.

        It is ``[B, 1, T, capacity]``, and serves every layer's cache of this capacity.
        """
        positions = torch.arange(self.capacity, device=last_visible.device)
        return additive_mask(positions <= last_visible[:, None, :, None], dtype)
