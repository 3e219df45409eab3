"""One tick of the belt. The public methods, the loss and generation all run this one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slotfuse.models.conveyer.attention import KeysValues, Placement, Prefix, recomputed
from slotfuse.models.conveyer.head import SlotLosses, SlotTargets, read_slots
from slotfuse.models.conveyer.prepared_block import PreparedBlock, Stream
from slotfuse.models.conveyer.state import BeltStepOutput
from slotfuse.nn.pre_norm import add_normalize, normalize
from slotfuse.nn.projections import Projection


class Tick(NamedTuple):
    """What a tick computes."""

    out: BeltStepOutput
    keys_values: list[KeysValues]  # of each block, for the tokens of this pass
    losses: SlotLosses | None


@dataclass
class PreparedModel:
    """All that a tick needs of a model. Valid until its weights, its mode or autocast change."""

    blocks: list[PreparedBlock]
    final_norm: nn.RMSNorm
    lm_head: Projection
    slot_heads: Projection  # a slot's candidate thought, the gate on it, and its logit of shifting
    expand_head: Projection
    embedding: Tensor
    temperatures: Tensor
    shift_prior: Tensor
    moving_slots: int  # how many move on at every tick
    has_thoughts: bool
    recomputes_blocks: bool

    def encode(
        self, x: Tensor, at: Placement, prefixes: Sequence[Prefix] | None, recompute: bool = False
    ) -> tuple[Stream, list[KeysValues]]:
        """The stream after the last block, and each block's keys and values for `x`."""
        stream, keys_values = Stream(x), []
        for index, block in enumerate(self.blocks):
            inputs = stream, at, None if prefixes is None else prefixes[index]
            if recompute:
                draws = block.may_draw or torch.compiler.is_compiling()
                stream, own = recomputed(block.forward, *inputs, draws=draws)
            else:
                stream, own = block.forward(*inputs)
            keys_values.append(own)
        return stream, keys_values

    def hidden(self, stream: Stream) -> Tensor:
        """The stream after the final norm."""
        if stream.update is None:
            return normalize(self.final_norm, stream.residual)
        return add_normalize(self.final_norm, stream.update, stream.residual)[0]

    def tick(
        self,
        x: Tensor,
        thought: Tensor,
        at: Placement,
        prefixes: Sequence[Prefix] | None,
        targets: SlotTargets | None = None,
    ) -> Tick:
        """Refine a belt whose thoughts are ``[B, S, D]``, and score it if there are `targets`.

        `x` is the blocks' input. Its last S tokens are the belt, and any before them are only
        encoded.
        """
        slots = thought.shape[1]
        stream, keys_values = self.encode(x, at, prefixes, self.recomputes_blocks)
        hidden = self.hidden(stream)
        if x.shape[1] > slots:
            hidden = hidden[:, -slots:]

        (logits,) = self.lm_head(hidden)
        head_inputs = (logits, self.temperatures[:slots], self.embedding, targets)
        if targets is None:
            probs, e_soft, losses = read_slots(*head_inputs)
        else:  # so that the logits are the only vocabulary-wide tensor that a tick keeps
            probs, e_soft, losses = recomputed(read_slots, *head_inputs)

        candidate, gate_logits, shift_logits = self.slot_heads(hidden)
        gate = gate_logits.sigmoid()
        if self.has_thoughts:
            thought = torch.addcmul(candidate, gate, thought - candidate)
        else:
            thought = torch.zeros_like(thought)

        front = self.moving_slots
        if slots > front:
            shifts = (shift_logits[:, front:, 0] + self.shift_prior[front:slots]).sigmoid()
            shift_prob = F.pad(shifts, (front, 0), value=1.0)
            (expand,) = self.expand_head(hidden[:, front - 1 : front + 1].flatten(1))
        else:
            shift_prob, expand = self.shift_prior.new_ones(hidden.shape[:2]), hidden[:, -1]

        out = BeltStepOutput(
            logits, probs, e_soft, candidate, gate, thought, shift_prob, expand, logits[:, 0]
        )
        return Tick(out, keys_values, losses)
