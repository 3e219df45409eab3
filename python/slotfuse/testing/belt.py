"""The case of `belt_shift`."""

import torch
from torch import Tensor

import slotfuse
from slotfuse.testing.case import Case, Inputs, randn


def definition(
    e: Tensor,
    m: Tensor,
    shift_prob: Tensor,
    expand: Tensor,
    e_spawn: Tensor,
    m_spawn: Tensor,
    front_slots: int,
    clamp_values: Tensor | None,
    clamp_mask: Tensor | None,
    m_clamp_values: Tensor | None,
    m_clamp_mask: Tensor | None,
) -> tuple[Tensor, Tensor]:
    n_slots = e.shape[1]
    es, ms, p = [*e.unbind(1), e_spawn], [*m.unbind(1), m_spawn], shift_prob[..., None].unbind(1)
    e_next, m_next = [], []
    for i in range(n_slots):
        if front_slots >= n_slots or i < front_slots - 1:
            e_slot, m_slot = es[i + 1], ms[i + 1]
        elif i == front_slots - 1:
            e_slot, m_slot = es[i + 1], p[i + 1] * ms[i + 1] + (1 - p[i + 1]) * expand
        else:
            e_slot = p[i] * es[i + 1] + (1 - p[i]) * es[i]
            m_slot = p[i] * ms[i + 1] + (1 - p[i]) * ms[i]
        if clamp_mask is not None and clamp_values is not None:
            e_slot = torch.where(clamp_mask[:, i, None], clamp_values[:, i], e_slot)
        if m_clamp_mask is not None and m_clamp_values is not None:
            m_slot = torch.where(m_clamp_mask[:, i, None], m_clamp_values[:, i], m_slot)
        e_next.append(e_slot)
        m_next.append(m_slot)
    return torch.stack(e_next, 1), torch.stack(m_next, 1)


def make(B: int = 2, S: int = 9, D: int = 24, F: int = 3, clamp: bool = True) -> Inputs:
    return {
        "e": randn(B, S, D),
        "m": randn(B, S, D),
        "shift_prob": randn(B, S).sigmoid(),
        "expand": randn(B, D),
        "e_spawn": randn(B, D),
        "m_spawn": randn(B, D),
        "front_slots": F,
        "clamp_values": randn(B, S, D) if clamp else None,
        "clamp_mask": torch.rand(B, S) < 0.3 if clamp else None,
        "m_clamp_values": randn(B, S, D) if clamp else None,
        "m_clamp_mask": torch.rand(B, S) < 0.3 if clamp else None,
    }


_CLAMPS = ("clamp_values", "clamp_mask", "m_clamp_values", "m_clamp_mask")
BELT = Case(
    name="belt_shift",
    op=slotfuse.belt_shift,
    definition=definition,
    make=make,
    activations=("e", "expand"),
    batched=("e", "m", "shift_prob", "expand", "e_spawn", "m_spawn", *_CLAMPS),
    tiny={"S": 6, "D": 3, "F": 3},
    awkward=(
        {"S": 1, "F": 1},
        {"F": 1, "D": 1},
        {"F": 8, "D": 100, "clamp": False},
        {"F": 9},
        {"F": 50, "clamp": False},
        {"S": 3, "F": 1, "D": 1100},
    ),
    tiles=(
        {"S": 64, "D": 512, "F": 16},
        {"S": 64, "D": 512, "F": 64, "clamp": False},
        {"D": 24},
        {"D": 4100},
    ),
    probes=({"S": 16, "D": 48, "F": 4},),
)
CASES = [BELT]
