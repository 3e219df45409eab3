"""The classes of CDM."""

from collections.abc import Iterator
from typing import Any

import torch

from slotfuse.models import cdm
from slotfuse.patching.kind import Call, Kind, activations, call, input_width

_SHORT = 5
_LONG = 512  # without gradients, to find a window or a reset that a short input would not reach
_HEADS = "q_proj k_proj v_proj o_proj n_heads n_kv_heads d_head n_rep"


def _rope(rope: Any) -> Iterator[Call]:
    max_len, pairs = rope.cos.shape[2:]
    yield call("forward", activations(2, 2, min(max_len, _LONG), 2 * pairs))
    yield call("forward_at", activations(2, 2, 1, 2 * pairs), max_len - 1)


def _self_attention(attention: Any) -> Iterator[Call]:
    width, max_len = input_width(attention.q_proj), _max_len(attention)
    past = [activations(2, attention.n_kv_heads, 3, attention.d_head) for _ in "kv"]
    yield call("forward", activations(2, min(max_len, _SHORT), width))
    yield Call("forward", (activations(1, min(max_len, _LONG), width),), gradients=False)
    yield call("forward_cached", activations(2, 1, width), past, min(max_len - 1, 3))


def _memory(memory: Any) -> Iterator[Call]:
    yield call("compute_gates", activations(2, _SHORT, memory.d))
    yield call("forward", activations(2, _SHORT, memory.d))
    yield Call("forward", (activations(1, _LONG // 4 + 2, memory.d),), gradients=False)
    yield call("step", activations(2, memory.d), activations(2, memory.K, memory.d))


def _slot_attention(attention: Any) -> Iterator[Call]:
    width = input_width(attention.q_proj)
    yield call("forward", activations(2, 3, width), activations(2, 3, 4, width))


def _feed_forward(ffn: Any) -> Iterator[Call]:
    yield call("forward", activations(2, _SHORT, input_width(ffn.gate)))


def _block(block: Any) -> Iterator[Call]:
    slots, width = block.cdm.slot_init.shape
    x = activations(2, min(_max_len(block.self_attn), _SHORT), width)
    yield call("forward", x)
    yield Call("forward", (x, True), gradients=False)
    step = activations(2, 1, width), activations(2, slots, width), None, 0
    yield Call("forward_step", step, gradients=False)


class _Numerals:
    """A tokenizer."""

    def decode(self, ids: list[int], skip_special_tokens: bool = False) -> str:
        return f" {ids} {skip_special_tokens} "


def _model(model: Any) -> Iterator[Call]:
    idx = torch.randint(model.cfg.vocab_size, (3, min(model.cfg.max_len, _SHORT)))
    sampling = {"temperature": 3.0, "top_k": 7}
    yield call("forward", idx)
    yield Call("generate", (idx, 3), sampling, gradients=False)
    yield Call("generate_with_slots", (idx, 2, _Numerals()), sampling, gradients=False)
    # The original's defects show from its second token on.
    yield Call("generate_fast", (idx, 1), sampling, gradients=False)


def _max_len(attention: Any) -> int:
    return attention.rope.cos.shape[2]


def _match_tables(attention: Any) -> None:
    """Ours keep float32 tables through a cast, which the original's attention cannot take."""
    dtype = next(attention.parameters()).dtype
    if dtype.is_floating_point:
        attention.rope.to(dtype)


KINDS = (
    Kind(cdm.RoPE, "cos sin", _rope, extras=("positions",), standalone=False),
    Kind(cdm.CausalSelfAttention, f"{_HEADS} rope", _self_attention, restore=_match_tables),
    Kind(cdm.SlotCrossAttention, f"{_HEADS} scale", _slot_attention),
    Kind(cdm.CompetitiveDockingMemory, "route eta write_proj slot_init K d", _memory),
    Kind(cdm.FFN, "gate up down dropout", _feed_forward, standalone=False),
    Kind(
        cdm.CDMBlockV2,
        "cdm self_attn slot_xattn ffn norm_sa norm_sx norm_cdm norm_ff dropout",
        _block,
    ),
    Kind(
        cdm.CDMLanguageModelV2,
        "cfg embed blocks norm head",
        _model,
        extras=("targets",),
        config=cdm.CDMConfigV2,
        repairs=(
            "CDM: generate_fast no longer drops the last prompt token's write, and equals generate",
            "CDM: generate_fast slides its window past max_len instead of crashing",
            "CDM: generate_fast(max_new=0) adds no token",
        ),
    ),
)
