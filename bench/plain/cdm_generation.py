"""Greedy generation for `bench.plain.cdm`, with a cache of keys, values and slots."""

import torch
import torch.nn.functional as F

from bench.plain import ops


def generate(model, prompt, new):
    """The `new` tokens that follow `prompt`."""
    caches, tokens, known = [{} for _ in model.blocks], [prompt], 0
    for _ in range(new):
        x = model.embed(tokens[-1])
        for block, cache in zip(model.blocks, caches, strict=True):
            slots = _slots(block.cdm, block.norm_cdm(x), cache)
            read = _attend(block.self_attn, block.norm_sa(x), cache, known)
            x = x + read + block.slot_xattn(block.norm_sx(x), slots)
            x = x + block.ffn(block.norm_ff(x))
        known += x.shape[1]
        tokens.append(model.head(model.norm(x[:, -1:])).argmax(-1))
    return torch.cat(tokens[1:], 1)


def _slots(memory, x, cache):
    slots = [cache.get("slots", memory.slot_init.expand(len(x), -1, -1))]
    gates, values = memory.compute_gates(x), memory.write_proj(x)
    for gate, value in zip(gates.unbind(1), values.unbind(1), strict=True):
        slots.append(torch.lerp(slots[-1], value[:, None], gate[..., None]))
    cache["slots"] = slots.pop()
    return torch.stack(slots, 1)


def _attend(attention, x, cache, known):
    q, k, v = attention.project(x, x)
    tables = attention.rope.cos, attention.rope.sin
    cos, sin = (table[0, 0, known : known + x.shape[1]] for table in tables)
    q, k = ops.rotate(q, cos, sin), ops.rotate(k, cos, sin)
    if known:
        k, v = torch.cat([cache["k"], k], 2), torch.cat([cache["v"], v], 2)
    cache.update(k=k, v=v)
    read = F.scaled_dot_product_attention(q, k, v, is_causal=not known, enable_gqa=True)
    return attention.o_proj(read.transpose(1, 2).flatten(2))
