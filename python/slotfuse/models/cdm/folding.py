"""The weights of blocks' two attention layers, rearranged so that a block needs two products.

A slot is a weighted mean of its initial value and the tokens' writes, so an affine map commutes
with the scan. A block can then project each token to a key and a value once, and scan those.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from slotfuse.models.cdm.attention import CausalSelfAttention
from slotfuse.models.cdm.memory import SlotCrossAttention, SlotMemory
from slotfuse.nn.fusion import is_plain
from slotfuse.nn.projections import PackedLinear, pack_layers, stack_layers, unstack_layers
from slotfuse.precision import product_dtype, without_autocast
from slotfuse.reuse import times_matrix


class FoldedWeights(NamedTuple):
    """One block's three input norms, nine input projections and two output projections."""

    eps: float | None  # of one norm without a weight, which takes the place of the three
    inputs: PackedLinear  # to q, k and v, those of the slots, and the logits of route and eta
    output: Tensor  # [d_model, in], for both attention layers' results side by side
    initial_slots: tuple[Tensor, Tensor]  # keys and values, [sequences, K, n_kv_heads * d_head]


def can_fold(block: Any) -> bool:
    """Whether all that `fold` reads is plain, and has the form that it assumes."""
    attention, recall, memory, norms = block.self_attn, block.slot_xattn, block.cdm, _norms(block)
    if not (
        is_plain(attention, CausalSelfAttention)
        and is_plain(recall, SlotCrossAttention)
        and is_plain(memory, SlotMemory)
        and not memory.has_own_rule()
        and all(is_plain(norm, nn.RMSNorm) and norm.eps == norms[0].eps for norm in norms)
    ):
        return False
    outputs = attention.o_proj, recall.o_proj
    unbiased = memory.write_proj, recall.k_proj, recall.v_proj, *outputs
    return outputs[0].in_features == outputs[1].in_features and all(
        x.bias is None for x in unbiased
    )


def fold(blocks: Sequence[Any], sequences: int) -> list[FoldedWeights]:
    """Fold blocks that are built alike, all at once, for a batch of so many `sequences`."""
    read = stack_layers([(x.slot_xattn.k_proj.weight, x.slot_xattn.v_proj.weight) for x in blocks])
    with without_autocast(read):
        write = stack_layers([[x.cdm.write_proj.weight] for x in blocks])
        if len(blocks) == 1:  # a CPU gives a batch of one product only one thread
            written: Sequence[Tensor] = [times_matrix(read.squeeze(0), write.squeeze(0))]
        else:
            written = unstack_layers(read @ write)
        initial = stack_layers([[x.cdm.slot_init] for x in blocks]) @ read.mT
    # Expanded here, the initial slots' gradients are summed over the batch for all blocks at once.
    keys, values = map(unstack_layers, initial[:, None].expand(-1, sequences, -1, -1).chunk(2, -1))
    inputs, outputs = _inputs(blocks, written), _outputs(blocks)
    return [
        FoldedWeights(block.norm_sa.eps, inputs[i], outputs[i], (keys[i], values[i]))
        for i, block in enumerate(blocks)
    ]


def _inputs(blocks: Sequence[Any], written: Sequence[Tensor]) -> list[PackedLinear]:
    weights, biases = [], []
    for block, keys_and_values in zip(blocks, written, strict=True):
        attention, gating = block.self_attn, (block.cdm.route, block.cdm.eta)
        direct = attention.q_proj, attention.k_proj, attention.v_proj, block.slot_xattn.q_proj
        weights.append([*(x.weight for x in direct), keys_and_values, *(x.weight for x in gating)])
        biases.append([*(x.bias for x in direct), None, *(x.bias for x in gating)])

    widths = [weight.shape[0] for weight in weights[0]]
    rows = sum(widths[:3]), widths[3], sum(widths[4:])  # those that each norm feeds
    gains = stack_layers([[norm.weight[None] for norm in _norms(x)] for x in blocks]).split(1, 1)
    scale = torch.cat([gain.expand(-1, n, -1) for gain, n in zip(gains, rows, strict=True)], 1)
    halves = [*widths[:4], widths[4] // 2, widths[4] // 2, *widths[5:]]
    return [PackedLinear(x.weight, x.bias, halves) for x in pack_layers(weights, biases, scale)]


def _outputs(blocks: Sequence[Any]) -> Sequence[Tensor]:
    pairs = stack_layers([(x.self_attn.o_proj.weight, x.slot_xattn.o_proj.weight) for x in blocks])
    side_by_side = pairs.unflatten(1, (2, -1)).transpose(1, 2)  # [blocks, d_model, 2, in / 2]
    cast = side_by_side.to(product_dtype(pairs), memory_format=torch.contiguous_format)
    return unstack_layers(cast.flatten(2))


def _norms(block: Any) -> tuple[nn.RMSNorm, ...]:
    return block.norm_sa, block.norm_sx, block.norm_cdm
