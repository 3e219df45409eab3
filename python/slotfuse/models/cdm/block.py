"""One layer of CDM."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from slotfuse.models.cdm.attention import CausalSelfAttention, RoPE, given
from slotfuse.models.cdm.cache import LayerCache
from slotfuse.models.cdm.config import CDMConfigV2
from slotfuse.models.cdm.folding import can_skip_slots, fold
from slotfuse.models.cdm.memory import CompetitiveDockingMemory, SlotCrossAttention
from slotfuse.nn.feed_forward import GatedFeedForward
from slotfuse.nn.fusion import is_plain, runs_as
from slotfuse.nn.norm import RMSNorm
from slotfuse.nn.pre_norm import add_normalize, normalize
from slotfuse.nn.projections import fuse
from slotfuse.ops.arguments import Arguments
from slotfuse.ops.gated_slot_attention import gated_slot_attention
from slotfuse.ops.gates import slot_gates
from slotfuse.ops.sequences import check_sequences


class FFN(nn.Module):
    """The gated feed-forward layer, with dropout."""

    def __init__(self, cfg: CDMConfigV2) -> None:
        super().__init__()
        self.gate = nn.Linear(cfg.d_model, cfg.d_ff, bias=False)
        self.up = nn.Linear(cfg.d_model, cfg.d_ff, bias=False)
        self.down = nn.Linear(cfg.d_ff, cfg.d_model, bias=False)
        self.dropout = nn.Dropout(cfg.dropout)

    def forward(self, x: Tensor) -> Tensor:
        return self.bind()(x)

    def bind(self) -> Callable[[Tensor], Tensor]:
        """`forward`, with the weights prepared once."""
        feed_forward = GatedFeedForward(fuse(self.gate, self.up), fuse(self.down))
        return lambda x: self.dropout(feed_forward(x))


class CDMBlockV2(nn.Module):
    """Attention over the tokens and over the slots side by side, then a feed-forward layer."""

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
            return SlotFreePass(self).run(x, cu_seqlens)

        packing = given(cu_seqlens=cu_seqlens)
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


def takes_cache(block: CDMBlockV2) -> bool:
    """Whether every part of `block` that looks at earlier tokens can work from a `LayerCache`."""
    return (
        runs_as(block, CDMBlockV2)
        and runs_as(block.self_attn, CausalSelfAttention)
        and runs_as(block.self_attn.rope, RoPE)
        and can_skip_slots(block)
    )


class SlotFreePass:
    """The forward pass of a block that `can_skip_slots`, with its weights prepared once."""

    def __init__(self, block: CDMBlockV2) -> None:
        self.block = block
        self.folded = fold(block)
        self.attention_out = None if self.folded is None else fuse(block.self_attn.o_proj)
        self.recall_out = fuse(block.slot_xattn.o_proj)
        self.feed_forward = block.ffn.bind() if is_plain(block.ffn, FFN) else block.ffn

    def run(
        self, x: Tensor, cu_seqlens: Tensor | None = None, cache: LayerCache | None = None
    ) -> tuple[Tensor, Tensor]:
        block = self.block
        if self.folded is not None and self.attention_out is not None:
            q, k, v, *for_slots = self.folded.project(x)
            (attended,) = self.attention_out(block.self_attn.mix(q, k, v, cu_seqlens, cache))
            initial = self.folded.initial
        else:
            options = given(cu_seqlens=cu_seqlens, cache=cache)
            attended = block.self_attn(normalize(block.norm_sa, x), **options)
            for_slots, initial = self._project_in_turn(x)
        recalled, gates = self._recall(for_slots, initial, cu_seqlens, cache)
        h, x = add_normalize(block.norm_ff, block.dropout(attended + recalled), x)
        return x + self.feed_forward(h), gates

    def _project_in_turn(self, x: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """What `Folded` gives for the slots, by calling each module."""
        memory, slots = self.block.cdm, self.block.slot_xattn
        h = normalize(self.block.norm_cdm, x)
        q, written = slots.q_proj(normalize(self.block.norm_sx, x)), memory.write_proj(h)
        projected = [
            q,
            slots.k_proj(written),
            slots.v_proj(written),
            memory.route(h),
            memory.eta(h),
        ]
        return projected, [slots.k_proj(memory.slot_init), slots.v_proj(memory.slot_init)]

    def _recall(
        self,
        projected: Sequence[Tensor],
        initial: Sequence[Tensor],
        cu_seqlens: Tensor | None,
        cache: LayerCache | None,
    ) -> tuple[Tensor, Tensor]:
        """Read the slots and write them. Returns what was read, and the gates."""
        q, k, v, keys, values = self.block.slot_xattn.heads(*projected[:3], *initial)
        write, log_keep = slot_gates(*projected[3:])
        if cache is not None and cache.slots is not None:
            keys, values = cache.slots
        if cache is not None and cache.span.padding is not None:
            write, log_keep = (x.masked_fill(cache.span.padding, 0) for x in (write, log_keep))
        out, final = gated_slot_attention(
            q, k, v, write, log_keep,
            read_before_write=True, initial_state=(keys, values), cu_seqlens=cu_seqlens,
        )  # fmt: skip
        if cache is not None:
            cache.keep_slots(final)
        return self.recall_out(out.flatten(2))[0], write
