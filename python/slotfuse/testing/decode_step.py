"""The case of `decode_step`. Its outputs include the state that the op changes in place."""

from typing import Any

import torch
from torch import Tensor

from slotfuse.ops.decode_step import decode_step
from slotfuse.testing.case import Case, Inputs, randn

_STATE = "keys", "values", "slot_keys", "slot_values"


def on_copies(**inputs: Any) -> tuple[Tensor, ...]:
    state = {name: inputs[name].clone() for name in _STATE}
    return *decode_step(**inputs | state), *state.values()


def definition(
    qkv: Tensor,
    route_logits: Tensor,
    eta_logits: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor,
    rate_logits: Tensor | None,
    frozen: Tensor | None,
    **state: Tensor,
) -> tuple[Tensor, ...]:
    keys, values, slot_keys, slot_values = (state[name].clone() for name in _STATE)
    groups, size = keys.shape[2:]
    q, k, v = qkv.split([qkv.shape[2] - 2 * groups, groups, groups], 2)
    gates = route_logits.softmax(-1) * eta_logits.sigmoid()
    write = gates if rate_logits is None else gates * rate_logits.sigmoid()
    out = torch.zeros_like(q)

    def rotated(x: Tensor, position: int) -> Tensor:
        (a, b), c, s = x.chunk(2, -1), cos[position], sin[position]
        return torch.cat([a * c - b * s, b * c + a * s], -1)

    for row, p in enumerate(positions.tolist()):
        keys[row, p], values[row, p] = rotated(k[row, 0], p), v[row, 0]
        for head in range(q.shape[2]):
            group = head // (q.shape[2] // groups)
            logits = keys[row, : p + 1, group] @ rotated(q[row, 0, head], p) / size**0.5
            out[row, 0, head] = logits.softmax(0) @ values[row, : p + 1, group]
            logits = slot_keys[row, :, group] @ q[row, 1, head] / size**0.5
            out[row, 1, head] = logits.softmax(0) @ slot_values[row, :, group]
        if frozen is None or not frozen[row]:
            share = write[row, :, None, None]
            slot_keys[row] = (1 - share) * slot_keys[row] + share * k[row, 1]
            slot_values[row] = (1 - share) * slot_values[row] + share * v[row, 1]
    return out, gates, keys, values, slot_keys, slot_values


def make(
    B: int = 3,
    P: int = 21,
    H: int = 4,
    G: int = 2,
    D: int = 24,
    M: int = 5,
    position: int | None = None,
    options: bool = True,
) -> Inputs:
    """Each row has a position of its own, unless all have `position`."""
    angles = 3 * randn(P, D // 2)
    return {
        "qkv": randn(B, 2, H + 2 * G, D),
        "route_logits": randn(B, M),
        "eta_logits": randn(B, 1),
        "cos": angles.cos(),
        "sin": angles.sin(),
        "positions": torch.randint(P, (B,)) if position is None else torch.full((B,), position),
        **{name: randn(B, M if "slot" in name else P, G, D) for name in _STATE},
        "rate_logits": randn(M) if options else None,
        "frozen": torch.arange(B) % 3 == 2 if options else None,
    }


_CDM = {"B": 1, "P": 512, "H": 8, "G": 4, "D": 48, "M": 16, "position": 400}
_INPUTS = "qkv", "route_logits", "eta_logits"
DECODE_STEP = Case(
    name="decode_step",
    op=on_copies,
    definition=definition,
    make=make,
    activations=(*_INPUTS, "keys", "values"),
    batched=(*_INPUTS, *_STATE, "positions", "frozen"),
    constants=(*_INPUTS, *_STATE, "cos", "sin", "rate_logits"),
    tiny={"B": 2, "P": 5, "H": 2, "G": 1, "D": 4, "M": 3},
    awkward=(
        {"B": 1, "P": 1, "H": 1, "G": 1, "D": 2, "M": 1, "options": False},
        {"B": 2, "H": 3, "G": 1, "D": 100, "M": 17, "position": 0},
        {"B": 1, "P": 600, "H": 1, "G": 1, "D": 72, "M": 48, "position": 599},
    ),
    tiles=(_CDM, _CDM | {"B": 32, "options": False}, {"D": 256, "M": 128}),
    probes=({"P": 300, "D": 48, "M": 16},),
)
CASES = [DECODE_STEP]
