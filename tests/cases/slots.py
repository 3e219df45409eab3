import math
from itertools import pairwise

import torch

import slotfuse
from cases import Case, randn


def each_sequence(run, tokens, states, cu_seqlens):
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


def rows_of(state, shape, tokens, cu_seqlens):
    rows = len(tokens) if cu_seqlens is None else len(cu_seqlens) - 1
    return tokens.new_zeros(rows, *shape) + (0 if state is None else state)


def scan_definition(gates, values, initial_state=None, cu_seqlens=None):
    def run(tokens, states):
        for gate, value in zip(*(x.unbind(1) for x in tokens), strict=True):
            states.append((1 - gate[..., None]) * states[-1] + gate[..., None] * value[:, None])
        return torch.stack(states, 1)[:, :-1], states[-1]

    state = rows_of(initial_state, (gates.shape[-1], values.shape[-1]), values, cu_seqlens)
    return each_sequence(run, [gates, values], [state], cu_seqlens)


def attention_definition(q, k, v, scale=None):
    heads, groups = q.shape[-2], k.shape[-2]
    outputs = []
    for head in range(heads):
        group = head // (heads // groups)
        logits = (q[..., head, None, :] * k[..., group, :]).sum(-1)
        probs = (logits * (scale or 1 / math.sqrt(q.shape[-1]))).softmax(-1)
        outputs.append((probs[..., None] * v[..., group, :]).sum(-2))
    return torch.stack(outputs, -2)


def gsa_definition(
    q, k, v, write, log_keep, read_before_write, keys=None, values=None, scale=None, cu_seqlens=None
):
    def run(tokens, states):
        history = [states]
        for k_t, v_t, write_t, log_keep_t in zip(*(x.unbind(1) for x in tokens[1:]), strict=True):
            gate, keep = write_t.mT[..., None], log_keep_t.exp().mT[..., None]  # [B, M, G, 1]
            old_keys, old_values = history[-1]
            history.append(
                (keep * old_keys + gate * k_t[:, None], keep * old_values + gate * v_t[:, None])
            )
        read = slice(None, -1) if read_before_write else slice(1, None)
        slots = [torch.stack(side, 1)[:, read] for side in zip(*history, strict=True)]
        return attention_definition(tokens[0], *slots, scale), *history[-1]

    gates = [x[:, :, None] if x.ndim == 3 else x for x in (write, log_keep)]
    states = [
        rows_of(state, (write.shape[-1], *x.shape[2:]), x, cu_seqlens)
        for state, x in ((keys, k), (values, v))
    ]
    return each_sequence(run, [q, k, v, *gates], states, cu_seqlens)


def gsa(keys=None, values=None, **arguments):
    state = None if keys is None else (keys, values)
    out, final = slotfuse.gated_slot_attention(**arguments, initial_state=state)
    return out, *final


def sequences(B, T, offsets, state):
    """B, T, the leading shape of the initial state, and the `cu_seqlens` argument."""
    rows = B if offsets is None else len(offsets) - 1
    leading = {"each": (rows,), "shared": (), None: None}[state]
    if offsets is None:
        return B, T, leading, {}
    return 1, offsets[-1], leading, {"cu_seqlens": torch.tensor(offsets)}


def make_scan(B=2, T=9, M=3, D=5, state="each", offsets=None):
    B, T, leading, inputs = sequences(B, T, offsets, state)
    if leading is not None:
        inputs["initial_state"] = randn(*leading, M, D)
    return {"gates": (randn(B, T, M) - 1).sigmoid(), "values": randn(B, T, D), **inputs}


def make_attention(B=2, M=5, H=4, G=2, Dk=6, Dv=7, **options):
    return {"q": randn(B, H, Dk), "k": randn(B, M, G, Dk), "v": randn(B, M, G, Dv), **options}


def make_gsa(
    B=2,
    T=35,
    M=5,
    H=2,
    G=1,
    Dk=6,
    Dv=7,
    per_head=False,
    before=True,
    state="each",
    offsets=None,
    **options,
):
    B, T, leading, inputs = sequences(B, T, offsets, state)
    if leading is not None:
        inputs |= {"keys": randn(*leading, M, G, Dk), "values": randn(*leading, M, G, Dv)}
    gates = (B, T, G, M) if per_head else (B, T, M)
    return {
        "q": randn(B, T, H, Dk),
        "k": randn(B, T, G, Dk),
        "v": randn(B, T, G, Dv),
        "write": (randn(*gates) - 1).sigmoid(),
        "log_keep": (randn(*gates) + 2).sigmoid().log(),
        "read_before_write": before,
        **inputs,
        **options,
    }


def gate_scales(inputs, expected):
    """d_log_keep is a difference of sums as large as write * d_write, and may itself be zero."""
    terms = inputs["write"].cpu().double() * expected["d_write"].cpu()
    return {"d_log_keep": max(terms, expected["d_log_keep"].cpu(), key=torch.linalg.vector_norm)}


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
    scales=gate_scales,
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
    scales=gate_scales,
)
CASES = [SCAN, ATTENTION, GSA, STEP]
