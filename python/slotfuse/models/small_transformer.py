"""A plain causal transformer, around which `slotfuse train n-transformer` puts the coupler."""

from dataclasses import dataclass

from torch import Tensor, nn

from slotfuse.nn.attention import attend
from slotfuse.nn.feed_forward import GatedFeedForward
from slotfuse.nn.norm import AddRMSNorm, RMSNorm
from slotfuse.nn.projections import fuse
from slotfuse.nn.rotary import RotaryEmbedding
from slotfuse.precision import product_dtype


@dataclass
class SmallTransformerConfig:
    vocab_size: int = 256
    d_model: int = 512
    n_layers: int = 4
    n_heads: int = 8
    d_ff: int = 1408
    max_len: int = 512


class SmallTransformer(nn.Module):
    """Pre-norm blocks with rotary attention and SwiGLU. Maps tokens to ``(hidden, logits)``."""

    def __init__(self, cfg: SmallTransformerConfig) -> None:
        super().__init__()
        if cfg.d_model % cfg.n_heads:
            raise ValueError(
                f"SmallTransformerConfig: n_heads must divide d_model = {cfg.d_model}, "
                f"got {cfg.n_heads}"
            )
        self.cfg = cfg
        self.embed = nn.Embedding(cfg.vocab_size, cfg.d_model)
        self.rotary = RotaryEmbedding(cfg.d_model // cfg.n_heads, cfg.max_len)
        self.blocks = nn.ModuleList(_TransformerBlock(cfg) for _ in range(cfg.n_layers))
        self.norm = RMSNorm(cfg.d_model, eps=1e-6)
        self.head = nn.Linear(cfg.d_model, cfg.vocab_size, bias=False)
        for weight in self.parameters():
            if weight.dim() == 2:
                nn.init.normal_(weight, std=0.02)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, self.rotary)
        hidden = self.norm(x)
        return hidden, self.head(hidden)


class _TransformerBlock(nn.Module):
    def __init__(self, cfg: SmallTransformerConfig) -> None:
        super().__init__()
        self.n_heads = cfg.n_heads
        self.attention_norm = RMSNorm(cfg.d_model, eps=1e-6)
        self.qkv = nn.Linear(cfg.d_model, 3 * cfg.d_model, bias=False)
        self.out = nn.Linear(cfg.d_model, cfg.d_model, bias=False)
        self.ffn_norm = AddRMSNorm(cfg.d_model, eps=1e-6)
        self.gate = nn.Linear(cfg.d_model, cfg.d_ff, bias=False)
        self.up = nn.Linear(cfg.d_model, cfg.d_ff, bias=False)
        self.down = nn.Linear(cfg.d_ff, cfg.d_model, bias=False)

    def forward(self, x: Tensor, rotary: RotaryEmbedding) -> Tensor:
        packed = self.qkv(self.attention_norm(x, out_dtype=product_dtype(x)))
        q, k, v = packed.unflatten(-1, (3, self.n_heads, -1)).unbind(2)
        q, k = rotary(q, k)
        normed, x = self.ffn_norm(self.out(attend(q, k, v, causal=True).flatten(2)), x)
        return x + GatedFeedForward(fuse(self.gate, self.up), fuse(self.down))(normed)


_Block = _TransformerBlock  # its name in models that 0.1.0 pickled
