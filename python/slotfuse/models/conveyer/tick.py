"""One tick of the belt. The public methods, the loss and generation all run this one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from slotfuse.models.conveyer.attention import KeysValues, Placement, Prefix
from slotfuse.models.conveyer.prepared_block import PreparedBlock
from slotfuse.models.conveyer.state import BeltStepOutput
from slotfuse.nn.pre_norm import Stream
from slotfuse.nn.projections import Projection
from slotfuse.ops.gate_thoughts import gate_thoughts
from slotfuse.ops.read_slots import read_slots
from slotfuse.precision import product_dtype
from slotfuse.torch_internals import in_function_transform


class SlotTargets(NamedTuple):
    """What the slots of one tick are scored against."""

    tokens: Tensor  # [B, S]
    earlier_logits: Tensor | None  # [B, F - 1, V]: the last tick's front, moved on by a slot


class Tick(NamedTuple):
    """What a tick computes."""

    out: BeltStepOutput
    keys_values: list[KeysValues]  # of each block, for the tokens of this pass, if asked for
    losses: Tensor | None  # [B, S, 3], as `read_slots` gives them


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
        if at.prefix_length is not None and any(block.needs_full_mask() for block in self.blocks):
            first: Any = prefixes and prefixes[0]
            at = at.with_full_mask(first.keys.shape[1], x.shape[1])
        # torch.func has no checkpoints.
        recompute = recompute and torch.is_grad_enabled() and not in_function_transform()
        for index, block in enumerate(self.blocks):
            run = block.recomputed if recompute else block.forward
            stream, own = run(stream, at, None if prefixes is None else prefixes[index])
            if own is not None:
                keys_values.append(own)
        return stream, keys_values

    def hidden(self, stream: Stream) -> Tensor:
        """The stream after the final norm."""
        return stream.normalize(self.final_norm)[0]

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
        probs, e_soft, losses = read_slots(
            logits,
            self.temperatures[:slots],
            self.embedding.to(product_dtype(self.embedding)),
            *(targets or ()),
            probs_dtype=self.embedding.dtype,
        )

        front, (candidate, gate_logits, shift_logits) = self.moving_slots, self.slot_heads(hidden)
        thought, gate, shift_prob = gate_thoughts(
            candidate, gate_logits, shift_logits, thought, self.shift_prior[:slots], front
        )
        if not self.has_thoughts:
            thought = torch.zeros_like(thought)
        if slots > front:
            shift_prob = shift_prob.squeeze(-1)
            (expand,) = self.expand_head(hidden[:, front - 1 : front + 1].flatten(1))
        else:
            shift_prob, expand = self.shift_prior.new_ones(hidden.shape[:2]), hidden[:, -1]

        out = BeltStepOutput(
            logits, probs, e_soft, candidate, gate, thought, shift_prob, expand, logits[:, 0]
        )
        return Tick(out, keys_values, losses)
