"""The case of `prefix_attention`."""

import torch
from torch import Tensor

from slotfuse.ops.prefix_attention import prefix_attention
from slotfuse.testing.case import Case, Inputs, randn


def definition(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    keys: Tensor,
    values: Tensor,
    lengths: Tensor | None,
    mask: Tensor | None,
) -> Tensor:
    (batch, tokens, _, _, size), room = qkv.shape, keys.shape[1]
    cos, sin = (phases.expand(batch, -1, -1)[:, :, None] for phases in (cos, sin))
    a, b = qkv[:, :, :2].movedim(2, 0).chunk(2, -1)
    q, k = torch.cat([a * cos - b * sin, b * cos + a * sin], -1)
    keys, values = torch.cat([keys, k], 1), torch.cat([values, qkv[:, :, 2]], 1)
    out = q * 0
    for row in range(batch):
        length = room if lengths is None else int(lengths.expand(batch)[row])
        filled = torch.tensor([not length <= place < room for place in range(room + tokens)])
        for token in range(tokens):
            seen = filled if mask is None else filled & mask.expand(batch, -1, -1)[row, token]
            probs = ((q[row, token] * keys[row, seen]).sum(-1) / size**0.5).softmax(0)
            out[row, token] = (probs[..., None] * values[row, seen]).sum(0)
    return out


def make(
    B: int = 2,
    T: int = 9,
    P: int = 21,
    H: int = 2,
    D: int = 24,
    each_row: bool = True,
    lengths: bool = True,
    mask: bool = False,
) -> Inputs:
    """`each_row` gives every row phases, a length and a mask of its own."""
    rows = (B,) if each_row else ()
    angles = 3 * randn(*rows, T, D // 2)
    return {
        "qkv": randn(B, T, 3, H, D),
        "cos": angles.cos(),
        "sin": angles.sin(),
        "keys": randn(B, P, H, D),
        "values": randn(B, P, H, D),
        "lengths": torch.randint(P // 3, P + 1, rows) if lengths else None,
        "mask": torch.rand(*rows, T, P + T) < 0.6 if mask else None,
    }


_CONVEYER = {"T": 64, "P": 160, "H": 8, "D": 64, "each_row": False}
PREFIX_ATTENTION = Case(
    name="prefix_attention",
    op=prefix_attention,
    definition=definition,
    make=make,
    activations=("qkv", "keys", "values"),
    batched=("qkv", "cos", "sin", "keys", "values", "lengths", "mask"),
    constants=("cos", "sin"),
    tiny={"T": 3, "P": 5, "H": 1, "D": 4, "mask": True},
    awkward=(
        {"T": 0},
        {"P": 0, "D": 2, "mask": True},
        {"T": 1, "D": 100, "H": 1},
        {"T": 33, "P": 65, "H": 1, "each_row": False, "mask": True},
        {"T": 17, "P": 1, "H": 3, "D": 72, "B": 1, "lengths": False},
    ),
    tiles=(_CONVEYER, {"D": 32, "mask": True}, {"T": 65, "P": 70, "D": 128, "mask": True}),
    probes=({"T": 40, "P": 70, "D": 64},),
)
CASES = [PREFIX_ATTENTION]
