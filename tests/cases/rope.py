import torch

import slotfuse
from cases import Case, randn
from cases.norm import normalised


def rotated(q, k, cos, sin, positions):
    batch, length = q.shape[:2]
    positions = (torch.arange(length) if positions is None else positions).expand(batch, length)

    def rotate(x):
        out, half = x.clone(), x.shape[-1] // 2
        for b in range(batch):
            for t in range(length):
                c, s = cos[positions[b, t]], sin[positions[b, t]]
                out[b, t, :, :half] = x[b, t, :, :half] * c - x[b, t, :, half:] * s
                out[b, t, :, half:] = x[b, t, :, half:] * c + x[b, t, :, :half] * s
        return out

    return rotate(q), rotate(k)


def normalised_and_rotated(q, k, q_weight, k_weight, cos, sin, positions, eps):
    return rotated(normalised(q, q_weight, eps), normalised(k, k_weight, eps), cos, sin, positions)


def make(B=2, T=5, H=4, G=2, D=24, positions="per sample"):
    angles = 3 * randn(T + 3, D // 2)
    shape = {"per sample": (B, T), "shared": (T,), None: None}[positions]
    return {
        "q": randn(B, T, H, D),
        "k": randn(B, T, G, D),
        "cos": angles.cos(),
        "sin": angles.sin(),
        "positions": shape and torch.randint(T + 3, shape),
    }


def make_with_weights(D=24, weighted=("q", "k"), **sizes):
    weights = {f"{x}_weight": 1 + randn(D) / 2 if x in weighted else None for x in "qk"}
    return make(D=D, **sizes) | weights | {"eps": 0.05}


AWKWARD = (
    {"D": 2, "T": 1, "positions": "shared"},
    {"D": 100, "T": 17, "H": 3, "G": 1, "positions": None},
    {"D": 72, "H": 1, "G": 5},
    {"H": 0},
    {"T": 0, "positions": None},
)
SHARED = {
    "activations": ("q", "k"),
    "batched": ("q", "k", "positions"),
    "constants": ("cos", "sin"),
    "tiny": {"T": 2, "H": 3, "G": 1, "D": 4},
    "tiles": (
        {"D": 48, "H": 8, "G": 4, "T": 33, "positions": None},
        {"D": 128, "H": 32, "G": 8},
        {"D": 2},
        {"D": 256},
        {"D": 4096},
    ),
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
