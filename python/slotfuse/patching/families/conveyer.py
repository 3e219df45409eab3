"""The classes of Conveyer."""

from typing import Any

import torch
from torch import Tensor

from slotfuse.models import conveyer
from slotfuse.nn.norm import RMSNorm
from slotfuse.nn.rotary import rotary_frequencies, rotary_phases
from slotfuse.patching.kind import Calls, Kind, activations, inputs_for

_TOKENS, _PREFIX = 4, 3
_BLOCK_IS_CALLED = "its block runs unfused at every tick"


def _rope_tables(rope: Any) -> dict[str, Tensor]:
    positions = torch.arange(len(rope.cos_cached), device="cpu")
    cos, sin = rotary_phases(positions, rope.head_dim, rope.theta)
    frequencies = rotary_frequencies(rope.head_dim, rope.theta, "cpu")
    return {"inv_freq": frequencies, "cos_cached": cos, "sin_cached": sin}


def _schedules(model: Any) -> dict[str, Tensor]:
    ours = conveyer.ConveyerDiffusionLM
    return dict(zip(ours.table_names, ours.make_tables(model), strict=True))


def _attention(attention: Any) -> Calls:
    x, angles = (
        activations(2, _TOKENS, attention.d_model),
        torch.randn(_TOKENS, attention.head_dim // 2),
    )
    mask = torch.ones(1, 1, _TOKENS, _PREFIX + _TOKENS, dtype=torch.bool).tril(_PREFIX + 1)
    prefix = [activations(2, attention.n_heads, _PREFIX, attention.head_dim) for _ in "kv"]
    return {"forward": (x, angles.cos(), angles.sin(), mask, prefix, True)}


def _model(model: Any) -> Calls:
    slots, width, vocab, heads = model.belt_size, model.d_model, model.vocab_size, model.cfg.n_heads
    tokens = torch.randint(vocab, (1, _TOKENS))
    layers = [[activations(1, heads, _PREFIX, width // heads) for _ in model.blocks] for _ in "kv"]
    cache = conveyer.PrefixKVCache(layers[0], layers[1], _PREFIX)
    belt = conveyer.BeltState(activations(1, slots, width), activations(1, slots, width), _PREFIX)
    shapes = [(slots, vocab)] * 2 + [(slots, width)] * 4 + [(slots,), (width,), (vocab,)]
    step = conveyer.BeltStepOutput(*(torch.rand(2, *shape, requires_grad=True) for shape in shapes))
    clamp = torch.randint(vocab, (2, slots)), torch.rand(2, slots) < 0.3
    return {
        "init_empty_belt": (2, 5, tokens.device),
        "forward_causal_and_cache": (tokens, 2),
        "prefill_prefix": (tokens,),
        "append_committed_token": (tokens[:, 0], cache),
        "forward_belt": (belt, cache),
        "shift_belt_left": (step, 5, False, *clamp),
    }


KINDS = (
    Kind(
        RMSNorm,
        parts="weight",
        settings="eps",
        cost="it takes several launches in place of one",
        probe=lambda norm: {"forward": (1e-2 * activations(2, _TOKENS, *norm.weight.shape),)},
        distinctive=False,
        attach=lambda norm: {"normalized_shape": (*norm.weight.shape,), "elementwise_affine": True},
    ),
    Kind(
        conveyer.RotaryEmbedding,
        settings="head_dim max_seq_len theta inv_freq cos_cached sin_cached",
        cost="each pass may wait for the GPU to size the tables, and cannot be captured",
        probe=lambda rope: {"get_cos_sin": (torch.arange(len(rope.cos_cached)),)},
        distinctive=False,
        tables=_rope_tables,
        repairs={
            "Conveyer: rotary angles stay in float32 after .bfloat16() or .half()": "get_cos_sin"
        },
    ),
    Kind(
        conveyer.SwiGLUFFN,
        parts="w_gate w_up w_down drop",
        cost=_BLOCK_IS_CALLED,
        probe=lambda ffn: {"forward": (inputs_for(ffn.w_gate, 2, _TOKENS),)},
        distinctive=False,
    ),
    Kind(
        conveyer.ConveyerAttention,
        parts="qkv proj",
        settings="n_heads head_dim d_model dropout",
        cost=f"it copies the prefix's keys and values, and {_BLOCK_IS_CALLED}",
        probe=_attention,
        distinctive=False,
    ),
    Kind(
        conveyer.ConveyerBlock,
        parts="norm1 attn norm2 ffn",
        cost="it runs unfused at every tick",
        probe=lambda block: _attention(block.attn),
    ),
    Kind(
        conveyer.ConveyerDiffusionLM,
        parts="tok_emb lm_head slot_emb m_init dough_norm rope blocks final_norm thought_cand "
        "thought_gate shift_head expand_head",
        settings="cfg belt_size front_slots d_model vocab_size tau_schedule alpha_schedule "
        "target_offsets shift_prior",
        cost="its belt shifts unfused, and it gains neither the rollout loss nor generate",
        probe=_model,
        independent=("forward", "generate", "num_parameters", "_init_weights"),
        tables=_schedules,
    ),
)
