"""The classes of CDM."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from slotfuse.models import cdm
from slotfuse.models.cdm.memory import largest_gate
from slotfuse.patching.kind import Calls, Kind, activations, inputs_for

_PROJECTIONS = "q_proj k_proj v_proj o_proj"
_HEADS = "n_heads n_kv_heads d_head n_rep"
_BUILDS_SLOTS = "its block builds every token's slots, and generation runs without a cache"


def _length(rope: Any) -> int:
    return min(rope.cos.shape[2], 5)


def _rope(rope: Any) -> Calls:
    x = activations(2, 2, _length(rope), 2 * rope.cos.shape[3])
    return {"forward": (x,), "forward_at": (x[:, :, :1], _length(rope) - 1)}


def _self_attention(attention: Any) -> Calls:
    x = inputs_for(attention.q_proj, 2, _length(attention.rope))
    past = [activations(2, attention.n_kv_heads, 3, attention.d_head) for _ in "kv"]
    return {"forward": (x,), "forward_cached": (x[:, :1], past, x.shape[1] - 1)}


def _memory(memory: Any) -> Calls:
    h = activations(2, 5, memory.d)
    return {"forward": (h,), "step": (h[:, 0], activations(2, memory.K, memory.d))}


def _rule_problem(memory: Any, rule: Callable[[Tensor], Tensor]) -> str | None:
    """The original takes any gates that broadcast. Ours decays by the logarithm of 1 - gate."""
    h = torch.randn(2, 8, memory.d) * torch.logspace(-1, 2, 8)[:, None]
    for training in (True, False):
        memory.train(training)
        gates = rule(h)
        if gates.shape != (*h.shape[:2], memory.K):
            return "its gates are not one number for each token and slot"
        if not ((gates >= 0) & (gates <= largest_gate(gates.dtype))).all():
            return "its gates are not always from 0 to 1"
    return None


def _other_shapes(memory: Any) -> Iterator[str]:
    """The original would broadcast these."""
    widths = [part.out_features for part in memory.eta.modules() if isinstance(part, nn.Linear)]
    if widths[-1:] != [1]:
        yield "its eta is not one number for each token"
    if memory.slot_init.shape != (memory.K, memory.d):
        yield "its slot_init is not one row for each slot"


def _other_shapes_v3(memory: Any) -> Iterator[str]:
    yield from _other_shapes(memory)
    if memory.log_alpha.shape != (memory.K,):
        yield "its log_alpha is not one number for each slot"


def _block(block: Any) -> Calls:
    slots, width = block.cdm.slot_init.shape
    x = activations(2, _length(block.self_attn.rope), width)
    return {"forward": (x,), "forward_step": (x[:, :1], activations(2, slots, width), None, 0)}


def _model(model: Any) -> Calls:
    return {"forward": (torch.randint(model.cfg.vocab_size, (2, min(model.cfg.max_len, 5))),)}


def _match_tables(attention: Any) -> None:
    """Ours keep float32 tables through a cast, which the original's attention cannot take."""
    dtype = next(attention.parameters()).dtype
    if dtype.is_floating_point:
        attention.rope.to(dtype)


_MEMORY = Kind(
    cdm.CompetitiveDockingMemory,
    parts="route eta write_proj slot_init",
    settings="K d",
    cost=f"its scan is a Python loop over the tokens, {_BUILDS_SLOTS}",
    probe=_memory,
    misfits=_other_shapes,
    rule="compute_gates",
    rule_problem=lambda memory: _rule_problem(memory, memory.compute_gates),
)
_BLOCK = Kind(
    cdm.CDMBlockV2,
    parts="cdm self_attn slot_xattn ffn norm_sa norm_sx norm_cdm norm_ff dropout",
    cost="it builds every token's slots, and generation runs without a cache",
    probe=_block,
)
_MODEL = Kind(
    cdm.CDMLanguageModelV2,
    parts="embed blocks norm head",
    settings="cfg",
    cost="it has neither the fused loss behind targets= nor slotfuse's cached generation",
    probe=_model,
    independent=(
        "generate",
        "generate_fast",
        "generate_with_slots",
        "param_count",
        "_init_weights",
    ),
    repairs=dict.fromkeys(
        [
            "CDM: generate_fast no longer drops the last prompt token's write, and equals generate",
            "CDM: generate_fast slides its window past max_len instead of crashing",
            "CDM: generate_fast(max_new=0) adds no token",
        ],
        "generate_fast",
    ),
)

KINDS = (
    Kind(
        cdm.RoPE,
        settings="cos sin",
        cost="queries and keys are rotated in many launches, and generation runs without a cache",
        probe=_rope,
        distinctive=False,
    ),
    Kind(
        cdm.CausalSelfAttention,
        parts=f"{_PROJECTIONS} rope",
        settings=_HEADS,
        cost="its block's projections run one by one, and generation runs without a cache",
        probe=_self_attention,
        restore=_match_tables,
    ),
    Kind(
        cdm.SlotCrossAttention,
        parts=_PROJECTIONS,
        settings=f"{_HEADS} scale",
        cost=_BUILDS_SLOTS,
        probe=lambda m: {"forward": (inputs_for(m.q_proj, 2, 3), inputs_for(m.k_proj, 2, 3, 4))},
    ),
    Kind(
        cdm.FFN,
        parts="gate up down dropout",
        cost="its projections and its activation run one by one",
        probe=lambda ffn: {"forward": (inputs_for(ffn.gate, 2, 5),)},
        distinctive=False,
    ),
    _MEMORY,
    _BLOCK,
    _MODEL,
    replace(
        _MEMORY,
        ours=cdm.CompetitiveDockingMemoryV3,
        parts=f"{_MEMORY.parts} log_alpha",
        misfits=_other_shapes_v3,
        rule="compute_gates_and_route",
        rule_problem=lambda m: _rule_problem(m, lambda h: m.compute_gates_and_route(h)[0]),
    ),
    replace(_BLOCK, ours=cdm.CDMBlockV3),
    replace(
        _MODEL,
        ours=cdm.CDMLanguageModelV3,
        independent=(*_MODEL.independent, "get_alpha_stats"),
        misfits=lambda model: [] if hasattr(model.cfg, "lbl_coeff") else ["it has no lbl_coeff"],
        repairs={
            "CDM V3: generate_fast no longer caches the last prompt token twice, and equals "
            "generate": "generate_fast",
            "CDM V3: generate_fast goes on past max_len instead of crashing": "generate_fast",
        },
    ),
)
