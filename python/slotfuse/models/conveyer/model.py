"""The Conveyer language model: the network with its training loss and generation."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from slotfuse.backend import can_read
from slotfuse.models.accumulation import Accumulates, Batch
from slotfuse.models.checkpoint import Checkpoint
from slotfuse.models.conveyer.config import ConveyerConfig, RolloutSettings
from slotfuse.models.conveyer.generation import BeltDecoder, FusedDecoder, MethodDecoder, fix_tokens
from slotfuse.models.conveyer.network import (
    ConveyerNetwork,
    check_clamp,
    check_range,
    has_replaced_methods,
)
from slotfuse.models.conveyer.rollout import (
    draw,
    draw_prompt_lengths,
    draw_start,
    longest_row,
    loss_counts,
    rollout_loss,
)
from slotfuse.models.decoding import Generates, Sampler, Text, vocabulary_size
from slotfuse.models.saving import Saveable
from slotfuse.nn.padding import PaddedBatch, right_padded
from slotfuse.nn.terms import Counts, LossTerms
from slotfuse.ops.arguments import INTEGERS, Arguments
from slotfuse.torch_internals import assert_on_device, in_function_transform

_LONGEST_ROW = 2**31 - 1


class ConveyerDiffusionLM(Generates, ConveyerNetwork, Saveable, Accumulates):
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
        totals: Mapping[str, Any] | None = None,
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
            totals: the counts of a larger batch, from `as_one_batch`. The loss is then this
                batch's share of that one's, whose longest row bounds `start_tick`.
        """
        check, batch = _checked_batch(tokens, targets, attention_mask, prompt_lengths)
        if batch.targets is None:
            if return_terms or totals is not None:
                option = "return_terms" if return_terms else "totals"
                raise ValueError(f"ConveyerDiffusionLM: {option} needs targets, got None")
            return batch.restore(self.forward_causal_and_cache(batch.tokens, 0)[0])
        if totals is not None and (start_tick is None or prompt_lengths is None):
            raise ValueError(
                "ConveyerDiffusionLM: totals needs the start_tick and the prompt_lengths that it "
                "was counted with, got None"
            )
        lengths, settings = batch.lengths(), rollout or RolloutSettings()
        start = None
        if start_tick is not None:
            start = _checked_start(check, start_tick, lengths, is_part=totals is not None)
        draws = draw(self, lengths, settings, start, prompt_lengths)
        return rollout_loss(
            self, batch.tokens, batch.targets, lengths, settings, draws, return_terms, totals
        )

    def _with_draws(self, batches: list[Batch], group: "dist.ProcessGroup | None") -> list[Batch]:
        """One start for all the batches, which only the longest row of all need reach."""
        for name in "tokens", "targets":
            if any(batch.get(name) is None for batch in batches):
                raise ValueError(f"as_one_batch: each of Conveyer's batches needs {name}, got None")
        settings, *others = (batch.get("rollout") or RolloutSettings() for batch in batches)
        if unlike := [other for other in others if other != settings]:
            raise ValueError(
                f"as_one_batch: the batches need one rollout, got {settings} and {unlike[0]}"
            )
        lengths = [
            _checked_batch(x["tokens"], x["targets"], x.get("attention_mask"))[1].lengths()
            for x in batches
        ]
        longest = longest_row(torch.cat(lengths))
        if group is not None:
            dist.all_reduce(longest, dist.ReduceOp.MAX, group)
        start = draw_start(self, longest, settings)
        if group is not None:
            dist.broadcast(start, group=group, group_src=0)

        drawn = []
        for batch, own in zip(batches, lengths, strict=True):
            draws = {"start_tick": start, "prompt_lengths": draw_prompt_lengths(own, settings)}
            drawn.append(draws | {name: x for name, x in batch.items() if x is not None})
            if batch.get("start_tick") is not None:
                _check_reached(torch.as_tensor(batch["start_tick"], device=own.device), longest)
        return drawn

    def _loss_counts(
        self,
        tokens: Tensor,
        targets: Tensor,
        start_tick: Tensor | int,
        prompt_lengths: Tensor,
        attention_mask: Tensor | None = None,
        rollout: RolloutSettings | None = None,
    ) -> Counts:
        check, batch = _checked_batch(tokens, targets, attention_mask, prompt_lengths)
        assert batch.targets is not None
        lengths, settings = batch.lengths(), rollout or RolloutSettings()
        start = _checked_start(check, start_tick, lengths, is_part=True)
        return loss_counts(self, batch.targets, lengths, settings, start, prompt_lengths)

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


def _checked_batch(
    tokens: Tensor,
    targets: Tensor | None,
    mask: Tensor | None,
    prompt_lengths: Tensor | None = None,
) -> tuple[Arguments, PaddedBatch]:
    check = Arguments("ConveyerDiffusionLM")
    check.tensor("tokens", tokens, "B T", dtypes=INTEGERS)
    check.optional("prompt_lengths", prompt_lengths, "B", dtypes=INTEGERS)
    check.at_least(1, "T")
    return check, right_padded(check, tokens, targets, mask)


def _checked_start(check: Arguments, start: Tensor | int, lengths: Tensor, is_part: bool) -> Tensor:
    """`start` as a tensor. A part of a larger batch need not reach it."""
    most = _LONGEST_ROW if is_part else check["T"]
    if not isinstance(start, Tensor):
        check_range("start_tick", start, 1, most)
        start = torch.full((), start, device=lengths.device)
    check.tensor("start_tick", start, "", dtypes=INTEGERS)
    # Under `vmap`, no single length can be read.
    if is_part or in_function_transform():
        _check_reached(start, torch.full_like(start, most))
    else:
        _check_reached(start, longest_row(lengths))
    return start


def _check_reached(start: Tensor, longest: Tensor) -> None:
    """Past the end of every row, a start would leave the belt without a loss."""
    if can_read(longest):
        check_range("start_tick", int(start), 1, int(longest))
    else:
        problem = "ConveyerDiffusionLM: start_tick must be from 1 to the longest row's length"
        assert_on_device((start >= 1) & (start <= longest), problem)
