"""The CDM language model."""

import os
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from slotfuse.models.cdm.attention import RoPE, given
from slotfuse.models.cdm.block import CDMBlockV2
from slotfuse.models.cdm.config import CDMConfigV2
from slotfuse.models.cdm.generation import Decoder
from slotfuse.models.cdm.memory import INIT_STD, CompetitiveDockingMemory, mean_entropy_loss
from slotfuse.models.checkpoint import Checkpoint
from slotfuse.models.decoding import Generation, Sampler, seeded
from slotfuse.nn.attention import check_documents
from slotfuse.nn.fusion import is_plain
from slotfuse.nn.loading import Loadable
from slotfuse.nn.loss import head_cross_entropy
from slotfuse.nn.norm import RMSNorm
from slotfuse.nn.pre_norm import normalize
from slotfuse.nn.projections import fuse
from slotfuse.ops.arguments import INTEGERS, Arguments

Snapshot = tuple[str, list[list[float]], int]
"""A new token's text, every layer's gates in the step that made it, and the last layer's winner."""


class CDMLanguageModelV2(Loadable):
    """A transformer in which every layer also reads and writes K slots of memory."""

    ties: ClassVar = {"head.weight": "embed.weight"}

    def __init__(self, cfg: CDMConfigV2) -> None:
        super().__init__()
        self.cfg = cfg
        self.embed = nn.Embedding(cfg.vocab_size, cfg.d_model)
        self.blocks = nn.ModuleList(CDMBlockV2(cfg) for _ in range(cfg.n_layers))
        self.norm = RMSNorm(cfg.d_model)
        self.head = nn.Linear(cfg.d_model, cfg.vocab_size, bias=False)
        self.tie()
        self._init_weights()

    @classmethod
    def from_checkpoint(cls, path: str | os.PathLike[str]) -> "CDMLanguageModelV2":
        """The model in a checkpoint of its authors' or of `slotfuse train`, on the CPU."""
        return Checkpoint(path, "cdm").model(cls, CDMConfigV2)

    def reset_parameters(self) -> None:
        """Initialise everything afresh, as a model built on the meta device needs."""
        for module in self.modules():
            if isinstance(module, (CompetitiveDockingMemory, RoPE, nn.RMSNorm)):
                module.reset_parameters()
        self._init_weights()

    def _init_weights(self) -> None:
        # Every bias becomes 0, also the -2 of `eta`: that is how the authors' model was trained.
        for module in self.modules():
            if isinstance(module, (nn.Embedding, nn.Linear)):
                nn.init.normal_(module.weight, std=INIT_STD)
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)

    def forward(
        self, idx: Tensor, targets: Tensor | None = None, *, cu_seqlens: Tensor | None = None
    ) -> tuple[Tensor, Tensor] | Tensor:
        """``(logits, aux_loss)``, or with `targets` the training loss alone.

        Args:
            idx: ``[B, T]`` tokens, T at most ``max_len``.
            targets: ``[B, T]``, the token that follows each, or -100 for none.
            cu_seqlens: ``[N + 1]`` offsets, from 0 to T, of documents packed into one row. The
                limit ``max_len`` is then on each document.

        ``aux_loss`` is the layers' weighted entropy loss while training, and otherwise 0. The
        training loss is the mean cross-entropy plus that, and keeps no logits.
        """
        self._check(idx, targets, cu_seqlens)
        x, gates = self.run_blocks(idx, cu_seqlens)
        if self.training and self.cfg.entropy_reg > 0:
            weight = self.cfg.entropy_reg * len(gates)
            aux_loss = weight * mean_entropy_loss(torch.cat(gates), cu_seqlens)
        else:
            aux_loss = gates[0].new_zeros(())
        hidden = normalize(self.norm, x)
        if targets is None:
            return fuse(self.head)(hidden)[0], aux_loss
        return head_cross_entropy(hidden, self.head, targets) + aux_loss

    def run_blocks(
        self, idx: Tensor, cu_seqlens: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """The last block's output, and every block's gates."""
        x, gates = self.embed(idx), []
        for block in self.blocks:
            x, layer_gates = block(x, **given(cu_seqlens=cu_seqlens))
            gates.append(layer_gates)
        return x, gates

    def _check(self, idx: Tensor, targets: Tensor | None, cu_seqlens: Tensor | None) -> None:
        check, max_len = Arguments("CDMLanguageModelV2"), self.cfg.max_len
        check.tensor("idx", idx, "B T", dtypes=INTEGERS)
        check.optional("targets", targets, "B T", dtypes=INTEGERS)
        check.at_least(1, "T")
        if cu_seqlens is not None:
            check_documents(check, cu_seqlens, max_len)
        elif check["T"] > max_len:
            raise ValueError(
                f"{check.op}: idx must have at most max_len={max_len} tokens, got {check['T']}"
            )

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
            vocab_size=self.cfg.vocab_size,
            prompt_lengths=prompt_lengths,
            end_token=end_token,
        )
        with seeded(seed, idx.device):
            Decoder(self, generation).run(call_model=not is_plain(self, CDMLanguageModelV2))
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
        sampler = Sampler(temperature, top_k)
        generation = Generation(idx, max_new, sampler, vocab_size=self.cfg.vocab_size)
        decoder = Decoder(self, generation, record_gates=True)
        with seeded(seed, idx.device):
            decoder.run()
        assert decoder.gates is not None
        tokens, new = generation.tokens[0].tolist(), slice(idx.shape[1], None)
        snapshots = [
            (tokenizer.decode([token]).strip(), gates, gates[-1].index(max(gates[-1])))
            for token, gates in zip(tokens[new], decoder.gates[new].tolist(), strict=True)
        ]
        return tokenizer.decode(tokens, skip_special_tokens=True), snapshots

    def param_count(self) -> int:
        """The number of parameters, the tied head counted once."""
        return sum(parameter.numel() for parameter in self.parameters())
