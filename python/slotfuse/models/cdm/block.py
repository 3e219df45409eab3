"""One layer of CDM."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from slotfuse.models.cdm.attention import CausalSelfAttention, RoPE, without_none
from slotfuse.models.cdm.config import CDMConfigV2
from slotfuse.models.cdm.feed_forward import FFN
from slotfuse.models.cdm.memory import (
    CompetitiveDockingMemory,
    CompetitiveDockingMemoryV3,
    SlotCrossAttention,
    SlotMemory,
)
from slotfuse.models.cdm.prepared import can_skip_slots, prepare
from slotfuse.nn.fusion import runs_as
from slotfuse.nn.norm import RMSNorm
from slotfuse.nn.pre_norm import Stream, add_dropped, add_normalize, normalize
from slotfuse.ops.arguments import Arguments
from slotfuse.ops.scan_arguments import check_sequences
from slotfuse.precision import wide_dtype


class CDMBlock(nn.Module):
    """Attention over the tokens and over the slots side by side, then a feed-forward layer."""

    memory_class: ClassVar[type[SlotMemory]]

    def __init__(self, cfg: CDMConfigV2) -> None:
        super().__init__()
        self.cdm = self.memory_class(cfg)
        self.self_attn = CausalSelfAttention(cfg)
        self.slot_xattn = SlotCrossAttention(cfg)
        self.ffn = FFN(cfg)
        self.norm_sa, self.norm_sx, self.norm_cdm, self.norm_ff = (
            RMSNorm(cfg.d_model) for _ in range(4)
        )
        self.dropout = nn.Dropout(cfg.dropout)

    def forward(
        self, x: Tensor, return_slots: bool = False, *, cu_seqlens: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """The output, ``[B, T, d_model]`` like `x`, and the gates, ``[B, T, K]``.

        V3 then gives the router's probabilities, ``[B, T, K]``. `return_slots` adds the slots
        before each token, ``[B, T, K, d_model]``.
        """
        check = Arguments(type(self).__name__)
        check.tensor("x", x, "B T d_model")
        check_sequences(check, cu_seqlens)
        if not return_slots and can_skip_slots(self):
            stream, routing = prepare([self], check["N"])[0].forward(Stream(x), cu_seqlens)
            return stream.total(), *routing.outputs()

        packing = without_none(cu_seqlens=cu_seqlens)
        slots, *routed = self.cdm(normalize(self.norm_cdm, x), **packing)
        attended = self.self_attn(normalize(self.norm_sa, x), **packing)
        recalled = self.slot_xattn(normalize(self.norm_sx, x), slots)
        h, x = add_dropped(x, self.dropout, attended + recalled).normalize(self.norm_ff)
        x = x + self.ffn(h)
        return (x, *routed, slots) if return_slots else (x, *routed)

    def forward_step(
        self, x_t: Tensor, slot_state: Tensor, past_kv: tuple[Tensor, Tensor] | None, position: int
    ) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor], Tensor]:
        """One token, ``[B, 1, d_model]``, with the state in the caller's hands.

        Returns the output, the new slots ``[B, K, d_model]``, the keys and values, and the gates.
        """
        slot_state, slots, gates = self.cdm.step(normalize(self.norm_cdm, x_t[:, 0]), slot_state)
        h = normalize(self.norm_sa, x_t)
        attended, new_kv = self.self_attn.forward_cached(h, past_kv, position)
        recalled = self.slot_xattn(normalize(self.norm_sx, x_t), slots)
        h, x_t = add_normalize(self.norm_ff, attended + recalled, x_t)
        return x_t + self.ffn(h), slot_state, new_kv, gates


class CDMBlockV2(CDMBlock):
    """A layer of V2."""

    memory_class = CompetitiveDockingMemory


class CDMBlockV3(CDMBlock):
    """A layer of V3."""

    memory_class = CompetitiveDockingMemoryV3


def can_use_cache(block: Any, length: int) -> bool:
    """Whether every part of `block` that looks at earlier tokens can work from a `LayerState`."""
    return (
        runs_as(block, CDMBlock)
        and runs_as(block.self_attn, CausalSelfAttention)
        and runs_as(block.self_attn.rope, RoPE)
        and can_skip_slots(block)
        and (not block.cdm.has_own_rule() or _routes_each_token_alone(block.cdm, length))
    )


def _routes_each_token_alone(memory: SlotMemory, length: int) -> bool:
    """Whether the gate rule treats rows of `length` random tokens as it treats each alone."""
    like = memory.slot_init
    h = torch.randn(2, length, like.shape[1], device="cpu", generator=torch.Generator()).to(like)
    together, alone = (memory.apply_rule(x).gates for x in (h, h.flatten(0, 1)[:, None]))
    rounding = 16 * torch.finfo(wide_dtype(like)).eps
    error = (together.flatten() - alone.flatten()).abs().mean()
    return bool(error <= rounding * together.abs().mean())
