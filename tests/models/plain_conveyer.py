"""Conveyer from its equations, with the original's names, so that `patch` has something to work on
where the original is not at hand."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from slotfuse.models.conveyer import BeltStepOutput, PrefixKVCache

NOISE = 0.02


@dataclass
class BeltState:
    e_soft: torch.Tensor
    m_thought: torch.Tensor
    tick: int


class RMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), 1e-6

    def forward(self, x):
        return F.rms_norm(x, x.shape[-1:], self.weight.to(x.dtype), self.eps)


class RotaryEmbedding(nn.Module):
    def __init__(self, size, length, theta):
        super().__init__()
        self.head_dim, self.max_seq_len, self.theta = size, length, theta
        speeds = theta ** (-torch.arange(0, size, 2) / size)
        angles = torch.arange(length)[:, None] * speeds
        tables = {"inv_freq": speeds, "cos_cached": angles.cos(), "sin_cached": angles.sin()}
        for name, table in tables.items():
            self.register_buffer(name, table, persistent=False)

    def get_cos_sin(self, positions):
        return self.cos_cached[positions], self.sin_cached[positions]


def turned(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


class SwiGLUFFN(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.w_gate, self.w_up = (nn.Linear(cfg.d_model, cfg.d_ff, bias=False) for _ in range(2))
        self.w_down, self.drop = nn.Linear(cfg.d_ff, cfg.d_model, bias=False), nn.Identity()

    def forward(self, x):
        opened = F.silu(self.w_gate(x))
        return self.drop(self.w_down(opened * self.w_up(x)))


class ConveyerAttention(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.d_model, self.n_heads, self.dropout = cfg.d_model, cfg.n_heads, 0.0
        self.head_dim = self.d_model // self.n_heads
        self.qkv, self.proj = (nn.Linear(self.d_model, n * self.d_model, False) for n in (3, 1))

    def forward(
        self, x, cos, sin, attn_mask=None, layer_kv=None, return_new_kv=False, is_causal=False
    ):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.n_heads, -1)).permute(2, 0, 3, 1, 4)
        own = seen = turned(k, cos, sin), v
        if layer_kv is not None:
            seen = [torch.cat(pair, 2) for pair in zip(layer_kv, own, strict=True)]
        mask = None if is_causal else attn_mask
        out = F.scaled_dot_product_attention(turned(q, cos, sin), *seen, mask, is_causal=is_causal)
        return self.proj(out.transpose(1, 2).flatten(2)), own if return_new_kv else None


class ConveyerBlock(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.norm1, self.attn = RMSNorm(cfg.d_model), ConveyerAttention(cfg)
        self.norm2, self.ffn = RMSNorm(cfg.d_model), SwiGLUFFN(cfg)

    def forward(
        self, x, cos, sin, attn_mask=None, layer_kv=None, return_new_kv=False, is_causal=False
    ):
        read, own = self.attn(
            self.norm1(x), cos, sin, attn_mask, layer_kv, return_new_kv, is_causal
        )
        x = x + read
        return x + self.ffn(self.norm2(x)), own


class ConveyerDiffusionLM(nn.Module):
    """Only the default switches, and a belt that is longer than its front."""

    def __init__(self, cfg):
        super().__init__()
        self.cfg, self.vocab_size, self.d_model = cfg, cfg.vocab_size, cfg.d_model
        self.belt_size, self.front_slots = cfg.belt_size, cfg.front_conveyer_slots
        width, planning = cfg.d_model, cfg.belt_size - self.front_slots
        self.tok_emb = nn.Embedding(cfg.vocab_size, width)
        self.lm_head = nn.Linear(width, cfg.vocab_size, bias=False)
        self.tok_emb.weight = self.lm_head.weight
        self.slot_emb = nn.Embedding(cfg.belt_size, width)
        self.m_init = nn.Parameter(torch.zeros(width))
        self.dough_norm, self.final_norm = RMSNorm(width), RMSNorm(width)
        self.rope = RotaryEmbedding(width // cfg.n_heads, cfg.max_seq_len, cfg.rope_theta)
        self.blocks = nn.ModuleList(ConveyerBlock(cfg) for _ in range(cfg.n_layers))
        self.thought_cand, self.thought_gate = (nn.Linear(width, width, b) for b in (False, True))
        self.shift_head, self.expand_head = nn.Linear(width, 1), nn.Linear(2 * width, width, False)
        depth, slot = torch.linspace(0, 1, cfg.belt_size), torch.arange(cfg.belt_size)
        schedules = {
            "tau_schedule": cfg.tau_min + depth**cfg.tau_gamma * (cfg.tau_max - cfg.tau_min),
            "alpha_schedule": depth,
            "target_offsets": slot
            + (cfg.plan_horizon_stride - 1) * (slot - self.front_slots).relu(),
            "shift_prior": F.pad(
                torch.linspace(-0.3, -1.5, planning), (self.front_slots, 0), value=6
            ),
        }
        for name, schedule in schedules.items():
            self.register_buffer(name, schedule, persistent=False)

    def through_blocks(self, x, positions, cache, **masking):
        cos, sin = self.rope.get_cos_sin(positions)
        layers = []
        for index, block in enumerate(self.blocks):
            past = cache and (cache.k_cache[index], cache.v_cache[index])
            x, own = block(x, cos, sin, layer_kv=past, return_new_kv=True, **masking)
            layers.append([torch.cat(p, 2) for p in zip(past, own, strict=True)] if past else own)
        return self.final_norm(x), list(zip(*layers, strict=True))

    def read_tokens(self, tokens, cache):
        known = cache.seq_len if cache else 0
        places = torch.arange(known + tokens.shape[1])
        x = self.dough_norm(self.tok_emb(tokens) + self.slot_emb.weight[0])
        return self.through_blocks(
            x, places[known:], cache, attn_mask=places <= places[known:, None]
        )

    def forward_causal_and_cache(self, seq_tokens, prefix_len):
        hidden, both = self.read_tokens(seq_tokens, None)
        keys, values = ([x[:, :, :prefix_len] for x in layers] for layers in both)
        return self.lm_head(hidden), PrefixKVCache(keys, values, prefix_len)

    def append_committed_token(self, token_ids, kv_cache):
        keys, values = self.read_tokens(token_ids[:, None], kv_cache)[1]
        return PrefixKVCache(list(keys), list(values), kv_cache.seq_len + 1)

    def spawn_raw_dough(self, batch_size, num_slots, device, deterministic=False):
        means = self.tok_emb.weight.mean(0), self.m_init
        spreads = self.cfg.spawn_noise_std, self.cfg.thought_noise_std
        draw = torch.zeros if deterministic or not spreads[0] else torch.randn
        return tuple(
            mean + NOISE * spread * draw(batch_size, num_slots, self.d_model, dtype=mean.dtype)
            for mean, spread in zip(means, spreads, strict=True)
        )

    def init_empty_belt(self, batch_size, tick, device, deterministic=False):
        channels = self.spawn_raw_dough(batch_size, self.belt_size, device, deterministic)
        return BeltState(*channels, tick)

    def forward_belt(self, belt, kv_cache=None):
        x = belt.e_soft + self.alpha_schedule[:, None] * belt.m_thought + self.slot_emb.weight
        hidden, _ = self.through_blocks(
            self.dough_norm(x), belt.tick + self.target_offsets, kv_cache
        )
        logits, front = self.lm_head(hidden), self.front_slots
        probs = (logits / self.tau_schedule[:, None]).softmax(-1)
        fresh, keep = self.thought_cand(hidden), self.thought_gate(hidden).sigmoid()
        moves = (self.shift_head(hidden)[..., 0] + self.shift_prior).sigmoid()
        return BeltStepOutput(
            logits,
            probs,
            probs @ self.tok_emb.weight,
            fresh,
            keep,
            fresh + keep * (belt.m_thought - fresh),
            F.pad(moves[:, front:], (front, 0), value=1),
            self.expand_head(hidden[:, front - 1 : front + 1].flatten(1)),
            logits[:, 0],
        )

    def shift_belt_left(self, step_out, current_tick):
        e, m, front = step_out.e_soft, step_out.m_updated, self.front_slots
        new_e, new_m = self.spawn_raw_dough(len(e), 1, e.device)
        moves = step_out.shift_prob[..., None]
        e = e + moves * (torch.cat([e[:, 1:], new_e], 1) - e)
        after = m + moves * (torch.cat([m[:, 1:], new_m], 1) - m)
        bud = step_out.expand_cand
        after[:, front - 1] = bud + moves[:, front] * (m[:, front] - bud)
        return BeltState(e, after, current_tick + 1)
