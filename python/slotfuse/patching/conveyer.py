"""The classes of Conveyer."""

from collections.abc import Iterator
from typing import Any

import torch

from slotfuse.models import conveyer
from slotfuse.models.conveyer.layers import ConveyerAttention, ConveyerBlock, SwiGLUFFN
from slotfuse.models.conveyer.rotary import RotaryEmbedding
from slotfuse.models.conveyer.state import BeltState, BeltStepOutput, PrefixKVCache
from slotfuse.nn.norm import RMSNorm
from slotfuse.patching.kind import Call, Kind, activations, call, input_width
from slotfuse.patching.probe import CPU

_TOKENS = 4
_PREFIX = 3
_LONG = 256  # without gradients, to find a window that a short input would not reach


def _norm(norm: Any) -> Iterator[Call]:
    x = activations(2, _TOKENS, *norm.weight.shape)
    yield call("forward", x)
    yield Call("forward", (1e-3 * x.detach(),), gradients=False)  # where eps counts


def _as_torch_norm(norm: Any) -> dict[str, Any]:
    return {"normalized_shape": tuple(norm.weight.shape), "elementwise_affine": True}


def _rope(rope: Any) -> Iterator[Call]:
    # Tables that were ever cast to half precision stay rounded, and are among what we repair.
    table = rope.cos_cached
    rounded = any(torch.equal(table, table.to(t).float()) for t in (torch.bfloat16, torch.half))
    positions = torch.arange(table.shape[0])
    yield Call("get_cos_sin", (positions,), gradients=False, tolerance=4e-3 if rounded else 3e-4)


def _feed_forward(ffn: Any) -> Iterator[Call]:
    yield call("forward", activations(2, _TOKENS, input_width(ffn.w_gate)))


def _attention(attention: Any) -> Iterator[Call]:
    def inputs(batch: int, length: int) -> tuple[torch.Tensor, ...]:
        angles = torch.randn(length, attention.head_dim // 2)
        return activations(batch, length, attention.d_model), angles.cos(), angles.sin()

    prefix = [activations(2, attention.n_heads, _PREFIX, attention.head_dim) for _ in "kv"]
    mask = torch.ones(1, 1, _TOKENS, _PREFIX + _TOKENS, dtype=torch.bool).tril(_PREFIX + 1)
    yield call("forward", *inputs(2, _TOKENS), attn_mask=mask, layer_kv=prefix, return_new_kv=True)
    yield call("forward", *inputs(2, _TOKENS), is_causal=True)
    yield Call("forward", inputs(1, _LONG), gradients=False)


def _block(block: Any) -> Iterator[Call]:
    return (call for call in _attention(block.attn) if call.gradients)


def _model(model: Any) -> Iterator[Call]:
    slots, width, vocab, heads = model.belt_size, model.d_model, model.vocab_size, model.cfg.n_heads
    tokens = torch.randint(vocab, (1, _TOKENS))
    layers = [[activations(1, heads, _PREFIX, width // heads) for _ in model.blocks] for _ in "kv"]
    cache = PrefixKVCache(layers[0], layers[1], _PREFIX)
    belt = BeltState(activations(1, slots, width), activations(1, slots, width), _PREFIX)
    shapes = [(slots, vocab)] * 2 + [(slots, width)] * 4 + [(slots,), (width,), (vocab,)]
    step = BeltStepOutput(*(activations(2, *shape) for shape in shapes))
    clamp = torch.randint(vocab, (2, slots)), torch.rand(2, slots) < 0.3

    yield call("spawn_raw_dough", 2, 3, CPU)
    yield call("init_empty_belt", 2, 5, CPU, deterministic=True)
    yield call("compose_dough_inputs", belt, (slots + 1) // 2)
    yield call("shift_belt_left", step, 5)
    yield call("shift_belt_left", step, 5, True, *clamp)
    yield call("forward_causal_and_cache", tokens, 2)
    yield call("prefill_prefix", tokens, cache)
    yield call("forward_belt", belt, cache)
    yield Call("prefill_prefix", (tokens,), gradients=False)
    yield Call("append_committed_token", (tokens[:, 0], cache), gradients=False)
    yield Call("forward_belt", (belt, None, 1), gradients=False)


KINDS = (
    Kind(RMSNorm, "weight eps", _norm, standalone=False, attach=_as_torch_norm),
    Kind(
        RotaryEmbedding,
        "head_dim max_seq_len theta inv_freq cos_cached sin_cached",
        _rope,
        standalone=False,
        repairs=("Conveyer: rotary angles stay in float32 after .bfloat16() or .half()",),
    ),
    Kind(SwiGLUFFN, "w_gate w_up w_down drop", _feed_forward, standalone=False),
    Kind(
        ConveyerAttention, "qkv proj n_heads head_dim d_model dropout", _attention, standalone=False
    ),
    Kind(ConveyerBlock, "norm1 attn norm2 ffn", _block),
    Kind(
        conveyer.ConveyerDiffusionLM,
        "cfg belt_size front_slots d_model vocab_size tok_emb lm_head slot_emb m_init dough_norm "
        "rope blocks final_norm thought_cand thought_gate shift_head expand_head "
        "tau_schedule alpha_schedule target_offsets shift_prior",
        _model,
        helpers=("_build_belt_mask",),
        config=conveyer.ConveyerConfig,
    ),
)
