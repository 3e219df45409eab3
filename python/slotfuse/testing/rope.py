"""The cases of the rotary embedding."""

from typing import Any

import torch
from torch import Tensor

import slotfuse
from slotfuse.testing.case import Case, Inputs, Sizes, randn
from slotfuse.testing.norm import normalised


def rotated(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    interleaved: bool = False,
    rotary_dim: int | None = None,
) -> tuple[Tensor, Tensor]:
    batch, length = q.shape[:2]
    rows = (torch.arange(length) if positions is None else positions).expand(batch, length)

    def rotate(x: Tensor) -> Tensor:
        out, width = x.clone(), rotary_dim or x.shape[-1]
        first = slice(0, width, 2) if interleaved else slice(0, width // 2)
        second = slice(1, width, 2) if interleaved else slice(width // 2, width)
        for b in range(batch):
            for t in range(length):
                c, s = cos[rows[b, t]], sin[rows[b, t]]
                out[b, t, :, first] = x[b, t, :, first] * c - x[b, t, :, second] * s
                out[b, t, :, second] = x[b, t, :, second] * c + x[b, t, :, first] * s
        return out

    return rotate(q), rotate(k)


def normalised_and_rotated(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    eps: float,
    **layout: Any,
) -> tuple[Tensor, Tensor]:
    q, k = normalised(q, q_weight, eps), normalised(k, k_weight, eps)
    return rotated(q, k, cos, sin, positions, **layout)


def make(
    B: int = 2,
    T: int = 5,
    H: int = 4,
    G: int = 2,
    D: int = 24,
    positions: str | None = "per sample",
    **layout: Any,
) -> Inputs:
    angles = 3 * randn(T + 3, (layout.get("rotary_dim") or D) // 2)
    shape = {"per sample": (B, T), "shared": (T,), "one row": (1, T), None: None}[positions]
    return {
        "q": randn(B, T, H, D),
        "k": randn(B, T, G, D),
        "cos": angles.cos(),
        "sin": angles.sin(),
        "positions": shape and torch.randint(T + 3, shape),
        **layout,
    }


def make_with_weights(D: int = 24, weighted: tuple[str, ...] = ("q", "k"), **sizes: Any) -> Inputs:
    weights = {f"{x}_weight": 1 + randn(D) / 2 if x in weighted else None for x in "qk"}
    return make(D=D, **sizes) | weights | {"eps": 0.05}


AWKWARD: tuple[Sizes, ...] = (
    {"D": 2, "T": 1, "positions": "shared"},
    {"D": 100, "T": 17, "H": 3, "G": 1, "positions": None},
    {"D": 72, "H": 1, "G": 5},
    {"rotary_dim": 10, "positions": "one row"},
    {"interleaved": True},
    {"interleaved": True, "rotary_dim": 2, "D": 6},
    {"H": 0},
    {"T": 0, "positions": None},
)
SHARED: dict[str, Any] = {
    "activations": ("q", "k"),
    "batched": ("q", "k", "positions"),
    "constants": ("cos", "sin"),
    "tiny": {"T": 2, "H": 3, "G": 1, "D": 4},
    "tiles": (
        {"D": 48, "H": 8, "G": 4, "T": 33, "positions": None},
        {"D": 128, "H": 32, "G": 8},
        {"D": 128, "H": 32, "G": 8, "rotary_dim": 64},
        {"D": 128, "H": 32, "G": 8, "interleaved": True},
        {"D": 2},
        {"D": 256},
        {"D": 4096},
    ),
    "probes": ({"T": 37, "D": 48}, {"rotary_dim": 10}, {"rotary_dim": 10, "interleaved": True}),
}
ROPE = Case(name="rope", op=slotfuse.rope, definition=rotated, make=make, awkward=AWKWARD, **SHARED)
NORM_ROPE = Case(
    name="rms_norm_rope",
    op=slotfuse.rms_norm_rope,
    definition=normalised_and_rotated,
    make=make_with_weights,
    awkward=(*AWKWARD, {"weighted": ()}, {"weighted": ("k",)}),
    **SHARED,
)
CASES = [ROPE, NORM_ROPE]
