"""A block whose weights are packed and cast once, for a loss or a generation of many ticks."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slotfuse.models.conveyer.attention import (
    KeysValues,
    Placement,
    Prefix,
    self_attention,
    swap_layout,
)
from slotfuse.models.conveyer.layers import ConveyerBlock
from slotfuse.nn.feed_forward import GatedFeedForward
from slotfuse.nn.fusion import is_plain
from slotfuse.nn.projections import PackedLinear, pack, product_dtype
from slotfuse.ops.norm import add_rms_norm, rms_norm
from slotfuse.torch_internals import in_function_transform


class Stream(NamedTuple):
    """The residual stream, and the last layer's output if the next norm has yet to add it."""

    residual: Tensor
    update: Tensor | None = None

    def total(self) -> Tensor:
        return self.residual if self.update is None else self.residual + self.update


class BlockWeights(NamedTuple):
    """A block's four products. The two that follow a norm include that norm's weight."""

    qkv: PackedLinear
    proj: PackedLinear
    gate_and_up: PackedLinear
    down: PackedLinear


class PreparedBlock:
    """Runs `block` on packed weights if `packed` asks for that and it may be fused, or calls it."""

    def __init__(self, block: Any, packed: bool) -> None:
        self.block = block
        self.weights = None
        plain = is_plain(block, ConveyerBlock)
        self.may_draw = (  # whether it might use random numbers
            not plain or block.attn.dropout > 0 or not isinstance(block.ffn.drop, nn.Identity)
        )
        if plain and packed:
            self.weights = BlockWeights(
                qkv=_packed(block.attn.qkv, scale=block.norm1.weight),
                proj=_packed(block.attn.proj),
                gate_and_up=_packed(block.ffn.w_gate, block.ffn.w_up, scale=block.norm2.weight),
                down=_packed(block.ffn.w_down),
            )

    def forward(self, stream: Stream, at: Placement, prefix: Prefix) -> tuple[Stream, KeysValues]:
        """The stream after this block, and the block's keys and values for these tokens."""
        block, weights = self.block, self.weights
        if weights is None:
            return self._call_module(stream.total(), at, prefix)
        dropout = block.attn.dropout if block.attn.training else 0.0
        normed, x = _normalize(stream, block.norm1.eps)
        (qkv,) = _project(weights.qkv, x, block.norm1.eps, normed)
        attended, own = self_attention(qkv, block.attn.n_heads, dropout, at, prefix)
        normed, x = _normalize(Stream(x, weights.proj(attended)[0]), block.norm2.eps)
        gate_and_up = partial(_project, weights.gate_and_up, x, block.norm2.eps)
        return Stream(x, block.ffn.drop(GatedFeedForward(gate_and_up, weights.down)(normed))), own

    def _call_module(self, x: Tensor, at: Placement, prefix: Prefix) -> tuple[Stream, KeysValues]:
        assert prefix is None or isinstance(prefix, KeysValues), "a module takes no KVCache"
        x, own = self.block(
            x,
            cos=at.cos,
            sin=at.sin,
            attn_mask=at.mask,
            layer_kv=None if prefix is None else tuple(swap_layout(*prefix)),
            return_new_kv=True,
            is_causal=at.causal,
        )
        return Stream(x), swap_layout(*own)


def _packed(*layers: nn.Linear, scale: Tensor | None = None) -> PackedLinear:
    return pack([layer.weight for layer in layers], [layer.bias for layer in layers], scale)


def _normalize(stream: Stream, eps: float | None) -> tuple[Tensor, Tensor]:
    """The stream's norm without a weight, and the stream as one tensor."""
    dtype = product_dtype(stream.residual)
    if stream.update is None:
        return rms_norm(stream.residual, None, eps, out_dtype=dtype), stream.residual
    return add_rms_norm(stream.update, stream.residual, None, eps, out_dtype=dtype)


def _project(
    linear: PackedLinear, x: Tensor, eps: float | None, normed: Tensor
) -> Sequence[Tensor]:
    """``linear(normed)``, where `normed` is the norm of `x`."""
    # The compiler decides for itself what to keep, and torch.func refuses this Function.
    traced = torch.compiler.is_compiling() or in_function_transform()
    if traced or linear.bias is not None or not linear.weight.requires_grad:
        return linear(normed)
    return linear.separate(_ProductOfNorm.apply(normed, linear.weight, x, eps))


class _ProductOfNorm(torch.autograd.Function):
    """``normed @ weight.T``, whose backward pass makes `normed` again from the stream `x`.

    The norm keeps the stream anyway, so this saves a tenth of a rollout's memory.
    """

    @staticmethod
    def forward(ctx: Any, normed: Tensor, weight: Tensor, x: Tensor, eps: float | None) -> Tensor:
        ctx.save_for_backward(weight, x)
        ctx.eps = eps
        return F.linear(normed, weight)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        weight, x = ctx.saved_tensors
        normed = rms_norm(x, None, ctx.eps, out_dtype=d_out.dtype)
        return d_out @ weight, d_out.flatten(0, -2).T @ normed.flatten(0, -2), None, None
