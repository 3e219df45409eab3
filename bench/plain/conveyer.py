"""Conveyer's methods over the weights of a model with the default switches and no noise."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

from bench.plain import ops
from slotfuse.models.conveyer import PrefixKVCache


class PlainConveyer(nn.Module):
    """Of `model` it calls only the `nn.Linear` and `nn.Embedding` layers."""

    def __init__(self, model):
        super().__init__()
        self.model, self.tok_emb = model, model.tok_emb
        self.front_slots = model.front_slots
        self.target_offsets, self.alpha_schedule = model.target_offsets, model.alpha_schedule
        size = model.d_model // model.cfg.n_heads
        exponents = torch.arange(0, size, 2, device=model.m_init.device) / size
        self.frequencies = model.cfg.rope_theta**-exponents

    def _trunk(self, x, positions, cache, causal):
        """The hidden states, and the cache with the keys and values of `x` appended."""
        model, angles = self.model, positions[:, None] * self.frequencies
        cos, sin, keys, values = angles.cos(), angles.sin(), [], []
        x = ops.rms_norm(x, model.dough_norm.weight)
        for layer, block in enumerate(model.blocks):
            packed = block.attn.qkv(ops.rms_norm(x, block.norm1.weight))
            q, k, v = packed.unflatten(-1, (3, model.cfg.n_heads, -1)).permute(2, 0, 3, 1, 4)
            q, k = ops.rotate(q, cos, sin), ops.rotate(k, cos, sin)
            if cache is not None:
                k = torch.cat([cache.k_cache[layer], k], 2)
                v = torch.cat([cache.v_cache[layer], v], 2)
            keys.append(k)
            values.append(v)
            read = F.scaled_dot_product_attention(q, k, v, is_causal=causal)
            x = x + block.attn.proj(read.transpose(1, 2).flatten(2))
            normed, ffn = ops.rms_norm(x, block.norm2.weight), block.ffn
            x = x + ffn.w_down(F.silu(ffn.w_gate(normed)) * ffn.w_up(normed))
        return ops.rms_norm(x, model.final_norm.weight), PrefixKVCache(keys, values, k.shape[2])

    def _encode(self, tokens, cache=None):
        """A whole sequence, or one token behind a cache."""
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        x = self.tok_emb(tokens) + self.model.slot_emb.weight[0]
        return self._trunk(x, positions + (cache.seq_len if cache else 0), cache, cache is None)

    def forward_causal_and_cache(self, tokens, prefix_len):
        hidden, cache = self._encode(tokens[:, :prefix_len])
        return self.model.lm_head(hidden), cache

    def prefill_prefix(self, tokens):
        return self._encode(tokens)[1]

    def append_committed_token(self, token, cache):
        return self._encode(token[:, None], cache)[1]

    def _spawn(self, *shape):
        return [x.expand(*shape, -1) for x in (self.tok_emb.weight.mean(0), self.model.m_init)]

    def init_empty_belt(self, batch, tick, device):
        e, m = self._spawn(batch, self.model.belt_size)
        return SimpleNamespace(e_soft=e, m_thought=m, tick=tick)

    def forward_belt(self, belt, cache):
        model, front = self.model, self.front_slots
        x = belt.e_soft + self.alpha_schedule[:, None] * belt.m_thought + model.slot_emb.weight
        hidden, _ = self._trunk(x, belt.tick + self.target_offsets, cache, causal=False)
        logits, gate = model.lm_head(hidden), model.thought_gate(hidden).sigmoid()
        probs = (logits / model.tau_schedule[:, None]).softmax(-1)
        return SimpleNamespace(
            logits=logits,
            probs=probs,
            e_soft=probs @ self.tok_emb.weight,
            gate=gate,
            m_updated=gate * belt.m_thought + (1 - gate) * model.thought_cand(hidden),
            shift_prob=(model.shift_head(hidden)[..., 0] + model.shift_prior).sigmoid(),
            expand_cand=model.expand_head(hidden[:, front - 1 : front + 1].flatten(1)),
            slot0_logits=logits[:, 0],
        )

    def shift_belt_left(self, out, tick, clamp_tokens=None, clamp_mask=None):
        moving = out.e_soft, out.m_updated, out.shift_prob, out.expand_cand
        e, m = ops.belt_shift(*moving, *self._spawn(len(out.e_soft)), self.front_slots)
        if clamp_tokens is not None:
            e = torch.where(clamp_mask[..., None], self.tok_emb(clamp_tokens), e)
        return SimpleNamespace(e_soft=e, m_thought=m, tick=tick + 1, rest=ops.shifted_copies(out))
