"""The Conveyer language model: the network with its training loss and generation."""

import os
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from slotfuse.backend import can_read
from slotfuse.models.checkpoint import Checkpoint
from slotfuse.models.conveyer.config import ConveyerConfig, RolloutSettings
from slotfuse.models.conveyer.generation import BeltDecoder, FusedDecoder, MethodDecoder, fix_tokens
from slotfuse.models.conveyer.network import (
    ConveyerNetwork,
    check_clamp,
    check_range,
    has_replaced_methods,
)
from slotfuse.models.conveyer.rollout import draw, longest_row, rollout_loss
from slotfuse.models.decoding import Generates, Sampler, Text, vocabulary_size
from slotfuse.models.saving import Saveable
from slotfuse.nn.padding import right_padded
from slotfuse.nn.terms import LossTerms
from slotfuse.ops.arguments import INTEGERS, Arguments
from slotfuse.torch_internals import assert_on_device, in_function_transform


class ConveyerDiffusionLM(Generates, ConveyerNetwork, Saveable):
    """A transformer that refines a belt of S draft tokens and commits the first at every tick.

    A tick is `forward_belt`, then `append_committed_token` and `shift_belt_left`. `forward` with
    targets and `generate` run many ticks faster than those can, and call them if one is replaced.
    """

    architecture = "conveyer"

    @classmethod
    def from_checkpoint(cls, path: str | os.PathLike[str]) -> "ConveyerDiffusionLM":
        """The model in a checkpoint of its author's or of `slotfuse train`, on the CPU."""
        return Checkpoint(path, cls.architecture).model(cls, ConveyerConfig)

    def checkpoint_config(self) -> dict[str, Any]:
        return {"model": asdict(self.cfg)}

    def forward(
        self,
        tokens: Tensor,
        targets: Tensor | None = None,
        *,
        attention_mask: Tensor | None = None,
        rollout: RolloutSettings | None = None,
        start_tick: Tensor | int | None = None,
        prompt_lengths: Tensor | None = None,
        return_terms: bool = False,
    ) -> Tensor | LossTerms:
        """The training loss, or without `targets` the next-token logits ``[B, T, V]``.

        Args:
            tokens: ``[B, T]``.
            targets: ``[B, T]``, the token that follows each, or -100 for none.
            attention_mask: ``[B, T]``, 0 at padding. By default, padding is what follows a row's
                last target. The next arguments count real tokens only.
            rollout: the number of ticks and the weights of the loss's terms.
            start_tick: the first tick, from 1 to the longest row's length. Drawn by default.
            prompt_lengths: ``[B]``, how many tokens of each row the belt is given rather than
                scored on. Drawn by default.
            return_terms: return a `slotfuse.nn.LossTerms` in place of the loss.
        """
        check = Arguments("ConveyerDiffusionLM")
        check.tensor("tokens", tokens, "B T", dtypes=INTEGERS)
        check.optional("prompt_lengths", prompt_lengths, "B", dtypes=INTEGERS)
        check.at_least(1, "T")
        batch = right_padded(check, tokens, targets, attention_mask)
        if batch.targets is None:
            if return_terms:
                raise ValueError("ConveyerDiffusionLM: return_terms needs targets, got None")
            return batch.restore(self.forward_causal_and_cache(batch.tokens, 0)[0])
        lengths, settings = batch.lengths(), RolloutSettings() if rollout is None else rollout
        start = None if start_tick is None else _checked_start(check, start_tick, lengths)
        draws = draw(self, lengths, settings, start, prompt_lengths)
        return rollout_loss(
            self, batch.tokens, batch.targets, lengths, settings, draws, return_terms
        )

    def _vocabulary_size(self) -> int:
        return vocabulary_size(self.tok_emb, self.vocab_size)

    def _decoder(
        self,
        text: Text,
        sampler: Sampler,
        *,
        clamp_tokens: Tensor | None = None,
        clamp_mask: Tensor | None = None,
        deterministic_spawn: bool | None = None,
        active_slots: int | None = None,
    ) -> BeltDecoder:
        """The keywords are those that `generate` and `stream` take for this model alone.

        Args:
            clamp_tokens, clamp_mask: ``[B, max_new]`` or ``[max_new]``. Where the mask is true the
                new token is the given one, and the belt sees it coming, so that it fills the gaps.
            deterministic_spawn: whether new slots get no noise. By default, only when greedy.
            active_slots: how many of the belt's first slots are used. By default all.
        """
        check_clamp("generate", clamp_tokens, clamp_mask)
        if clamp_tokens is not None and clamp_mask is not None:
            fix_tokens(text, clamp_tokens, clamp_mask)
        deterministic = sampler.is_greedy if deterministic_spawn is None else deterministic_spawn
        kind = MethodDecoder if has_replaced_methods(self) else FusedDecoder
        return kind(self, text, deterministic, active_slots)


def _checked_start(check: Arguments, start: Tensor | int, lengths: Tensor) -> Tensor:
    """`start` as a tensor. Past the end of every row, it would leave the belt without a loss."""
    if not isinstance(start, Tensor):
        check_range("start_tick", start, 1, check["T"])
        start = torch.full((), start, device=lengths.device)
    check.tensor("start_tick", start, "", dtypes=INTEGERS)
    # Under `vmap`, no single length can be read.
    longest = (
        torch.full_like(start, check["T"]) if in_function_transform() else longest_row(lengths)
    )
    if can_read(longest):
        check_range("start_tick", int(start), 1, int(longest))
    else:
        problem = "ConveyerDiffusionLM: start_tick must be from 1 to the longest row's length"
        assert_on_device((start >= 1) & (start <= longest), problem)
    return start
