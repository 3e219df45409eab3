"""The CDM language model."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from slotfuse.models.accumulation import Accumulates
from slotfuse.models.cdm.block import CDMBlockV2, CDMBlockV3
from slotfuse.models.cdm.config import CDMConfigV2, CDMConfigV3
from slotfuse.models.cdm.generation import CDMDecoder
from slotfuse.models.cdm.losses import (
    count_sequences,
    count_wins,
    summed_balancing_loss,
    summed_entropy_loss,
)
from slotfuse.models.cdm.memory import CompetitiveDockingMemoryV3, Routing
from slotfuse.models.cdm.network import CDMNetwork
from slotfuse.models.checkpoint import Checkpoint
from slotfuse.models.decoding import Generates, Generation, Sampler, Text, vocabulary_size
from slotfuse.models.saving import Saveable
from slotfuse.nn.documents import check_documents, cover_padded_tail
from slotfuse.nn.fusion import is_plain
from slotfuse.nn.loss import head_cross_entropy
from slotfuse.nn.padding import PaddedBatch, right_padded
from slotfuse.nn.projections import fuse
from slotfuse.nn.terms import Counts, LossTerms, checked_totals, share_of
from slotfuse.ops.arguments import INTEGERS, Arguments
from slotfuse.ops.scan_arguments import check_sequences


class Snapshot(NamedTuple):
    """How the slots were written in the step that made one new token."""

    text: str
    gates: list[list[float]]  # [n_layers][K]
    winner: int  # the slot with the largest gate in the last layer


class CDMLanguageModel(Generates, CDMNetwork, Saveable, Accumulates):
    """A transformer in which every layer also reads and writes K slots of memory."""

    def checkpoint_config(self) -> dict[str, Any]:
        return asdict(self.cfg)

    def forward(
        self,
        idx: Tensor,
        targets: Tensor | None = None,
        *,
        attention_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        return_terms: bool = False,
        totals: Mapping[str, Any] | None = None,
    ) -> tuple[Tensor, Tensor] | Tensor | LossTerms:
        """``(logits, aux_loss)``, or with `targets` the training loss alone.

        Args:
            idx: ``[B, T]`` tokens, T at most ``max_len``.
            targets: ``[B, T]``, the token that follows each, or -100 for none.
            attention_mask: ``[B, T]``, 0 at padding, which may be anywhere. Without it, padding is
                what follows the last target of a row or document.
            cu_seqlens: ``[N + 1]`` offsets of documents packed into one row, which cover every real
                token. The limit ``max_len`` is then on each document.
            return_terms: With `targets`, whether to return the loss as `LossTerms`.
            totals: The counts of a larger batch, from `as_one_batch`. The loss is then this
                batch's share of that one's.

        ``aux_loss`` is the sum of the layers' weighted auxiliary losses while training, and
        otherwise 0. The training loss is the mean cross-entropy plus that, and keeps no logits.
        """
        name = type(self).__name__
        if targets is None and (return_terms or totals is not None):
            option = "return_terms=True" if return_terms else "totals"
            raise ValueError(f"{name}: {option} needs targets, got None")
        batch = self._checked_batch(idx, targets, attention_mask, cu_seqlens)
        stream, routings = self.run_blocks(batch.tokens, batch.cu_seqlens)
        counts = self._counts(batch, routings) if return_terms or totals is not None else {}
        whole = None if totals is None else checked_totals(name, totals, counts)
        terms = self._auxiliary_terms(routings, batch, whole) if self.training else {}
        hidden, _ = stream.normalize(self.norm)
        if batch.targets is None:
            first, *others = terms.values() or [routings[0].gates.new_zeros(())]
            return fuse(self.head)(batch.restore(hidden))[0], sum(others, first)
        cross_entropy = head_cross_entropy(hidden, self.head, batch.targets)
        if whole is not None:
            cross_entropy = share_of(cross_entropy, counts["targets"], whole["targets"])
        loss = sum(terms.values(), cross_entropy)
        if not return_terms:
            return loss
        return LossTerms(loss, {"cross_entropy": cross_entropy, **terms}, counts)

    def _auxiliary_terms(
        self, routings: list[Routing], batch: PaddedBatch, totals: Counts | None
    ) -> dict[str, Tensor]:
        if not self.cfg.entropy_reg > 0:
            return {}
        gates, weight = [routing.gates for routing in routings], self.cfg.entropy_reg
        entropy = summed_entropy_loss(gates, batch.real, batch.cu_seqlens, weight)
        if totals is not None:
            assert batch.real is not None
            sequences = count_sequences(batch.real, batch.cu_seqlens)
            entropy = share_of(entropy, sequences, totals["sequences"])
        return {"entropy": entropy}

    def _counts(self, batch: PaddedBatch, routings: list[Routing]) -> Counts:
        return _data_counts(batch)

    def _loss_counts(
        self,
        idx: Tensor,
        targets: Tensor | None = None,
        attention_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> Counts | None:
        batch = self._checked_batch(idx, targets, attention_mask, cu_seqlens)
        return None if batch.targets is None else _data_counts(batch)

    def _checked_batch(
        self, idx: Tensor, targets: Tensor | None, mask: Tensor | None, cu_seqlens: Tensor | None
    ) -> PaddedBatch:
        check, max_len = Arguments(type(self).__name__), self.cfg.max_len
        check.tensor("idx", idx, "B T", dtypes=INTEGERS)
        check.at_least(1, "T")
        check_sequences(check, cu_seqlens)
        if cu_seqlens is None and check["T"] > max_len:
            raise ValueError(
                f"{check.op}: idx must have at most max_len={max_len} tokens, got {check['T']}"
            )
        batch = right_padded(check, idx, targets, mask, cu_seqlens)
        offsets = batch.cu_seqlens
        if offsets is None:
            return batch
        if batch.real is not None:
            offsets = cover_padded_tail(offsets, batch.real, max_len)
        check_documents(check.op, offsets, check["T"], max_len, on_device=True)
        return PaddedBatch(batch.tokens, batch.targets, batch.real, offsets, batch.moved_to)

    def _vocabulary_size(self) -> int:
        return vocabulary_size(self.embed, self.cfg.vocab_size)

    def _decoder(self, text: Text, sampler: Sampler) -> CDMDecoder:
        if any(module.training for module in self.modules()):
            self.eval()  # for good, as in the original
        return CDMDecoder(self, text, call_model=not is_plain(self, CDMLanguageModel))

    generate_fast = Generates.generate

    def generate_with_slots(
        self,
        idx: Tensor,
        max_new: int,
        tokenizer: Any,
        temperature: float = 1.0,
        top_k: int | None = 50,
        *,
        seed: int | None = None,
    ) -> tuple[str, list[Snapshot]]:
        """The first row's text after `generate`, and a `Snapshot` for each of its new tokens.

        `tokenizer` needs ``decode(ids, skip_special_tokens=False)``, as Hugging Face's have.
        """
        generation = Generation(self, idx, max_new, temperature, top_k, seed=seed)
        assert isinstance(generation.decoder, CDMDecoder)
        steps = generation.decoder.record_gates()
        tokens, recorded = generation.result()[0].tolist(), map(Tensor.tolist, steps)
        snapshots = [
            Snapshot(tokenizer.decode([token]).strip(), gates, gates[-1].index(max(gates[-1])))
            for token, gates in zip(tokens[idx.shape[1] :], recorded, strict=True)
        ]
        return tokenizer.decode(tokens, skip_special_tokens=True), snapshots


class CDMLanguageModelV2(CDMLanguageModel):
    """Version 2, whose auxiliary loss is the entropy loss."""

    architecture = "cdm"
    block_class = CDMBlockV2

    @classmethod
    def from_checkpoint(cls, path: str | os.PathLike[str]) -> "CDMLanguageModelV2":
        """The model in a checkpoint of its authors' or of `slotfuse train`, on the CPU."""
        return Checkpoint(path, cls.architecture).model(cls, CDMConfigV2)


class CDMLanguageModelV3(CDMLanguageModel):
    """Version 3, which adds a learned rate for each slot and a load-balancing loss."""

    architecture = "cdm-v3"
    block_class = CDMBlockV3
    cfg: CDMConfigV3

    @classmethod
    def from_checkpoint(cls, path: str | os.PathLike[str]) -> "CDMLanguageModelV3":
        """The model in a checkpoint of its authors' or of `slotfuse train`, on the CPU."""
        return Checkpoint(path, cls.architecture).model(cls, CDMConfigV3)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for module in self.modules():
            if isinstance(module, CompetitiveDockingMemoryV3):
                torch.nn.init.constant_(module.log_alpha, self.cfg.alpha_init)

    def get_alpha_stats(self) -> dict[str, dict[str, float]]:
        """Each slot's rate to four places, as ``stats["layer_0"]["slot_3"]``."""
        blocks: Any = self.blocks
        rates = [block.cdm.log_alpha.sigmoid().tolist() for block in blocks]
        return {
            f"layer_{layer}": {f"slot_{slot}": round(rate, 4) for slot, rate in enumerate(own)}
            for layer, own in enumerate(rates)
        }

    def _balances_load(self) -> bool:
        return self.training and self.cfg.lbl_coeff > 0

    def _auxiliary_terms(
        self, routings: list[Routing], batch: PaddedBatch, totals: Counts | None
    ) -> dict[str, Tensor]:
        terms = super()._auxiliary_terms(routings, batch, totals)
        if self._balances_load():
            wins = None if totals is None else totals["wins"]
            terms["load_balancing"] = summed_balancing_loss(
                _probabilities(routings), batch.real, self.cfg.lbl_coeff, wins
            )
        return terms

    def _counts(self, batch: PaddedBatch, routings: list[Routing]) -> Counts:
        counts = super()._counts(batch, routings)
        if self._balances_load():
            counts["wins"] = count_wins(_probabilities(routings), batch.real)
        return counts

    def _loss_counts(self, *args: Any, **kwargs: Any) -> Counts | None:
        return None if self._balances_load() else super()._loss_counts(*args, **kwargs)


def _data_counts(batch: PaddedBatch) -> Counts:
    """The counts that do not depend on the weights."""
    assert batch.real is not None
    sequences = count_sequences(batch.real, batch.cu_seqlens)
    return {"targets": batch.count_targets(), "sequences": sequences}


def _probabilities(routings: list[Routing]) -> list[Tensor]:
    return [x.probabilities for x in routings if x.probabilities is not None]
