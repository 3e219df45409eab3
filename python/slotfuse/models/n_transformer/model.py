"""A language model with its coupler and losses."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, Literal, overload

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slotfuse.models.accumulation import Accumulates
from slotfuse.models.checkpoint import Checkpoint
from slotfuse.models.decoding import Generates, Sampler, Text
from slotfuse.models.idle import with_idle_parameters
from slotfuse.models.n_transformer.config import NTCfg
from slotfuse.models.n_transformer.coupler import CoupledSequence, NTransformerCoupler, couple
from slotfuse.models.n_transformer.generation import NTransformerDecoder
from slotfuse.models.n_transformer.heads import over_vocabulary
from slotfuse.models.n_transformer.language_models import hidden_and_logits, vocabulary_of
from slotfuse.models.n_transformer.losses import PFLosses, loss_of_each_row
from slotfuse.models.saving import Saveable
from slotfuse.models.small_transformer import SmallTransformer, SmallTransformerConfig
from slotfuse.nn.fusion import is_plain, is_watched
from slotfuse.nn.padding import IGNORE_INDEX, PaddedBatch, right_padded
from slotfuse.nn.terms import Counts, LossTerms, checked_totals, share_of
from slotfuse.ops.arguments import INTEGERS, Arguments
from slotfuse.ops.logits_loss import logits_loss


class NTransformersModel(Generates, Saveable, Accumulates):
    """`lm` is any module from tokens ``[B, T]`` to ``(hidden [B, T, d], logits [B, T, V])``."""

    architecture = "n-transformer"

    def __init__(self, lm: nn.Module, coupler: NTransformerCoupler, losses: PFLosses) -> None:
        super().__init__()
        self.lm = lm
        self.coupler = coupler
        self.losses = losses

    @classmethod
    def from_checkpoint(
        cls, path: str | os.PathLike[str], lm: nn.Module | None = None
    ) -> "NTransformersModel":
        """Load a model onto the CPU, in eval mode. `lm` receives the language model's weights.

        A checkpoint describes only the transformer of ``slotfuse train``, which needs no `lm`.
        """
        checkpoint = Checkpoint(path, cls.architecture)
        if lm is None:
            if not checkpoint.has("lm"):
                raise checkpoint.error("does not describe its language model: pass one as lm=")
            lm_config = checkpoint.config(SmallTransformerConfig, "lm")
            lm = checkpoint.build(lambda: SmallTransformer(lm_config))
        coupler = checkpoint.build(lambda: NTransformerCoupler(checkpoint.config(NTCfg)))
        weights = checkpoint.contents["config"].get("losses", {})
        model = cls(lm, coupler, checkpoint.build(lambda: PFLosses(**weights)))
        checkpoint.load_into(model)
        return model.eval()

    def checkpoint_config(self) -> dict[str, Any]:
        weights = {name: x for name, x in vars(self.losses).items() if name.startswith("lambda_")}
        lm = {"lm": asdict(self.lm.cfg)} if isinstance(self.lm, SmallTransformer) else {}
        return {"model": asdict(self.coupler.cfg), **lm, "losses": weights}

    @overload
    def forward(
        self,
        x: Tensor,
        y: Tensor | None = None,
        *,
        attention_mask: Tensor | None = None,
        totals: Mapping[str, Any] | None = None,
    ) -> dict[str, Tensor]: ...

    @overload
    def forward(
        self,
        x: Tensor,
        *,
        targets: Tensor,
        attention_mask: Tensor | None = None,
        totals: Mapping[str, Any] | None = None,
    ) -> Tensor: ...

    @overload
    def forward(
        self,
        x: Tensor,
        y: Tensor | None = None,
        *,
        targets: Tensor | None = None,
        attention_mask: Tensor | None = None,
        return_terms: Literal[True],
        totals: Mapping[str, Any] | None = None,
    ) -> LossTerms: ...

    def forward(
        self,
        x: Tensor,
        y: Tensor | None = None,
        *,
        targets: Tensor | None = None,
        attention_mask: Tensor | None = None,
        return_terms: bool = False,
        totals: Mapping[str, Any] | None = None,
    ) -> dict[str, Tensor] | Tensor | LossTerms:
        """Run the tokens `x`, ``[B, T]``, from a fresh field.

        Args:
            y: labels aligned with `x`, so that position t is scored on ``y[:, t + 1]``.
            targets: the token after each of `x`. Here and in `y`, -100 is ignored.
            attention_mask: 0 at padding. Without it, padding is what follows a row's last label
                or target.
            return_terms: whether to return the loss as `LossTerms`. They are ``"cross_entropy"``
                and ``"field"``, which is a mean over the rows that have a real token.
            totals: the counts of a larger batch, from `as_one_batch`. The loss is then this
                batch's share of that one's.

        Returns:
            With `targets`, the loss. Otherwise ``{"logits"}``, and with `y` also ``"loss"`` and
            its terms ``"loss_llm"`` and ``"loss_pf"``.
        """
        batch = _checked_batch(x, y, targets, attention_mask)
        if batch.targets is None and (return_terms or totals is not None):
            option = "return_terms" if return_terms else "totals"
            raise ValueError(f"NTransformersModel: {option} needs y or targets, got neither")
        lengths = batch.lengths()
        at_least_one = lengths.clamp_min(1)

        coupler = self.coupler
        state = coupler.initial_state(x.shape[0], device=x.device)
        hidden, logits = hidden_and_logits(self.lm(batch.tokens))
        coupled = couple(coupler, state, hidden, logits, at_least_one)
        logits = _with_segment_offset(coupler, coupled, hidden, lengths)
        if batch.targets is None:
            return {"logits": batch.restore(logits)}

        loss_llm = with_idle_parameters(logits_loss(logits, batch.targets), coupler.parameters())
        pull = coupler.adapter_out(_last_tokens(hidden, lengths, 1)[:, 0]).mean(1)
        loss_pf = _field_loss(self.losses, pull, coupled, lengths > 0)
        counts = _counts(batch) if return_terms or totals is not None else {}
        if totals is not None:
            whole = checked_totals("NTransformersModel", totals, counts)
            loss_llm = share_of(loss_llm, counts["targets"], whole["targets"])
            loss_pf = share_of(loss_pf, counts["sequences"], whole["sequences"])
        loss = loss_llm + loss_pf
        if return_terms:
            return LossTerms(loss, {"cross_entropy": loss_llm, "field": loss_pf}, counts)
        if y is None:
            return loss
        logits = batch.restore(logits)
        return {"logits": logits, "loss": loss, "loss_llm": loss_llm, "loss_pf": loss_pf}

    def _loss_counts(
        self,
        x: Tensor,
        y: Tensor | None = None,
        targets: Tensor | None = None,
        attention_mask: Tensor | None = None,
    ) -> Counts | None:
        batch = _checked_batch(x, y, targets, attention_mask)
        return None if batch.targets is None else _counts(batch)

    def _vocabulary_size(self) -> int:
        return vocabulary_of(self.lm, self.coupler.cfg.vocab_size)

    def _decoder(self, text: Text, sampler: Sampler) -> NTransformerDecoder:
        return NTransformerDecoder(self, text)


def _checked_batch(
    x: Tensor, y: Tensor | None, targets: Tensor | None, mask: Tensor | None
) -> PaddedBatch:
    """The batch, in which labels `y` have become the targets of the tokens before them."""
    check = Arguments("NTransformersModel")
    check.tensor("x", x, "B T", dtypes=INTEGERS)
    check.optional("y", y, "B T", dtypes=INTEGERS)
    check.at_least(1, "T")
    if y is not None and targets is not None:
        raise ValueError("NTransformersModel: pass y or targets, got both")
    batch = right_padded(check, x, targets if y is None else y, mask)
    if y is None or batch.targets is None:
        return batch
    shifted = F.pad(batch.targets[:, 1:], (0, 1), value=IGNORE_INDEX)
    return PaddedBatch(batch.tokens, shifted, batch.real, None, batch.moved_to)


def _counts(batch: PaddedBatch) -> Counts:
    return {"targets": batch.count_targets(), "sequences": (batch.lengths() > 0).sum()}


def _last_places(lengths: Tensor, count: int, width: int) -> Tensor:
    """An index ``[B, count, width]`` to each row's last tokens. A shorter row repeats its first."""
    places = lengths[:, None] + torch.arange(-count, 0, device=lengths.device)
    return places.clamp_min(0)[..., None].expand(-1, -1, width)


def _last_tokens(x: Tensor, lengths: Tensor, count: int) -> Tensor:
    return x.gather(1, _last_places(lengths, count, x.shape[2]))


def _with_segment_offset(
    coupler: NTransformerCoupler, coupled: CoupledSequence, hidden: Tensor, lengths: Tensor
) -> Tensor:
    """The logits, offset at the last token of each row that has a whole segment."""
    logits, tau = coupled.logits, coupler.cfg.nti_tau
    if hidden.shape[1] < tau:
        return logits
    segment = _last_tokens(hidden, lengths, tau), _last_tokens(coupled.Gamma, lengths, tau)
    offset = over_vocabulary(coupler.segment_update(*segment), logits)
    offset = offset.where(lengths[:, None] >= tau, 0).to(logits.dtype)[:, None]
    if is_watched(coupler) or not is_plain(coupler, NTransformerCoupler):
        logits = logits.clone()  # other code may hold them
    return logits.scatter_add_(1, _last_places(lengths, 1, logits.shape[2]), offset)


def _field_loss(
    losses: PFLosses, pull: Tensor, coupled: CoupledSequence, has_tokens: Tensor
) -> Tensor:
    """The field's losses, without the rows that are nothing but padding."""
    state = coupled.state
    if is_plain(losses, PFLosses):
        each = loss_of_each_row(losses, pull, state["F"], coupled.edges)
        return each.where(has_tokens, 0).sum() / has_tokens.sum().clamp_min(1)
    inputs = pull, state["F"], state["A"].expand(len(pull), -1, -1), state["V"], state["a"]
    rows = has_tokens | ~has_tokens.any()  # the mean of no rows would be NaN
    return losses(*[x[rows] for x in inputs]) * has_tokens.any()
