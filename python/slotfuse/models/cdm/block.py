"""One layer of CDM."""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor, nn

from slotfuse.models.cdm.attention import CausalSelfAttention, LayerState, RoPE, without_none
from slotfuse.models.cdm.config import CDMConfigV2
from slotfuse.models.cdm.folding import FoldedInputs, SlotInputs, fold_inputs
from slotfuse.models.cdm.memory import CompetitiveDockingMemory, SlotCrossAttention
from slotfuse.nn.feed_forward import GatedFeedForward
from slotfuse.nn.fusion import is_plain, is_plain_inside, is_watched, runs_as
from slotfuse.nn.norm import RMSNorm
from slotfuse.nn.pre_norm import add_normalize, normalize
from slotfuse.nn.projections import fuse
from slotfuse.ops.arguments import Arguments
from slotfuse.ops.gated_slot_attention import gated_slot_attention
from slotfuse.ops.gates import slot_gates
from slotfuse.ops.sequences import check_sequences
from slotfuse.precision import wide_dtype


class FFN(nn.Module):
    """The gated feed-forward layer, with dropout."""

    def __init__(self, cfg: CDMConfigV2) -> None:
        super().__init__()
        self.gate = nn.Linear(cfg.d_model, cfg.d_ff, bias=False)
        self.up = nn.Linear(cfg.d_model, cfg.d_ff, bias=False)
        self.down = nn.Linear(cfg.d_ff, cfg.d_model, bias=False)
        self.dropout = nn.Dropout(cfg.dropout)

    def forward(self, x: Tensor) -> Tensor:
        return self.prepare()(x)

    def prepare(self) -> Callable[[Tensor], Tensor]:
        """`forward`, with the weights prepared once."""
        feed_forward = GatedFeedForward(fuse(self.gate, self.up), fuse(self.down))
        return lambda x: self.dropout(feed_forward(x))


class CDMBlockV2(nn.Module):
    """Attention over the tokens and over the slots side by side, then a feed-forward layer."""

    fused_parts: ClassVar = {
        "self_attn": CausalSelfAttention,
        "slot_xattn": SlotCrossAttention,
        "cdm": CompetitiveDockingMemory,
        **dict.fromkeys(["norm_sa", "norm_sx", "norm_cdm"], nn.RMSNorm),
    }

    def __init__(self, cfg: CDMConfigV2) -> None:
        super().__init__()
        self.cdm = CompetitiveDockingMemory(cfg)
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

        `return_slots` adds the slots before each token, ``[B, T, K, d_model]``.
        """
        check = Arguments("CDMBlockV2")
        check.tensor("x", x, "B T d_model")
        check_sequences(check, cu_seqlens)
        if not return_slots and can_skip_slots(self):
            return PreparedCDMBlock(self).forward(x, cu_seqlens)

        packing = without_none(cu_seqlens=cu_seqlens)
        slots, gates = self.cdm(normalize(self.norm_cdm, x), **packing)
        attended = self.self_attn(normalize(self.norm_sa, x), **packing)
        recalled = self.slot_xattn(normalize(self.norm_sx, x), slots)
        h, x = add_normalize(self.norm_ff, self.dropout(attended + recalled), x)
        x = x + self.ffn(h)
        return (x, gates, slots) if return_slots else (x, gates)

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


class PreparedCDMBlock:
    """A block that `can_skip_slots`, with its weights prepared for one pass or one generation.

    It is fused if it can be, and otherwise calls the block's norms and projections.
    """

    def __init__(self, block: CDMBlockV2) -> None:
        self.block = block
        self.folded = fold(block)
        recall, initial = block.slot_xattn, block.cdm.slot_init
        if self.folded is None:
            self.initial_slots = recall.heads(recall.k_proj(initial), recall.v_proj(initial))
        else:
            self.initial_slots = recall.heads(*self.folded.initial_slots)
            self.attention_out = fuse(block.self_attn.o_proj)
        self.recall_out = fuse(recall.o_proj)
        self.feed_forward = block.ffn.prepare() if is_plain(block.ffn, FFN) else block.ffn

    def forward(
        self, x: Tensor, cu_seqlens: Tensor | None = None, state: LayerState | None = None
    ) -> tuple[Tensor, Tensor]:
        """The block's output and its gates."""
        attended, slot_inputs = self._attend_and_project(x, cu_seqlens, state)
        recalled, gates = self._recall(slot_inputs, cu_seqlens, state)
        h, x = add_normalize(self.block.norm_ff, self.block.dropout(attended + recalled), x)
        return x + self.feed_forward(h), gates

    def new_slots(self, batch: int) -> Tensor:
        """`LayerState.slots` before the first token."""
        slots = torch.stack(self.initial_slots)[:, None]
        return slots.to(wide_dtype(slots)).repeat(1, batch, 1, 1, 1)

    def _attend_and_project(
        self, x: Tensor, cu_seqlens: Tensor | None, state: LayerState | None
    ) -> tuple[Tensor, SlotInputs]:
        block, memory, recall = self.block, self.block.cdm, self.block.slot_xattn
        if self.folded is not None:
            (q, k, v), slot_inputs = self.folded.project(x)
            mixed = block.self_attn.mix(q, k, v, cu_seqlens, state)
            return self.attention_out(mixed)[0], slot_inputs
        options = without_none(cu_seqlens=cu_seqlens, state=state)
        attended = block.self_attn(normalize(block.norm_sa, x), **options)
        h = normalize(block.norm_cdm, x)
        q, written = recall.q_proj(normalize(block.norm_sx, x)), memory.write_proj(h)
        k, v = recall.k_proj(written), recall.v_proj(written)
        return attended, SlotInputs(q, k, v, memory.route(h), memory.eta(h))

    def _recall(
        self, inputs: SlotInputs, cu_seqlens: Tensor | None, state: LayerState | None
    ) -> tuple[Tensor, Tensor]:
        """Read the slots and write them. Returns what was read, and the gates."""
        q, k, v = self.block.slot_xattn.heads(inputs.q, inputs.k, inputs.v)
        write, log_keep = slot_gates(inputs.route_logits, inputs.eta_logits)
        keys, values = self.initial_slots if state is None else state.slots.unbind()
        if state is not None and state.padding is not None:
            write, log_keep = (x.masked_fill(state.padding, 0) for x in (write, log_keep))
        out, final = gated_slot_attention(
            q, k, v, write, log_keep,
            read_before_write=True, initial_state=(keys, values), cu_seqlens=cu_seqlens,
        )  # fmt: skip
        if state is not None:
            torch.stack(final, out=state.slots)
        return self.recall_out(out.flatten(2))[0], write


def fold(block: CDMBlockV2) -> FoldedInputs | None:
    """The block's inputs as one norm and one product, or None if its modules have to be called."""
    if not is_plain_inside(block, CDMBlockV2):
        return None
    norms = block.norm_sa, block.norm_sx, block.norm_cdm
    return fold_inputs(block.self_attn, block.slot_xattn, block.cdm, norms)


def can_skip_slots(block: CDMBlockV2) -> bool:
    """Whether no one would see the slots, and their projections are sure to be affine."""
    return (
        is_plain(block.cdm, CompetitiveDockingMemory, parts=False)
        and is_plain(block.slot_xattn, SlotCrossAttention, parts=False)
        and _is_affine(block.slot_xattn.k_proj)
        and _is_affine(block.slot_xattn.v_proj)
    )


def can_use_cache(block: CDMBlockV2) -> bool:
    """Whether every part of `block` that looks at earlier tokens can work from a `LayerState`."""
    return (
        runs_as(block, CDMBlockV2)
        and runs_as(block.self_attn, CausalSelfAttention)
        and runs_as(block.self_attn.rope, RoPE)
        and can_skip_slots(block)
    )


def _is_affine(layer: nn.Module) -> bool:
    """A linear layer, parametrized or not, or a LoRA layer as PEFT and loralib name its parts."""
    return (runs_as(layer, nn.Linear) or hasattr(layer, "lora_A")) and not is_watched(layer)
