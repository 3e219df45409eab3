"""The CDM language model."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from slotfuse.models.cdm.config import CDMConfigV2
from slotfuse.models.cdm.generation import CDMDecoder
from slotfuse.models.cdm.memory import summed_entropy_loss
from slotfuse.models.cdm.network import CDMNetwork
from slotfuse.models.checkpoint import Checkpoint
from slotfuse.models.decoding import Generation, Sampler, seeded, vocabulary_size
from slotfuse.nn.documents import check_documents, cover_padded_tail
from slotfuse.nn.fusion import is_plain
from slotfuse.nn.loss import head_cross_entropy
from slotfuse.nn.padding import PaddedBatch, right_padded
from slotfuse.nn.pre_norm import normalize
from slotfuse.nn.projections import fuse
from slotfuse.ops.arguments import INTEGERS, Arguments
from slotfuse.ops.sequences import check_sequences


class Snapshot(NamedTuple):
    """How the slots were written in the step that made one new token."""

    text: str
    gates: list[list[float]]  # [n_layers][K]
    winner: int  # the slot with the largest gate in the last layer


class CDMLanguageModelV2(CDMNetwork):
    """A transformer in which every layer also reads and writes K slots of memory."""

    @classmethod
    def from_checkpoint(cls, path: str | os.PathLike[str]) -> "CDMLanguageModelV2":
        """The model in a checkpoint of its authors' or of `slotfuse train`, on the CPU."""
        return Checkpoint(path, "cdm").model(cls, CDMConfigV2)

    def forward(
        self,
        idx: Tensor,
        targets: Tensor | None = None,
        *,
        attention_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, Tensor] | Tensor:
        """``(logits, aux_loss)``, or with `targets` the training loss alone.

        Args:
            idx: ``[B, T]`` tokens, T at most ``max_len``.
            targets: ``[B, T]``, the token that follows each, or -100 for none.
            attention_mask: ``[B, T]``, 0 at padding, which may be anywhere. Without it, padding is
                what follows the last target of a row or document.
            cu_seqlens: ``[N + 1]`` offsets of documents packed into one row, which cover every real
                token. The limit ``max_len`` is then on each document.

        ``aux_loss`` is the layers' weighted entropy loss while training, and otherwise 0. The
        training loss is the mean cross-entropy plus that, and keeps no logits.
        """
        batch = self._checked_batch(idx, targets, attention_mask, cu_seqlens)
        x, gates = self.run_blocks(batch.tokens, batch.cu_seqlens)
        if self.training and self.cfg.entropy_reg > 0:
            entropy_loss = summed_entropy_loss(gates, batch.real, batch.cu_seqlens)
            aux_loss = self.cfg.entropy_reg * entropy_loss
        else:
            aux_loss = gates[0].new_zeros(())
        hidden = normalize(self.norm, x)
        if batch.targets is None:
            return fuse(self.head)(batch.restore(hidden))[0], aux_loss
        return head_cross_entropy(hidden, self.head, batch.targets) + aux_loss

    def _checked_batch(
        self, idx: Tensor, targets: Tensor | None, mask: Tensor | None, cu_seqlens: Tensor | None
    ) -> PaddedBatch:
        check, max_len = Arguments("CDMLanguageModelV2"), self.cfg.max_len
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

    @torch.no_grad()
    def generate(
        self,
        idx: Tensor,
        max_new: int,
        temperature: float = 1.0,
        top_k: int | None = 50,
        *,
        prompt_lengths: Tensor | Sequence[int] | None = None,
        end_token: int | None = None,
        seed: int | None = None,
    ) -> Tensor:
        """Continue each prompt of `idx`, ``[B, T]``, giving ``[B, T + max_new]``.

        Each token is predicted from the last ``max_len``. The model is left in eval mode.
        `slotfuse.models.decoding` describes the arguments.
        """
        self.eval()
        generation = Generation(
            idx,
            max_new,
            Sampler(temperature, top_k),
            vocab_size=vocabulary_size(self.embed, self.cfg.vocab_size),
            prompt_lengths=prompt_lengths,
            end_token=end_token,
        )
        with seeded(seed, idx.device):
            CDMDecoder(self, generation).run(call_model=not is_plain(self, CDMLanguageModelV2))
        return generation.tokens

    generate_fast = generate

    @torch.no_grad()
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
        self.eval()
        vocab_size = vocabulary_size(self.embed, self.cfg.vocab_size)
        generation = Generation(idx, max_new, Sampler(temperature, top_k), vocab_size=vocab_size)
        decoder = CDMDecoder(self, generation, record_gates=True)
        with seeded(seed, idx.device):
            decoder.run()
        assert decoder.gates is not None
        tokens, new = generation.tokens[0].tolist(), slice(idx.shape[1], None)
        snapshots = [
            Snapshot(tokenizer.decode([token]).strip(), gates, gates[-1].index(max(gates[-1])))
            for token, gates in zip(tokens[new], decoder.gates[new].tolist(), strict=True)
        ]
        return tokenizer.decode(tokens, skip_special_tokens=True), snapshots
