"""The modules of a Conveyer block, with the arguments that their author gave them."""

from typing import ClassVar

from torch import Tensor, nn

from slotfuse.models.conveyer.attention import KeysValues, Placement, self_attention, swap_layout
from slotfuse.models.conveyer.config import ConveyerConfig
from slotfuse.nn.norm import RMSNorm
from slotfuse.nn.pre_norm import add_normalize, normalize
from slotfuse.ops.swiglu import swiglu

NORM_EPS = 1e-6


class SwiGLUFFN(nn.Module):
    """``w_down(silu(w_gate(x)) * w_up(x))``, then dropout."""

    fused_parts: ClassVar = {"w_gate": nn.Linear, "w_up": nn.Linear, "w_down": nn.Linear}

    def __init__(self, d_model: int, d_ff: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.w_gate = nn.Linear(d_model, d_ff, bias=False)
        self.w_up = nn.Linear(d_model, d_ff, bias=False)
        self.w_down = nn.Linear(d_ff, d_model, bias=False)
        self.drop = nn.Dropout(dropout) if dropout > 0 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.drop(self.w_down(swiglu(self.w_gate(x), self.w_up(x))))


class ConveyerAttention(nn.Module):
    """Rotary self-attention behind an optional prefix."""

    fused_parts: ClassVar = {"qkv": nn.Linear, "proj": nn.Linear}

    def __init__(self, cfg: ConveyerConfig) -> None:
        super().__init__()
        self.n_heads = cfg.n_heads
        self.head_dim = cfg.d_model // cfg.n_heads
        self.d_model = cfg.d_model
        self.dropout = cfg.dropout
        self.qkv = nn.Linear(cfg.d_model, 3 * cfg.d_model, bias=False)
        self.proj = nn.Linear(cfg.d_model, cfg.d_model, bias=False)

    def forward(
        self,
        x: Tensor,
        cos: Tensor,
        sin: Tensor,
        attn_mask: Tensor | None = None,
        layer_kv: tuple[Tensor, Tensor] | None = None,
        return_new_kv: bool = False,
        is_causal: bool = False,
    ) -> tuple[Tensor, KeysValues | None]:
        """Map `x`, ``[B, T, D]``, and return its own keys and values if asked.

        Those and `layer_kv`, the prefix's, are ``[B, H, tokens, head_dim]``. `is_causal` takes the
        place of `attn_mask`.
        """
        at = Placement(
            cos, sin, None if is_causal else attn_mask, is_causal, returns_keys=return_new_kv
        )
        prefix = None if layer_kv is None else swap_layout(*layer_kv)
        dropout = self.dropout if self.training else 0.0
        out, own = self_attention(self.qkv(x), self.n_heads, dropout, at, prefix)
        return self.proj(out), None if own is None else swap_layout(*own)


class ConveyerBlock(nn.Module):
    """Attention and a feed-forward layer, each behind a norm and added to the stream."""

    fused_parts: ClassVar = {
        "norm1": nn.RMSNorm,
        "attn": ConveyerAttention,
        "norm2": nn.RMSNorm,
        "ffn": SwiGLUFFN,
    }

    def __init__(self, cfg: ConveyerConfig) -> None:
        super().__init__()
        self.norm1 = RMSNorm(cfg.d_model, NORM_EPS)
        self.attn = ConveyerAttention(cfg)
        self.norm2 = RMSNorm(cfg.d_model, NORM_EPS)
        self.ffn = SwiGLUFFN(cfg.d_model, cfg.d_ff, cfg.dropout)

    def forward(
        self,
        x: Tensor,
        cos: Tensor,
        sin: Tensor,
        attn_mask: Tensor | None = None,
        layer_kv: tuple[Tensor, Tensor] | None = None,
        return_new_kv: bool = False,
        is_causal: bool = False,
    ) -> tuple[Tensor, KeysValues | None]:
        """Takes and returns what `ConveyerAttention.forward` does."""
        attended, new_kv = self.attn(
            normalize(self.norm1, x),
            cos=cos,
            sin=sin,
            attn_mask=attn_mask,
            layer_kv=layer_kv,
            return_new_kv=return_new_kv,
            is_causal=is_causal,
        )
        normed, x = add_normalize(self.norm2, attended, x)
        return x + self.ffn(normed), new_kv
