"""CDM from its equations, laid out like the original, so that they share a state dict."""

from types import SimpleNamespace as CDMConfigV2  # noqa: F401

import torch
import torch.nn.functional as F
from torch import nn


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


class RoPE(nn.Module):
    def __init__(self, size, length):
        super().__init__()
        angles = torch.arange(length)[:, None] * 1e4 ** (-torch.arange(0, size, 2) / size)
        self.register_buffer("cos", angles.cos()[None, None])
        self.register_buffer("sin", angles.sin()[None, None])

    def forward(self, x):
        (a, b), length = x.chunk(2, -1), x.shape[2]
        cos, sin = self.cos[:, :, :length], self.sin[:, :, :length]
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


class Heads(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.n_heads, self.n_kv_heads = cfg.n_heads, cfg.n_kv_heads
        self.d_head, self.n_rep = cfg.d_model // cfg.n_heads, cfg.n_heads // cfg.n_kv_heads
        widths = [heads * self.d_head for heads in (cfg.n_heads, cfg.n_kv_heads, cfg.n_kv_heads)]
        self.q_proj, self.k_proj, self.v_proj = (linear(cfg.d_model, n) for n in widths)
        self.o_proj = linear(widths[0], cfg.d_model)

    def project(self, queries, sources):
        projected = self.q_proj(queries), self.k_proj(sources), self.v_proj(sources)
        return (x.unflatten(-1, (-1, self.d_head)).transpose(1, 2) for x in projected)


class CausalSelfAttention(Heads):
    def __init__(self, cfg):
        super().__init__(cfg)
        self.rope = RoPE(self.d_head, cfg.max_len)

    def forward(self, x):
        q, k, v = self.project(x, x)
        q, k = self.rope(q), self.rope(k)
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.o_proj(out.transpose(1, 2).flatten(2))


class SlotCrossAttention(Heads):
    def __init__(self, cfg):
        super().__init__(cfg)
        self.scale = self.d_head**-0.5

    def forward(self, x, slots_all):
        q, k, v = self.project(x.flatten(0, 1)[:, None], slots_all.flatten(0, 1))
        out = F.scaled_dot_product_attention(q, k, v, enable_gqa=True)
        return self.o_proj(out.reshape(*x.shape[:2], -1))


class CompetitiveDockingMemory(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.K, self.d = cfg.K, cfg.d_model
        self.route, self.eta = nn.Linear(self.d, self.K), nn.Linear(self.d, 1)
        self.write_proj = linear(self.d, self.d)
        self.slot_init = nn.Parameter(torch.zeros(self.K, self.d))

    def compute_gates(self, h):
        return self.route(h).softmax(-1) * self.eta(h).sigmoid()

    def forward(self, h):
        gates, slots = self.compute_gates(h), [self.slot_init.expand(len(h), -1, -1)]
        for gate, value in zip(gates.unbind(1), self.write_proj(h).unbind(1), strict=True):
            slots.append(slots[-1] + gate[..., None] * (value[:, None] - slots[-1]))
        return torch.stack(slots[:-1], 1), gates


class FFN(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.gate, self.up = linear(cfg.d_model, cfg.d_ff), linear(cfg.d_model, cfg.d_ff)
        self.down, self.dropout = linear(cfg.d_ff, cfg.d_model), nn.Dropout(cfg.dropout)

    def forward(self, x):
        opened = F.silu(self.gate(x))
        return self.dropout(self.down(opened * self.up(x)))


class CDMBlockV2(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.cdm, self.self_attn = CompetitiveDockingMemory(cfg), CausalSelfAttention(cfg)
        self.slot_xattn, self.ffn = SlotCrossAttention(cfg), FFN(cfg)
        for name in "sa", "sx", "cdm", "ff":
            self.add_module(f"norm_{name}", nn.RMSNorm(cfg.d_model))
        self.dropout = nn.Dropout(cfg.dropout)

    def forward(self, x, return_slots=False):
        slots, gates = self.cdm(self.norm_cdm(x))
        read = self.self_attn(self.norm_sa(x)) + self.slot_xattn(self.norm_sx(x), slots)
        x = x + self.dropout(read)
        return (x + self.ffn(self.norm_ff(x)), gates, slots)[: 2 + return_slots]


class CDMLanguageModelV2(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.cfg, self.embed = cfg, nn.Embedding(cfg.vocab_size, cfg.d_model)
        self.blocks = nn.ModuleList(CDMBlockV2(cfg) for _ in range(cfg.n_layers))
        self.norm, self.head = nn.RMSNorm(cfg.d_model), linear(cfg.d_model, cfg.vocab_size)
        self.embed.weight = self.head.weight

    def forward(self, idx):
        x, aux_loss = self.embed(idx), torch.zeros((), device=idx.device)
        for block in self.blocks:
            x, gates = block(x)
            share = F.normalize(gates.sum(1), p=1, dim=-1)
            if self.training:
                aux_loss = aux_loss + self.cfg.entropy_reg * share.xlogy(share).sum(-1).mean()
        return self.head(self.norm(x)), aux_loss
