"""Blocks that are ready to run, best with weights that are packed and cast once for many ticks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from slotfuse.models.conveyer.attention import (
    KeysValues,
    Placement,
    Prefix,
    self_attention,
    swap_layout,
)
from slotfuse.models.conveyer.layers import ConveyerBlock
from slotfuse.nn.autocast_cache import AutocastCache
from slotfuse.nn.feed_forward import GatedFeedForward
from slotfuse.nn.fusion import is_plain
from slotfuse.nn.pre_norm import Stream, add_dropped
from slotfuse.nn.projections import PackedLinear, Projection, are_alike, pack_modules, uncopied
from slotfuse.torch_internals import is_compiled


class BlockWeights(NamedTuple):
    """A block's four products."""

    qkv: Projection
    proj: Projection
    gate_and_up: Projection
    down: Projection


@dataclass
class PreparedBlock:
    """Runs `block` on its `weights`, or calls it if there are none."""

    block: Any
    weights: BlockWeights | None
    includes_norms: bool = False  # whether the products that follow a norm include its weight

    def forward(
        self, stream: Stream, at: Placement, prefix: Prefix
    ) -> tuple[Stream, KeysValues | None]:
        """The stream after this block, and if asked the block's keys and values for it."""
        block, weights = self.block, self.weights
        if weights is None:
            return self._call_module(stream.total(), at, prefix)
        dropout = block.attn.dropout if block.attn.training else 0.0
        gains = (None, None) if self.includes_norms else (block.norm1.weight, block.norm2.weight)
        h, x = stream.rms_norm(gains[0], block.norm1.eps)
        attended, own = self_attention(weights.qkv(h)[0], block.attn.n_heads, dropout, at, prefix)
        h, x = Stream(x, weights.proj(attended)[0]).rms_norm(gains[1], block.norm2.eps)
        update = GatedFeedForward(weights.gate_and_up, weights.down)(h)
        return add_dropped(x, block.ffn.drop, update), own

    def recomputed(
        self, stream: Stream, at: Placement, prefix: Prefix
    ) -> tuple[Stream, KeysValues | None]:
        """`forward`, which the backward pass runs again rather than keeping what it made."""

        def tensors(*inputs: Any) -> tuple[Tensor, Tensor | None, KeysValues | None]:
            after, own = self.forward(*inputs)  # a compiled checkpoint cannot return a rate
            return (after.total(), None, own) if after.dropout else (*after[:2], own)

        # While a CUDA graph is captured, PyTorch may refuse to save the generator's state.
        draws = self._may_draw() or torch.compiler.is_compiling()
        residual, update, own = checkpoint(
            tensors, stream, at, prefix, use_reentrant=False, preserve_rng_state=draws
        )
        return Stream(residual, update), own

    def needs_full_mask(self) -> bool:
        """Whether `forward` can tell the length of the prefix only from a mask."""
        return self.weights is None or (self.block.attn.training and self.block.attn.dropout > 0)

    def _may_draw(self) -> bool:
        """Whether `forward` might use random numbers."""
        block = self.block
        plain = self.weights is not None or is_plain(block, ConveyerBlock)
        return not plain or block.attn.dropout > 0 or not isinstance(block.ffn.drop, nn.Identity)

    def _call_module(
        self, x: Tensor, at: Placement, prefix: Prefix
    ) -> tuple[Stream, KeysValues | None]:
        assert prefix is None or isinstance(prefix, KeysValues), "a module takes no CachedPrefix"
        x, own = self.block(
            x,
            cos=at.cos,
            sin=at.sin,
            attn_mask=at.mask,
            layer_kv=None if prefix is None else tuple(swap_layout(*prefix)),
            return_new_kv=at.returns_keys,
            **({"is_causal": at.causal} if at.returns_keys else {}),  # as the author calls it
        )
        return Stream(x), None if own is None else swap_layout(*own)


def prepare_blocks(blocks: Sequence[Any], saves_memory: bool) -> list[PreparedBlock]:
    """Pack the blocks that may be fused, all at once if they are built alike."""
    plain = all(is_plain(block, ConveyerBlock) for block in blocks)
    if len(blocks) > 1 and not (plain and are_alike(blocks)):
        return [prepare_blocks([block], saves_memory)[0] for block in blocks]
    if not plain:
        return [PreparedBlock(blocks[0], None)]

    def packed(layers: list[list[nn.Linear]], norms: Sequence[Any] = ()) -> list[PackedLinear]:
        scale = torch.stack([norm.weight for norm in norms])[:, None] if norms else None
        return [each.reused(saves_memory) for each in pack_modules(layers, scale)]

    products = (
        packed([[b.attn.qkv] for b in blocks], [b.norm1 for b in blocks]),
        packed([[b.attn.proj] for b in blocks]),
        packed([[b.ffn.w_gate, b.ffn.w_up] for b in blocks], [b.norm2 for b in blocks]),
        packed([[b.ffn.w_down] for b in blocks]),
    )
    return [
        PreparedBlock(block, BlockWeights(*weights), includes_norms=True)
        for block, *weights in zip(blocks, *products, strict=True)
    ]


def prepare_for_one_pass(
    block: Any, cache: AutocastCache | None, saves_memory: bool
) -> PreparedBlock:
    """A block for a call of one of the author's methods, which copies no weight for itself."""
    if not is_plain(block, ConveyerBlock) or is_compiled(block):
        return PreparedBlock(block, None)
    attention, ffn = block.attn, block.ffn
    groups = [attention.qkv], [attention.proj], [ffn.w_gate, ffn.w_up], [ffn.w_down]
    products = [(cache and cache.packed(x, saves_memory)) or uncopied(*x) for x in groups]
    return PreparedBlock(block, BlockWeights(*products))
