"""What passes between the methods of `ConveyerDiffusionLM`. S counts slots, P prefix tokens."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass
class PrefixKVCache:
    """Each layer's keys and values for the committed tokens, ``[B, H, P, head_dim]``."""

    k_cache: list[Tensor]
    v_cache: list[Tensor]
    seq_len: int

    @classmethod
    def empty(
        cls,
        n_layers: int,
        batch_size: int,
        n_heads: int,
        head_dim: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> "PrefixKVCache":
        nothing = torch.empty(batch_size, n_heads, 0, head_dim, device=device, dtype=dtype)
        return cls([nothing] * n_layers, [nothing] * n_layers, 0)

    def clone(self) -> "PrefixKVCache":
        keys, values = ([x.clone() for x in cache] for cache in (self.k_cache, self.v_cache))
        return PrefixKVCache(keys, values, self.seq_len)

    def detach(self) -> "PrefixKVCache":
        keys, values = ([x.detach() for x in cache] for cache in (self.k_cache, self.v_cache))
        return PrefixKVCache(keys, values, self.seq_len)


@dataclass(frozen=True)
class PendingShift:
    """`source`, ``[B, S, N]``, as it would be one slot further on, with `fill` in the last slot."""

    source: Tensor
    fill: float

    @staticmethod
    def of(source: Tensor, fill: float) -> "PendingShift":
        """Tracks gradients if they are enabled now, whatever the mode when it is computed."""
        return PendingShift(source if torch.is_grad_enabled() else source.detach(), fill)

    def compute(self) -> Tensor:
        with torch.enable_grad():
            return F.pad(self.source[:, 1:], (0, 0, 0, 1), value=self.fill)

    def detach(self) -> "PendingShift":
        return PendingShift(self.source.detach(), self.fill)


class _ShiftedOnAccess:
    """A dataclass field that takes a `PendingShift` too, and gives its tensor when first read."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._stored = f"_{name}"

    def __get__(self, state: Any, owner: type | None = None) -> Tensor | None:
        value = getattr(state, self._stored, None)  # from the class, None: the field's default
        if isinstance(value, PendingShift):
            value = value.compute()
            setattr(state, self._stored, value)
        return value

    def __set__(self, state: Any, value: Tensor | PendingShift | None) -> None:
        setattr(state, self._stored, value)


@dataclass
class BeltState:
    """The belt before a tick.

    `probs`, `logits` and `gates` are the last tick's, moved on by a slot. No tick computes with
    them, so they are made only when read.
    """

    e_soft: Tensor  # [B, S, D], expected embeddings
    m_thought: Tensor  # [B, S, D]
    tick: Any  # the position of the token in slot 0: an int, or in a fused loop a tensor
    probs: _ShiftedOnAccess = _ShiftedOnAccess()  # [B, S, V]
    logits: _ShiftedOnAccess = _ShiftedOnAccess()  # [B, S, V]
    gates: _ShiftedOnAccess = _ShiftedOnAccess()  # [B, S, D]
    shift_probs: Tensor | None = None  # [B, S]

    def detach(self) -> "BeltState":
        names = ("_probs", "_logits", "_gates", "shift_probs")
        held = [getattr(self, name) for name in names]
        rest: list[Any] = [None if value is None else value.detach() for value in held]
        return BeltState(self.e_soft.detach(), self.m_thought.detach(), self.tick, *rest)


@dataclass
class BeltStepOutput:
    """The belt after a tick, before it moves."""

    logits: Tensor  # [B, S, V]
    probs: Tensor  # [B, S, V], at each slot's temperature
    e_soft: Tensor  # [B, S, D], the embedding expected under probs
    cand_thought: Tensor  # [B, S, D]
    gate: Tensor  # [B, S, D], how much of the old thought stays
    m_updated: Tensor  # [B, S, D]
    shift_prob: Tensor  # [B, S], 1 at the front
    expand_cand: Tensor  # [B, D], the thought that enters the front while the plan pauses
    slot0_logits: Tensor  # [B, V], of the token to commit
