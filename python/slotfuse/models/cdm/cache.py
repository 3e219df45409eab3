"""What a CDM block remembers between the steps of a generation."""

from dataclasses import dataclass

import torch
from torch import Tensor

from slotfuse.nn.cache import KVCache


@dataclass(frozen=True)
class Span:
    """Where the tokens of one pass go, the same for every layer."""

    positions: Tensor  # [T] for the prompts, [B, 1] for a step
    mask: Tensor | None = None  # for a step: [B, 1, 1, capacity], the keys that it sees
    padding: Tensor | None = None  # for the prompts: [B, T, 1], True past a row's end


class LayerCache:
    """One block's keys, values and slots, all updated in place."""

    span: Span

    def __init__(self, capacity: int) -> None:
        self.tokens = KVCache(capacity)
        self.slots: tuple[Tensor, Tensor] | None = None  # projected to keys and values

    def keep_slots(self, slots: tuple[Tensor, Tensor]) -> None:
        if self.slots is None:
            self.slots = slots[0].clone(), slots[1].clone()
        else:
            torch._foreach_copy_(self.slots, slots)
