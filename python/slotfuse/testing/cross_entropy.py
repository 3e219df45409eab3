"""The cases of `linear_cross_entropy` and `logits_loss`."""

import torch
from torch import Tensor

import slotfuse
from slotfuse.ops.logits_loss import logits_loss
from slotfuse.testing.case import Case, Inputs, randn


def definition(
    hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None, reduction: str
) -> Tensor:
    return loss_of_logits(hidden @ weight.T + (0 if bias is None else bias), targets, reduction)


def loss_of_logits(logits: Tensor, targets: Tensor, reduction: str) -> Tensor:
    scored = targets != -100
    picked = logits.gather(-1, targets.where(scored, 0).long()[..., None])[..., 0]
    total = (logits.logsumexp(-1) - picked)[scored].sum()
    return total / max(int(scored.sum()), 1) if reduction == "mean" else total


def make(
    B: int = 2, T: int = 5, D: int = 24, V: int = 37, biased: bool = True, reduction: str = "mean"
) -> Inputs:
    targets = torch.randint(V, (B, T))
    targets[:, 1::7] = -100
    targets[:, 2::7] = V - 1
    return {
        "hidden": randn(B, T, D),
        "weight": randn(V, D) / D**0.5,
        "targets": targets,
        "bias": randn(V) / 2 if biased else None,
        "reduction": reduction,
    }


def make_logits(B: int = 2, T: int = 5, V: int = 37, reduction: str = "mean") -> Inputs:
    targets = make(B, T, 1, V)["targets"]
    return {"logits": 2 * randn(B, T, V), "targets": targets, "reduction": reduction}


LINEAR_CROSS_ENTROPY = Case(
    name="linear_cross_entropy",
    op=slotfuse.linear_cross_entropy,
    definition=definition,
    make=make,
    activations=("hidden", "weight", "bias"),
    batched=("hidden", "targets"),
    tiny={"T": 4, "D": 3, "V": 5},
    awkward=(
        {"V": 1},
        {"D": 1, "biased": False},
        {"D": 2100, "T": 1, "reduction": "sum"},
        {"T": 0},
        {"V": 2048, "T": 3},
        {"V": 50257, "T": 3, "D": 8},
    ),
    tiles=(
        {"V": 50257, "D": 64, "T": 330, "biased": False, "reduction": "sum"},
        {"V": 256, "D": 384, "T": 33},
        {"V": 4096, "D": 512, "T": 33},
        {"V": 16001, "D": 100, "T": 33, "reduction": "sum"},
        {"V": 32000, "D": 64, "T": 33, "reduction": "sum"},
        {"V": 262144, "D": 16, "T": 33, "reduction": "sum"},
    ),
    probes=({"V": 5003, "T": 9}, {"V": 50257, "D": 16, "T": 3, "biased": False}),
    is_loss=True,
)
LOGITS_LOSS = Case(
    name="logits_loss",
    op=logits_loss,
    definition=loss_of_logits,
    make=make_logits,
    activations=("logits",),
    batched=("logits", "targets"),
    tiny={"T": 3, "V": 5},
    awkward=({"V": 1}, {"T": 0}, {"V": 2048, "T": 3, "reduction": "sum"}, {"V": 50257, "T": 3}),
    tiles=(
        {"V": 50000, "T": 330, "reduction": "sum"},
        {"V": 256, "T": 33},
        {"V": 16001, "T": 33, "reduction": "sum"},
        {"V": 262144, "T": 33, "reduction": "sum"},
    ),
    probes=({"V": 5003},),
    is_loss=True,
)
CASES = [LINEAR_CROSS_ENTROPY, LOGITS_LOSS]
