"""The case of `usage_loss`."""

import torch
from torch import Tensor

from slotfuse.ops.entropy import usage_loss
from slotfuse.testing.case import Case, Inputs, randn


def definition(gates: Tensor, real: Tensor) -> Tensor:
    usage = (gates * real[..., None, None]).sum(1) / real.sum(1).clamp_min(1)[:, None, None]
    share = usage / (usage.sum(-1, keepdim=True) + 1e-8)
    return (share * (share + 1e-12).log()).sum(-1)


def make(B: int = 2, T: int = 5, L: int = 3, M: int = 6, real: float = 0.8) -> Inputs:
    gates = (randn(B, T, L, M) + randn(M)).sigmoid()
    return {"gates": gates, "real": torch.rand(B, T) < real}


CASES = [
    Case(
        name="usage_loss",
        op=usage_loss,
        definition=definition,
        make=make,
        activations=("gates",),
        batched=("gates", "real"),
        tiny={"T": 3, "L": 2, "M": 3},
        awkward=({"M": 17, "T": 131}, {"M": 2, "L": 1}, {"T": 0}, {"real": 0}),
        tiles=({"M": 16}, {"M": 4096}),
        probes=({"T": 300, "M": 16},),
    )
]
