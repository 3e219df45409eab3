"""A block's input projections, rearranged so that it never builds its slots.

A slot is a weighted mean of its initial value and the tokens' writes, so an affine map commutes
with the scan. The block can then project each token to a key and a value once, and scan those.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slotfuse.models.cdm.attention import CausalSelfAttention
from slotfuse.models.cdm.memory import CompetitiveDockingMemory, SlotCrossAttention
from slotfuse.nn.projections import PackedLinear, pack, product_dtype
from slotfuse.ops.norm import rms_norm
from slotfuse.precision import without_autocast


class SlotInputs(NamedTuple):
    """What each token brings to the slots, all ``[B, T, ...]``."""

    q: Tensor
    k: Tensor  # the key of what the token writes
    v: Tensor
    route_logits: Tensor
    eta_logits: Tensor


class FoldedInputs(NamedTuple):
    """A block's three input norms and nine input projections, as one norm and one product."""

    product: PackedLinear
    eps: float | None
    initial_slots: Sequence[Tensor]  # their keys and values

    def project(self, x: Tensor) -> tuple[Sequence[Tensor], SlotInputs]:
        """q, k and v for the attention over the tokens, and the inputs of the slots."""
        q, k, v, *rest = self.product(rms_norm(x, None, self.eps, out_dtype=product_dtype(x)))
        return (q, k, v), SlotInputs(*rest)


def fold_inputs(
    attention: CausalSelfAttention,
    recall: SlotCrossAttention,
    memory: CompetitiveDockingMemory,
    norms: Sequence[nn.RMSNorm],
) -> FoldedInputs | None:
    """Fold three plain modules and the norm before each.

    The result is None if the norms differ in `eps`, or if a bias lies between a write and its key.
    """
    chained = recall.k_proj, recall.v_proj, memory.write_proj
    if any(norm.eps != norms[0].eps for norm in norms) or any(x.bias is not None for x in chained):
        return None

    read = torch.cat([recall.k_proj.weight, recall.v_proj.weight])
    with without_autocast(read):
        written = (read @ memory.write_proj.weight).chunk(2)
        initial_slots = F.linear(memory.slot_init, read).chunk(2, -1)
    direct = [attention.q_proj, attention.k_proj, attention.v_proj, recall.q_proj]
    gating = [memory.route, memory.eta]
    weights = [*(layer.weight for layer in direct), *written, *(layer.weight for layer in gating)]
    biases = [*(layer.bias for layer in direct), None, None, *(layer.bias for layer in gating)]
    rows = [sum(w.shape[0] for w in fed) for fed in (weights[:3], weights[3:4], weights[4:])]
    scale = torch.cat([norm.weight.expand(n, -1) for norm, n in zip(norms, rows, strict=True)])
    return FoldedInputs(pack(weights, biases, scale), norms[0].eps, initial_slots)
