"""CDM's slots: writing them, reading them, and the loss that keeps them all in use."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from slotfuse.models.cdm.attention import GroupedHeads
from slotfuse.models.cdm.config import CDMConfigV2
from slotfuse.nn.documents import document_sums
from slotfuse.ops.arguments import Arguments
from slotfuse.ops.gates import slot_gates
from slotfuse.ops.scan import gated_scan
from slotfuse.ops.sequences import check_sequences
from slotfuse.ops.slot_attention import slot_attention
from slotfuse.precision import wide_dtype

INIT_STD = 0.02


class CompetitiveDockingMemory(nn.Module):
    """K slots that compete for each token. Calling it builds them, which a block avoids."""

    fused_parts: ClassVar = {"route": nn.Linear, "eta": nn.Linear, "write_proj": nn.Linear}
    fused_methods = ("compute_gates",)

    def __init__(self, cfg: CDMConfigV2) -> None:
        super().__init__()
        self.K, self.d = cfg.K, cfg.d_model
        self.route = nn.Linear(self.d, self.K)
        self.eta = nn.Linear(self.d, 1)
        self.write_proj = nn.Linear(self.d, self.d, bias=False)
        self.slot_init = nn.Parameter(torch.empty(self.K, self.d))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Start with no favourite slot, and write about an eighth of each token."""
        nn.init.normal_(self.slot_init, std=INIT_STD)
        nn.init.constant_(self.route.bias, 0)
        nn.init.constant_(self.eta.bias, -2)

    def compute_gates(self, h: Tensor) -> Tensor:
        """How much of each token goes to each slot: ``[..., d_model]`` to ``[..., K]``."""
        return slot_gates(self.route(h), self.eta(h))[0]

    def forward(self, h: Tensor, *, cu_seqlens: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The slots before each token, ``[B, T, K, d_model]``, and the gates, ``[B, T, K]``."""
        gates = self.compute_gates(h)
        slots, _ = gated_scan(
            gates, self.write_proj(h), initial_state=self.slot_init, cu_seqlens=cu_seqlens
        )
        return slots, gates

    def step(self, h_t: Tensor, prev_state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Write one token, ``[B, d_model]``, into the slots, ``[B, K, d_model]``.

        Returns the new slots, those that the token reads as ``[B, 1, K, d_model]``, and its gates.
        """
        h = h_t[:, None]
        gates = self.compute_gates(h)
        slots, state = gated_scan(gates, self.write_proj(h), initial_state=prev_state)
        return state, slots, gates[:, 0]


class SlotCrossAttention(GroupedHeads):
    """Each token's attention over its own K slots."""

    def __init__(self, cfg: CDMConfigV2) -> None:
        super().__init__(cfg)
        self.scale = self.d_head**-0.5

    def forward(self, x: Tensor, slots_all: Tensor) -> Tensor:
        """`x` is ``[B, T, d_model]`` and `slots_all` ``[B, T, K, d_model]``."""
        slots = slots_all.flatten(0, 1)  # the shape that adapters and hooks see in the original
        q, k, v = self.heads(self.q_proj(x).flatten(0, 1), self.k_proj(slots), self.v_proj(slots))
        return self.o_proj(slot_attention(q, k, v).flatten(1).unflatten(0, x.shape[:2]))


def marginal_entropy_loss(gates: Tensor, cu_seqlens: Tensor | None = None) -> Tensor:
    """Minus the entropy of each sequence's use of the slots, averaged over the sequences.

    `gates` is ``[B, T, K]``. With `cu_seqlens`, each document that has tokens counts as a sequence.
    """
    check = Arguments("marginal_entropy_loss")
    check.tensor("gates", gates, "B T K")
    check_sequences(check, cu_seqlens)
    return summed_entropy_loss([gates], None, cu_seqlens)


def summed_entropy_loss(
    gates: list[Tensor], real: Tensor | None, cu_seqlens: Tensor | None
) -> Tensor:
    """The sum of each layer's `marginal_entropy_loss` over the tokens that are `real`, ``[B, T]``.

    A sequence without a real token does not count.
    """
    stacked = torch.stack(gates, 2).to(wide_dtype(*gates))  # [B, T, layers, K]
    if real is None:
        real = torch.ones_like(stacked[:, :, 0, 0], dtype=torch.bool)
    counted = real[..., None, None].to(stacked.dtype)
    if cu_seqlens is None:
        totals, lengths = (stacked * counted).sum(1), counted.sum(1)
    else:
        totals, lengths = (document_sums(x[0], cu_seqlens) for x in (stacked * counted, counted))
    usage = totals / lengths.clamp_min(1)  # [sequences, layers, K]
    share = usage / (usage.sum(-1, keepdim=True) + 1e-8)
    return (share * (share + 1e-12).log()).sum() / (lengths > 0).sum().clamp_min(1)
