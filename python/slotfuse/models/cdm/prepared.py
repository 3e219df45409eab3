"""Blocks that never build their slots, with weights prepared for one pass or one generation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from slotfuse.models.cdm.attention import LayerState, without_none
from slotfuse.models.cdm.feed_forward import FFN
from slotfuse.models.cdm.folding import FoldedWeights, can_fold, fold
from slotfuse.models.cdm.memory import Routing, SlotCrossAttention, SlotGates, SlotMemory
from slotfuse.nn.feed_forward import GatedFeedForward
from slotfuse.nn.fusion import is_plain, is_watched, runs_as
from slotfuse.nn.pre_norm import Stream, add_dropped, dropout_seeds, normalize
from slotfuse.nn.projections import are_alike, pack_modules, uncopied
from slotfuse.ops.gated_slot_attention import gated_slot_attention
from slotfuse.precision import wide_dtype
from slotfuse.reuse import linear


@dataclass
class PreparedBlock:
    """A block that `can_skip_slots`. Where prepared weights are None, it calls the modules."""

    block: Any
    folded: FoldedWeights | None
    feed_forward: GatedFeedForward | None

    def forward(
        self, stream: Stream, cu_seqlens: Tensor | None = None, state: LayerState | None = None
    ) -> tuple[Stream, Routing]:
        """The stream after this block, and how the block routed the tokens."""
        block, mix = self.block, self._mix_by_modules if self.folded is None else self._mix_folded
        x, mixed, routing = mix(stream, cu_seqlens, state)
        seeds = dropout_seeds(block.dropout, x, 2)
        h, x = add_dropped(x, block.dropout, mixed, seeds[0]).normalize(block.norm_ff)
        if self.feed_forward is None:
            return Stream(x, block.ffn(h)), routing
        return add_dropped(x, block.ffn.dropout, self.feed_forward(h), seeds[1]), routing

    def new_slots(self, batch: int) -> Tensor:
        """`LayerState.slots` before the first token."""
        slots = torch.stack(self._initial_slots())
        return (
            slots.to(wide_dtype(slots)).reshape(2, -1, *slots.shape[-3:]).repeat(1, batch, 1, 1, 1)
        )

    def _mix_folded(
        self, stream: Stream, cu_seqlens: Tensor | None, state: LayerState | None
    ) -> tuple[Tensor, Tensor, Routing]:
        """The block's input, the sum of its two attention layers' outputs, and its routing."""
        assert self.folded is not None
        h, x = stream.rms_norm(None, self.folded.eps)
        q, k, v, *for_slots, route_logits, eta_logits = self.folded.inputs(h)
        attended = self.block.self_attn.mix(q, k, v, cu_seqlens, state)
        gates = self.block.cdm.gates_from_logits(route_logits, eta_logits)
        recalled = self._recall(for_slots, gates, cu_seqlens, state)
        return x, linear(torch.cat([attended, recalled], -1), self.folded.output), gates.routing

    def _mix_by_modules(
        self, stream: Stream, cu_seqlens: Tensor | None, state: LayerState | None
    ) -> tuple[Tensor, Tensor, Routing]:
        block, recall = self.block, self.block.slot_xattn
        h, x = stream.normalize(block.norm_sa)
        attended = block.self_attn(h, **without_none(cu_seqlens=cu_seqlens, state=state))
        h = normalize(block.norm_cdm, x)
        q, written = recall.q_proj(normalize(block.norm_sx, x)), block.cdm.write_proj(h)
        for_slots, gates = (
            (q, recall.k_proj(written), recall.v_proj(written)),
            block.cdm.gates_for(h),
        )
        recalled = self._recall(for_slots, gates, cu_seqlens, state)
        return x, attended + recall.o_proj(recalled), gates.routing

    def _recall(
        self,
        qkv: Sequence[Tensor],
        gates: SlotGates,
        cu_seqlens: Tensor | None,
        state: LayerState | None,
    ) -> Tensor:
        """Read the slots and write them. Returns what was read."""
        (q, k, v), (write, log_keep, _) = self.block.slot_xattn.heads(*qkv), gates
        keys, values = self._initial_slots() if state is None else state.slots.unbind()
        if state is not None and state.padding is not None:
            write, log_keep = (x.masked_fill(state.padding, 0) for x in (write, log_keep))
        out, final = gated_slot_attention(
            q, k, v, write, log_keep,
            read_before_write=True, initial_state=(keys, values), cu_seqlens=cu_seqlens,
        )  # fmt: skip
        if state is not None:
            torch.stack(final, out=state.slots)
        return out.flatten(2)

    def _initial_slots(self) -> list[Tensor]:
        recall, initial = self.block.slot_xattn, self.block.cdm.slot_init
        if self.folded is None:
            return recall.heads(recall.k_proj(initial), recall.v_proj(initial))
        return recall.heads(*self.folded.initial_slots)


def prepare(blocks: Sequence[Any], sequences: int = 1) -> list[PreparedBlock]:
    """Prepare blocks that `can_skip_slots`, all at once if they are built alike.

    They then take batches of so many `sequences`, or any batch if they are given a `LayerState`.
    """
    plain = [(can_fold(block), is_plain(block.ffn, FFN)) for block in blocks]
    if len(blocks) > 1 and not (all(map(all, plain)) and are_alike(blocks)):
        return [prepare([block], sequences)[0] for block in blocks]
    folded: Any = fold(blocks, sequences) if plain[0][0] else [None] * len(blocks)
    if not plain[0][1]:
        return [PreparedBlock(blocks[0], folded[0], None)]
    gate_and_up = pack_modules([(block.ffn.gate, block.ffn.up) for block in blocks])
    down = pack_modules([[block.ffn.down] for block in blocks])
    return [
        PreparedBlock(block, folded[i], GatedFeedForward(gate_and_up[i], down[i]))
        for i, block in enumerate(blocks)
    ]


def unprepared(block: Any) -> PreparedBlock:
    """A block that `can_skip_slots`, on its weights as they are."""
    ffn = block.ffn
    if not is_plain(ffn, FFN):
        return PreparedBlock(block, None, None)
    feed_forward = GatedFeedForward(uncopied(ffn.gate, ffn.up), uncopied(ffn.down))
    return PreparedBlock(block, None, feed_forward)


def can_skip_slots(block: Any) -> bool:
    """Whether no one would see the slots, and their projections are sure to be affine."""
    return (
        is_plain(block.cdm, SlotMemory, parts=False)
        and is_plain(block.slot_xattn, SlotCrossAttention, parts=False)
        and _is_affine(block.slot_xattn.k_proj)
        and _is_affine(block.slot_xattn.v_proj)
    )


def _is_affine(layer: nn.Module) -> bool:
    """A linear layer, parametrized or not, or a LoRA layer as PEFT and loralib name its parts."""
    return (runs_as(layer, nn.Linear) or hasattr(layer, "lora_A")) and not is_watched(layer)
