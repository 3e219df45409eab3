"""A block's projections, rearranged so that it never builds its slots.

A slot is a weighted mean of its initial value and the tokens' writes, so an affine map commutes
with the scan. The block can then project each token to a key and a value once, and scan those.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slotfuse.models.cdm.attention import CausalSelfAttention
from slotfuse.models.cdm.memory import CompetitiveDockingMemory, SlotCrossAttention
from slotfuse.nn.fusion import is_plain, runs_as
from slotfuse.nn.projections import PackedLinear, pack, product_dtype
from slotfuse.ops.norm import rms_norm
from slotfuse.precision import without_autocast
from slotfuse.torch_internals import has_hooks

if TYPE_CHECKING:
    from slotfuse.models.cdm.block import CDMBlockV2


class Folded(NamedTuple):
    """A block's three input norms and nine input projections, as one norm and one product."""

    product: PackedLinear
    eps: float | None
    initial: Sequence[Tensor]  # the initial slots' keys and values

    def project(self, x: Tensor) -> Sequence[Tensor]:
        """q, k and v for the tokens; q, k and v for the slots; the route and eta logits."""
        return self.product(rms_norm(x, None, self.eps, out_dtype=product_dtype(x)))


def can_skip_slots(block: "CDMBlockV2") -> bool:
    """Whether no one would see the slots, and their projections are sure to be affine."""
    return (
        is_plain(block.cdm, CompetitiveDockingMemory)
        and runs_as(block.cdm, CompetitiveDockingMemory, "compute_gates")
        and is_plain(block.slot_xattn, SlotCrossAttention)
        and _is_affine(block.slot_xattn.k_proj)
        and _is_affine(block.slot_xattn.v_proj)
    )


def _is_affine(layer: nn.Module) -> bool:
    """A linear layer, parametrized or not, or a LoRA layer as PEFT and loralib name its parts."""
    known = runs_as(layer, nn.Linear) or hasattr(layer, "lora_A")
    return known and not any(has_hooks(part) for part in layer.modules())


def fold(block: "CDMBlockV2") -> Folded | None:
    """Fold a block that `can_skip_slots`, unless one of the modules involved has to be called."""
    tokens, slots, memory = block.self_attn, block.slot_xattn, block.cdm
    norms = block.norm_sa, block.norm_sx, block.norm_cdm
    if not is_plain(tokens, CausalSelfAttention):
        return None
    if not all(is_plain(norm, nn.RMSNorm) and norm.eps == norms[0].eps for norm in norms):
        return None
    direct = [tokens.q_proj, tokens.k_proj, tokens.v_proj, slots.q_proj]
    gating = [memory.route, memory.eta]
    chained = [slots.k_proj, slots.v_proj, memory.write_proj]
    if not all(is_plain(layer) for layer in direct + gating + chained):
        return None
    if any(layer.bias is not None for layer in chained):
        return None

    read = torch.cat([slots.k_proj.weight, slots.v_proj.weight])
    with without_autocast(read):
        written = (read @ memory.write_proj.weight).chunk(2)
        initial = F.linear(memory.slot_init, read).chunk(2, -1)
    weights = [*(layer.weight for layer in direct), *written, *(layer.weight for layer in gating)]
    biases = [*(layer.bias for layer in direct), None, None, *(layer.bias for layer in gating)]
    rows = [sum(w.shape[0] for w in fed) for fed in (weights[:3], weights[3:4], weights[4:])]
    scale = torch.cat([norm.weight.expand(n, -1) for norm, n in zip(norms, rows, strict=True)])
    return Folded(pack(weights, biases, scale), norms[0].eps, initial)
