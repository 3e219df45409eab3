"""A language model with its coupler and losses."""

import os
from typing import overload

import torch.nn.functional as F
from torch import Tensor, nn

from slotfuse.models.checkpoint import Checkpoint
from slotfuse.models.idle import with_idle_parameters
from slotfuse.models.n_transformer.config import NTCfg
from slotfuse.models.n_transformer.coupler import NTransformerCoupler
from slotfuse.models.n_transformer.heads import LogitGate
from slotfuse.models.n_transformer.losses import PFLosses
from slotfuse.models.small_transformer import SmallTransformer, SmallTransformerConfig
from slotfuse.nn.fusion import is_plain, runs_as
from slotfuse.nn.loss import cross_entropy
from slotfuse.nn.padding import IGNORE_INDEX
from slotfuse.ops.arguments import INTEGERS, Arguments


class NTransformersModel(nn.Module):
    """`lm` is any module from tokens ``[B, T]`` to ``(hidden [B, T, d], logits [B, T, V])``."""

    def __init__(self, lm: nn.Module, coupler: NTransformerCoupler, losses: PFLosses) -> None:
        super().__init__()
        if type(coupler).forward is nn.Module.forward:
            raise TypeError(
                "NTransformersModel: coupler must be slotfuse's NTransformerCoupler, got "
                f"{type(coupler).__module__}.{type(coupler).__name__}; slotfuse.patch converts one"
            )
        self.lm = lm
        self.coupler = coupler
        self.losses = losses

    @classmethod
    def from_checkpoint(
        cls, path: str | os.PathLike[str], lm: nn.Module | None = None
    ) -> "NTransformersModel":
        """Load a model onto the CPU, in eval mode. `lm` receives the language model's weights.

        Only a checkpoint of ``slotfuse train`` describes its language model and needs no `lm`.
        """
        checkpoint = Checkpoint(path, "n-transformer")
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

    @overload
    def forward(self, x: Tensor, y: Tensor | None = None) -> dict[str, Tensor]: ...

    @overload
    def forward(self, x: Tensor, *, targets: Tensor) -> Tensor: ...

    def forward(
        self, x: Tensor, y: Tensor | None = None, *, targets: Tensor | None = None
    ) -> dict[str, Tensor] | Tensor:
        """Run the tokens `x`, ``[B, T]``, from a fresh field.

        Args:
            y: labels aligned with `x`, so that position t is scored on ``y[:, t + 1]``.
            targets: the token after each of `x`. Here and in `y`, -100 is ignored.

        Returns:
            With `targets`, the loss. Otherwise ``{"logits"}``, and with `y` also ``"loss"`` and
            its terms ``"loss_llm"`` and ``"loss_pf"``.
        """
        check = Arguments("NTransformersModel")
        check.tensor("x", x, "B T", dtypes=INTEGERS)
        check.optional("y", y, "B T", dtypes=INTEGERS)
        check.optional("targets", targets, "B T", dtypes=INTEGERS)
        check.at_least(1, "T")
        if y is not None and targets is not None:
            raise ValueError("NTransformersModel: pass y or targets, got both")

        coupler = self.coupler
        state = coupler.initial_state(check["B"], device=x.device)
        hidden, logits = _hidden_and_logits(self.lm(x))
        state, logits, Gamma, edges = coupler(state, hidden, logits)
        tau = coupler.cfg.nti_tau
        if check["T"] >= tau:
            # Unless someone else may hold the logits, spare a copy of them all.
            if not (is_plain(coupler, NTransformerCoupler) and is_plain(coupler.gate, LogitGate)):
                logits = logits.clone()
            logits[:, -1] += coupler.segment_update(hidden[:, -tau:], Gamma[:, -tau:])

        scored = targets if y is None else F.pad(y[:, 1:], (0, 1), value=IGNORE_INDEX)
        if scored is None:
            return {"logits": logits}
        loss_llm = cross_entropy(logits, scored)
        pull = coupler.adapter_out(hidden[:, -1]).mean(1)
        if not all(runs_as(self.losses, PFLosses, name) for name in ("forward", "tv_loss")):
            edges = state["A"]
        loss_pf = self.losses(pull, state["F"], edges, state["V"], state["a"])
        loss = with_idle_parameters(loss_llm + loss_pf, _idle_parameters(coupler, check["T"]))
        if y is None:
            return loss
        return {"logits": logits, "loss": loss, "loss_llm": loss_llm, "loss_pf": loss_pf}


def _hidden_and_logits(output: object) -> tuple[Tensor, Tensor]:
    if not isinstance(output, tuple | list) or len(output) != 2:
        raise TypeError(
            f"NTransformersModel: lm must return (hidden, logits), got {type(output).__name__}; "
            "wrap a Hugging Face model in HuggingFaceLM"
        )
    return output[0], output[1]


def _idle_parameters(coupler: NTransformerCoupler, length: int) -> list[nn.Parameter]:
    """Those that the loss of a sequence of `length` tokens does not depend on."""
    idle: list[nn.Module] = [coupler.ime, coupler.pf_core, coupler.integrator, coupler.lca]
    idle += [coupler.introspect.val_head, coupler.introspect.sna_head]
    if length < coupler.cfg.nti_tau:
        idle.append(coupler.nti)
    return [parameter for module in idle for parameter in module.parameters()]
