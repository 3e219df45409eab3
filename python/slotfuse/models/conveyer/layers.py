"""Conveyer's transformer blocks, as modules and as functions bound to their weights.

A rollout calls each block many times, so it binds the weights once. A module that is hooked,
wrapped or overridden is bound to a plain call, with the arguments that its author gave it.
"""

from __future__ import annotations  # torch.compile cannot evaluate those of nested functions

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from slotfuse.models.conveyer.config import ConveyerConfig
from slotfuse.models.conveyer.normed import Normed, Stream, enter
from slotfuse.models.conveyer.prefix import KeysValues, Prefix
from slotfuse.models.conveyer.rotary import rotate
from slotfuse.nn.attention import attend
from slotfuse.nn.feed_forward import GatedFeedForward
from slotfuse.nn.fusion import is_plain
from slotfuse.nn.norm import RMSNorm
from slotfuse.nn.projections import Projection

NORM_EPS = 1e-6

Bind = Callable[..., Projection]
"""From linear layers of one input to their `Projection`: `fuse` or `unfused`."""


@dataclass(frozen=True)
class Placement:
    """Where the tokens of one pass stand, and what they see."""

    cos: Tensor
    sin: Tensor
    mask: Tensor | None = None
    causal: bool = False


Attention = Callable[[Normed, Placement, Prefix | None], tuple[Tensor, KeysValues]]
Layer = Callable[[Stream, Placement, Prefix | None], tuple[Stream, KeysValues]]


def unfused(*layers: nn.Module) -> Projection:
    """For a single pass, where copying the weights together would cost more than it saves."""
    return lambda x: [layer(x) for layer in layers]


def heads_first(pair: KeysValues) -> KeysValues:
    """Between our ``[B, T, H, D]`` and the author's ``[B, H, T, D]``, in either direction."""
    return pair[0].transpose(1, 2), pair[1].transpose(1, 2)


class SwiGLUFFN(nn.Module):
    """``w_down(silu(w_gate(x)) * w_up(x))``, then dropout."""

    def __init__(self, d_model: int, d_ff: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.w_gate = nn.Linear(d_model, d_ff, bias=False)
        self.w_up = nn.Linear(d_model, d_ff, bias=False)
        self.w_down = nn.Linear(d_ff, d_model, bias=False)
        self.drop = nn.Dropout(dropout) if dropout > 0 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self._bound(unfused)(Normed(x))

    def _bound(self, bind: Bind) -> Callable[[Normed], Tensor]:
        gate_and_up, down = bind(self.w_gate, self.w_up), bind(self.w_down)

        def feed_forward(x: Normed) -> Tensor:
            return self.drop(GatedFeedForward(lambda _: x.through(gate_and_up), down)(x.value))

        return feed_forward


class _Attends(nn.Module):
    """The call that attention and the block share."""

    def forward(
        self,
        x: Tensor,
        cos: Tensor,
        sin: Tensor,
        attn_mask: Tensor | None = None,
        layer_kv: KeysValues | None = None,
        return_new_kv: bool = False,
        is_causal: bool = False,
    ) -> tuple[Tensor, KeysValues | None]:
        """Map `x`, ``[B, T, D]``, and return its own keys and values if asked.

        Those and `layer_kv`, the prefix's, are ``[B, H, tokens, head_dim]``. `is_causal` takes the
        place of `attn_mask`.
        """
        prefix = None if layer_kv is None else Prefix(*heads_first(layer_kv))
        placement = Placement(cos, sin, None if is_causal else attn_mask, is_causal)
        out, own = self._once(x, placement, prefix)
        return out, heads_first(own) if return_new_kv else None

    @abstractmethod
    def _once(self, x: Tensor, at: Placement, prefix: Prefix | None) -> tuple[Tensor, KeysValues]:
        """The call in our own layout."""


class ConveyerAttention(_Attends):
    """Rotary self-attention behind an optional prefix."""

    def __init__(self, cfg: ConveyerConfig) -> None:
        super().__init__()
        self.n_heads = cfg.n_heads
        self.head_dim = cfg.d_model // cfg.n_heads
        self.d_model = cfg.d_model
        self.dropout = cfg.dropout
        self.qkv = nn.Linear(cfg.d_model, 3 * cfg.d_model, bias=False)
        self.proj = nn.Linear(cfg.d_model, cfg.d_model, bias=False)

    def _once(self, x: Tensor, at: Placement, prefix: Prefix | None) -> tuple[Tensor, KeysValues]:
        return self._bound(unfused)(Normed(x), at, prefix)

    def _bound(self, bind: Bind) -> Attention:
        qkv, proj = bind(self.qkv), bind(self.proj)
        dropout = self.dropout if self.training else 0.0

        def attention(x: Normed, at: Placement, prefix: Prefix | None) -> tuple[Tensor, KeysValues]:
            q, k, v = x.through(qkv)[0].unflatten(-1, (3, self.n_heads, self.head_dim)).unbind(2)
            q, k = rotate(q, k, at.cos, at.sin)

            def over(keys: Tensor, values: Tensor) -> Tensor:
                return attend(q, keys, values, causal=at.causal, mask=at.mask, dropout=dropout)

            out = over(k, v) if prefix is None else prefix.read(k, v, over)
            return proj(out.flatten(2))[0], (k, v)

        return attention


class ConveyerBlock(_Attends):
    """Attention and a feed-forward layer, each behind a norm and added to the stream."""

    def __init__(self, cfg: ConveyerConfig) -> None:
        super().__init__()
        self.norm1 = RMSNorm(cfg.d_model, NORM_EPS)
        self.attn = ConveyerAttention(cfg)
        self.norm2 = RMSNorm(cfg.d_model, NORM_EPS)
        self.ffn = SwiGLUFFN(cfg.d_model, cfg.d_ff, cfg.dropout)

    def _once(self, x: Tensor, at: Placement, prefix: Prefix | None) -> tuple[Tensor, KeysValues]:
        stream, own = self._bound(unfused)((x,), at, prefix)
        return _total(stream), own

    def _bound(self, bind: Bind) -> Layer:
        attn, ffn = self.attn, self.ffn
        attention = attn._bound(bind) if is_plain(attn, ConveyerAttention) else _called(attn)
        feed_forward = ffn._bound(bind) if is_plain(ffn, SwiGLUFFN) else lambda x: ffn(x.value)

        def layer(
            stream: Stream, at: Placement, prefix: Prefix | None
        ) -> tuple[Stream, KeysValues]:
            normed, x = enter(self.norm1, stream)
            attended, own = attention(normed, at, prefix)
            normed, x = enter(self.norm2, (attended, x))
            return (feed_forward(normed), x), own

        return layer


def bind_block(block: Any, bind: Bind) -> Layer:
    """`block` as a function, over weights that `bind` prepares now."""
    if is_plain(block, ConveyerBlock):
        return block._bound(bind)
    call = _called(block)

    def layer(stream: Stream, at: Placement, prefix: Prefix | None) -> tuple[Stream, KeysValues]:
        x, own = call(Normed(_total(stream)), at, prefix)
        return (x,), own

    return layer


def may_draw(block: Any) -> bool:
    """Whether `block` might use random numbers: it has dropout, or a part that is not ours."""
    kinds = (ConveyerBlock, ConveyerAttention, SwiGLUFFN, RMSNorm, nn.Linear, nn.Identity)
    known = all(any(is_plain(part, kind) for kind in kinds) for part in block.modules())
    return not known or block.attn.dropout > 0


def _called(module: nn.Module) -> Attention:
    def call(x: Normed, at: Placement, prefix: Prefix | None) -> tuple[Tensor, KeysValues]:
        layer_kv = None if prefix is None else heads_first((prefix.keys, prefix.values))
        seen = {"attn_mask": at.mask, "layer_kv": layer_kv, "is_causal": at.causal}
        out, own = module(x.value, cos=at.cos, sin=at.sin, return_new_kv=True, **seen)
        return out, heads_first(own)

    return call


def _total(stream: Stream) -> Tensor:
    return sum(stream[1:], stream[0])
