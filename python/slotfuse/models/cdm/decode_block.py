"""A plain block of CDM, arranged to take one token of each row in eight launches."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slotfuse.backend import takes_kernel
from slotfuse.linear_products import linear_output
from slotfuse.models.cdm.attention import RoPE
from slotfuse.models.cdm.prepared import PreparedBlock
from slotfuse.nn.cache import KVCache
from slotfuse.nn.fusion import is_plain
from slotfuse.nn.pre_norm import Stream
from slotfuse.ops.decode_step import decode_step
from slotfuse.ops.swiglu import packed_swiglu
from slotfuse.precision import product_dtype, wide_dtype
from slotfuse.reference import decode_step as reference


class DecodeBlock:
    """A prepared block that `can_decode`, together with the state that its steps change.

    On a CPU, a step of this size spends as long in Python as in its products. So everything is
    looked up here, once, and the steps leave out the ops' checks.
    """

    def __init__(
        self, layer: Any, cache: KVCache, slots: Tensor, positions: Tensor, frozen: Tensor | None
    ) -> None:
        block, folded, feed_forward = layer.block, layer.folded, layer.feed_forward
        self.inputs, self.gate_and_up, self.down = (
            partial(linear_output, weight=packed.weight, bias=packed.bias)
            for packed in (folded.inputs, feed_forward.gate_and_up, feed_forward.down)
        )
        self.output = partial(linear_output, weight=folded.output)
        self.norms = (None, folded.eps), (block.norm_ff.weight, block.norm_ff.eps)
        widths, rope = folded.inputs.widths, block.self_attn.rope
        self.widths = [sum(widths[:6]), *widths[6:], len(folded.inputs.weight) - sum(widths)]
        self.heads = len(positions), 2, -1, block.self_attn.d_head
        self.d_ff, self.d_model = feed_forward.gate_and_up.widths[0], len(folded.output)
        self.state = rope.cos[0, 0], rope.sin[0, 0], positions, *cache, *slots
        self.options = {"rate_logits": block.cdm.rate_logits(), "frozen": frozen}
        weight = block.norm_ff.weight
        self.unchecked = (
            weight.is_cpu
            and product_dtype(weight) == wide_dtype(weight)
            and not takes_kernel("decode_step", weight)
        )

    def forward(self, stream: Stream) -> tuple[Stream, Tensor]:
        """The stream, ``[B, d_model]``, after this block, and the gates, ``[B, K]``."""
        h, x = self._norm(stream, *self.norms[0])
        qkv, route_logits, eta_logits, _ = self.inputs(h).split_with_sizes(self.widths, -1)
        step = reference.decode_step if self.unchecked else decode_step
        mixed, gates = step(
            qkv.view(self.heads), route_logits, eta_logits, *self.state, **self.options
        )
        h, x = self._norm(Stream(x, self.output(mixed.flatten(1))), *self.norms[1])
        return Stream(
            x, self.down(self._swiglu(self.gate_and_up(h))).narrow(1, 0, self.d_model)
        ), gates

    def _norm(self, stream: Stream, weight: Tensor | None, eps: float | None) -> tuple[Tensor, ...]:
        if not self.unchecked:
            return stream.rms_norm(weight, eps)
        x = stream.total()
        return torch.rms_norm(x, (self.d_model,), weight, eps), x

    def _swiglu(self, product: Tensor) -> Tensor:
        if not self.unchecked:
            return packed_swiglu(product, self.d_ff)
        return F.silu(product.narrow(1, 0, self.d_ff)).mul_(product.narrow(1, self.d_ff, self.d_ff))


def can_decode(layer: PreparedBlock) -> bool:
    """Whether the block is plain throughout, and its two attention layers have the same heads."""
    block = layer.block
    return (
        layer.folded is not None
        and layer.feed_forward is not None
        and layer.folded.inputs.widths[:3] == layer.folded.inputs.widths[3:6]
        and block.self_attn.d_head == block.slot_xattn.d_head
        and is_plain(block.self_attn.rope, RoPE)
        and is_plain(block.norm_ff, nn.RMSNorm)
        and all(is_plain(dropout, nn.Dropout) for dropout in (block.dropout, block.ffn.dropout))
    )
