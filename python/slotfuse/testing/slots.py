"""The cases of the slot memory's scans and reads."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

import slotfuse
from slotfuse.testing import gates as gates_case
from slotfuse.testing.case import Case, Inputs, Results, Sizes, randn

Tensors = tuple[Tensor, ...]


def each_sequence(
    run: Callable[[list[Tensor], list[Tensor]], Tensors],
    tokens: list[Tensor],
    states: list[Tensor],
    cu_seqlens: Tensor | None,
) -> Tensors:
    """`run(tokens, states) -> (outputs per token, *final states)` over a batch or a packed row."""
    if cu_seqlens is None:
        return run(tokens, states)
    offsets = cu_seqlens.tolist()
    parts = [
        run([x[:, start:end] for x in tokens], [s[n : n + 1] for s in states])
        for n, (start, end) in enumerate(pairwise(offsets))
    ]
    outputs, *finals = zip(*parts, strict=True)
    return torch.cat(outputs, 1), *map(torch.cat, finals)


def rows_of(
    state: Tensor | None, shape: Sequence[int], tokens: Tensor, cu_seqlens: Tensor | None
) -> Tensor:
    rows = len(tokens) if cu_seqlens is None else len(cu_seqlens) - 1
    return tokens.new_zeros(rows, *shape) + (0 if state is None else state)


def scan_definition(
    gates: Tensor,
    values: Tensor,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensors:
    def run(tokens: list[Tensor], states: list[Tensor]) -> Tensors:
        for gate, value in zip(*(x.unbind(1) for x in tokens), strict=True):
            states.append((1 - gate[..., None]) * states[-1] + gate[..., None] * value[:, None])
        return torch.stack(states, 1)[:, :-1], states[-1]

    state = rows_of(initial_state, (gates.shape[-1], values.shape[-1]), values, cu_seqlens)
    return each_sequence(run, [gates, values], [state], cu_seqlens)


def attention_definition(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
    heads, groups = q.shape[-2], k.shape[-2]
    outputs = []
    for head in range(heads):
        group = head // (heads // groups)
        logits = (q[..., head, None, :] * k[..., group, :]).sum(-1)
        probs = (logits * (scale or 1 / math.sqrt(q.shape[-1]))).softmax(-1)
        outputs.append((probs[..., None] * v[..., group, :]).sum(-2))
    return torch.stack(outputs, -2)


def gsa_definition(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    write: Tensor,
    log_keep: Tensor,
    read_before_write: bool,
    keys: Tensor | None = None,
    values: Tensor | None = None,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensors:
    def run(tokens: list[Tensor], states: list[Tensor]) -> Tensors:
        history = [states]
        for k_t, v_t, write_t, log_keep_t in zip(*(x.unbind(1) for x in tokens[1:]), strict=True):
            gate, keep = write_t.mT[..., None], log_keep_t.exp().mT[..., None]  # [B, M, G, 1]
            old_keys, old_values = history[-1]
            history.append(
                [keep * old_keys + gate * k_t[:, None], keep * old_values + gate * v_t[:, None]]
            )
        read = slice(None, -1) if read_before_write else slice(1, None)
        k_slots, v_slots = (torch.stack(side, 1)[:, read] for side in zip(*history, strict=True))
        return attention_definition(tokens[0], k_slots, v_slots, scale), *history[-1]

    gates = [x[:, :, None] if x.ndim == 3 else x for x in (write, log_keep)]
    states = [
        rows_of(state, (write.shape[-1], *x.shape[2:]), x, cu_seqlens)
        for state, x in ((keys, k), (values, v))
    ]
    return each_sequence(run, [q, k, v, *gates], states, cu_seqlens)


def gsa(keys: Tensor | None = None, values: Tensor | None = None, **arguments: Any) -> Tensors:
    state = None if keys is None or values is None else (keys, values)
    out, final = slotfuse.gated_slot_attention(**arguments, initial_state=state)
    return out, *final


def sequences(
    B: int, T: int, offsets: Sequence[int] | None, state: str | None
) -> tuple[int, int, tuple[int, ...] | None, Inputs]:
    """B, T, the leading shape of the initial state, and the `cu_seqlens` argument."""
    rows = B if offsets is None else len(offsets) - 1
    leading = {"each": (rows,), "shared": (), None: None}[state]
    if offsets is None:
        return B, T, leading, {}
    return 1, offsets[-1], leading, {"cu_seqlens": torch.tensor(offsets)}


def make_scan(
    B: int = 2,
    T: int = 9,
    M: int = 3,
    D: int = 5,
    routed: bool = False,
    state: str | None = "each",
    offsets: Sequence[int] | None = None,
) -> Inputs:
    B, T, leading, inputs = sequences(B, T, offsets, state)
    if leading is not None:
        inputs["initial_state"] = randn(*leading, M, D)
    gates = make_gates((B, T, M), routed)["write"]
    return {"gates": gates, "values": randn(B, T, D), **inputs}


def make_attention(
    B: int = 2, M: int = 5, H: int = 4, G: int = 2, Dk: int = 6, Dv: int = 7, **options: Any
) -> Inputs:
    return {"q": randn(B, H, Dk), "k": randn(B, M, G, Dk), "v": randn(B, M, G, Dv), **options}


def make_gates(shape: Sequence[int], routed: bool) -> Inputs:
    """Gates as a model's router gives them, or else independent ones that forget faster."""
    if routed:
        write, log_keep = gates_case.definition(randn(*shape), randn(*shape[:-1], 1))
    else:
        write, log_keep = (randn(*shape) - 1).sigmoid(), (randn(*shape) + 2).sigmoid().log()
    return {"write": write, "log_keep": log_keep}


def make_gsa(
    B: int = 2,
    T: int = 35,
    M: int = 5,
    H: int = 2,
    G: int = 1,
    Dk: int = 6,
    Dv: int = 7,
    per_head: bool = False,
    before: bool = True,
    routed: bool = False,
    state: str | None = "each",
    offsets: Sequence[int] | None = None,
    **options: Any,
) -> Inputs:
    B, T, leading, inputs = sequences(B, T, offsets, state)
    if leading is not None:
        inputs |= {"keys": randn(*leading, M, G, Dk), "values": randn(*leading, M, G, Dv)}
    gates = (B, T, G, M) if per_head else (B, T, M)
    return {
        "q": randn(B, T, H, Dk),
        "k": randn(B, T, G, Dk),
        "v": randn(B, T, G, Dv),
        **make_gates(gates, routed),
        "read_before_write": before,
        **inputs,
        **options,
    }


def read_scales(inputs: Inputs, expected: Results) -> Results:
    """With one slot, the softmax's gradient ``p (dp - p . dp)`` cancels to zero.

    A fused multiply-add leaves the rounding of dp behind. So a gradient that is zero for that
    reason is judged on the scale of its terms: dp, times the other side of the product.
    """
    n_slots = inputs["write"].shape[-1] if "write" in inputs else inputs["k"].shape[-3]
    if n_slots > 1:
        return {}
    dp = expected["output 0"].square().sum(-1).mean().sqrt()  # for a cotangent of unit variance
    d_logit = dp * (inputs.get("scale") or inputs["q"].shape[-1] ** -0.5)
    return {
        name: d_logit.cpu() * inputs[other].cpu().double()
        for name, other in (("d_q", "k"), ("d_k", "q"), ("d_keys", "q"))
        if name in expected and not expected[name].any()
    }


def gsa_scales(inputs: Inputs, expected: Results) -> Results:
    """d_log_keep is a difference of sums as large as write * d_write, and may itself be zero."""
    terms = inputs["write"].cpu().double() * expected["d_write"].cpu()
    larger = max(terms, expected["d_log_keep"].cpu(), key=torch.linalg.vector_norm)
    return read_scales(inputs, expected) | {"d_log_keep": larger}


CDM: Sizes = {"M": 16, "H": 4, "G": 2, "Dk": 48, "Dv": 48}

SCAN = Case(
    name="gated_scan",
    op=slotfuse.gated_scan,
    definition=scan_definition,
    make=make_scan,
    activations=("values",),
    batched=("gates", "values", "initial_state"),
    tiny={"T": 3, "M": 2, "D": 2},
    awkward=(
        {"T": 0},
        {"T": 1, "M": 1, "D": 1},
        {"B": 1, "T": 31, "M": 17, "D": 24, "state": None},
        {"B": 1, "T": 33, "M": 48, "D": 48},
        {"B": 1, "T": 65, "M": 3, "D": 72},
        {"T": 5, "M": 17, "D": 100, "state": "shared"},
    ),
    tiles=(
        {"T": 256, "M": 16, "D": 384},
        {"B": 1, "T": 1000, "M": 64, "D": 64},
        {"offsets": (0, 300, 301), "M": 512, "D": 32},
    ),
    # One pass over a short sequence, chunks of a long one, and packed sequences.
    probes=(
        {"T": 37, "M": 16, "D": 48, "state": "shared"},
        {"B": 1, "T": 270, "M": 4, "D": 16},
        {"offsets": (0, 0, 1, 20, 37), "M": 4, "D": 16},
    ),
)
ATTENTION = Case(
    name="slot_attention",
    op=slotfuse.slot_attention,
    definition=attention_definition,
    make=make_attention,
    activations=("q", "k", "v"),
    batched=("q", "k", "v"),
    tiny={"M": 3, "H": 2, "G": 1, "Dk": 2, "Dv": 3},
    awkward=(
        {"M": 1, "Dk": 1, "Dv": 24},
        {"M": 3, "H": 3, "G": 3, "Dk": 48, "Dv": 1, "scale": 0.3},
        {"M": 17, "H": 18, "G": 1, "Dk": 72, "Dv": 48},
        {"M": 48, "H": 6, "Dk": 24, "Dv": 100},
    ),
    tiles=(
        {"M": 16, "H": 8, "G": 4, "Dk": 48, "Dv": 48},
        {"M": 64, "H": 4, "G": 4, "Dk": 128, "Dv": 128},
        {"M": 64, "H": 64, "G": 1, "Dk": 64, "Dv": 64},
        {"M": 128, "H": 64, "G": 1, "Dk": 256, "Dv": 256},
    ),
    probes=(CDM | {"B": 6},),
    scales=read_scales,
)
GSA = Case(
    name="gated_slot_attention",
    op=gsa,
    definition=gsa_definition,
    make=make_gsa,
    activations=("q", "k", "v"),
    batched=("q", "k", "v", "write", "log_keep", "keys", "values"),
    tiny={"T": 3, "M": 2, "Dk": 2, "Dv": 3},
    awkward=(
        {"T": 0},
        {"B": 1, "T": 31, "M": 1, "Dk": 1, "Dv": 24, "before": False},
        {"B": 1, "T": 33, "M": 3, "H": 2, "G": 2, "Dk": 48, "Dv": 1, "scale": 0.3},
        {"B": 1, "T": 65, "M": 17, "H": 1, "Dk": 72, "Dv": 48, "state": None},
        {"B": 1, "T": 33, "M": 48, "H": 1, "Dk": 24, "Dv": 100, "before": False},
        {"T": 9, "H": 6, "G": 2, "per_head": True, "state": "shared"},
        {"B": 1, "T": 34, "H": 2, "G": 2, "per_head": True, "before": False},
    ),
    tiles=(
        {"T": 256, "M": 16, "H": 8, "G": 4, "Dk": 48, "Dv": 48, "state": "shared"},
        {"T": 100, "M": 32, "H": 4, "G": 2, "Dk": 80, "Dv": 32, "state": None},
        {"T": 100, "M": 64, "H": 4, "G": 4, "Dk": 128, "Dv": 128, "per_head": True},
        {"offsets": (0, 70, 99), "M": 128, "Dk": 256, "Dv": 256, "before": False},
    ),
    probes=(
        CDM | {"T": 37, "state": "shared"},
        CDM | {"H": 2, "G": 1, "B": 1, "T": 650, "routed": True},
        CDM | {"H": 2, "G": 1, "offsets": (0, 0, 1, 40, 75)},
    ),
    scales=gsa_scales,
)
STEP = Case(
    name="gated_slot_attention_step",
    op=gsa,
    definition=gsa_definition,
    make=lambda before=False, **sizes: make_gsa(T=1, before=before, **sizes),
    activations=GSA.activations,
    batched=GSA.batched,
    tiny={"M": 2, "Dk": 2, "Dv": 3},
    awkward=(
        {"M": 17, "H": 6, "G": 2, "Dk": 72, "Dv": 100, "per_head": True, "before": True},
        {"H": 2, "G": 2, "state": None},
        {"B": 1, "H": 65, "state": "shared"},
    ),
    tiles=(
        {"M": 16, "H": 8, "G": 4, "Dk": 48, "Dv": 48, "before": True},
        {"M": 128, "H": 64, "Dk": 256, "Dv": 256},
    ),
    probes=(CDM,),
    scales=gsa_scales,
)
CASES = [SCAN, ATTENTION, GSA, STEP]
