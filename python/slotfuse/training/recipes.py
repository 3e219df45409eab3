"""What differs between the models: their sizes, and how each is built, scored and sampled."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from torch import Tensor, nn

from slotfuse.models.cdm import CDMConfigV2, CDMConfigV3, CDMLanguageModelV2, CDMLanguageModelV3
from slotfuse.models.cdm.model import CDMLanguageModel
from slotfuse.models.conveyer import ConveyerConfig, ConveyerDiffusionLM, RolloutSettings
from slotfuse.models.n_transformer import NTCfg, NTransformerCoupler, NTransformersModel, PFLosses
from slotfuse.models.saving import Saveable
from slotfuse.models.small_transformer import SmallTransformer, SmallTransformerConfig
from slotfuse.training.corpus import VOCAB_SIZE
from slotfuse.training.settings import RunSettings

Model = TypeVar("Model", bound=Saveable)


class TrainingRecipe(ABC, Generic[Model]):
    """`small` takes about a minute on two CPU cores, and `full` has the authors' sizes."""

    name: str
    load: Callable[[Path], Model]
    small: RunSettings
    full: RunSettings
    uses_graph_ops = False

    @abstractmethod
    def build(self, settings: RunSettings) -> Model: ...

    @abstractmethod
    def logits(self, model: Model, tokens: Tensor) -> Tensor:
        """``[B, T, V]``, each position's prediction of the next byte."""

    def loss_options(self, settings: RunSettings) -> dict[str, Any]:
        """Keywords of ``model(tokens, targets=...)``."""
        return {}

    def shardable_blocks(self, model: Model) -> Iterable[nn.Module]:
        """The parts whose weights are read only while they are being called."""
        return ()


class _CDM(TrainingRecipe[CDMLanguageModel]):
    name = "cdm"
    load: Callable[[Path], CDMLanguageModel] = CDMLanguageModelV2.from_checkpoint
    classes: tuple[type[CDMLanguageModel], type[CDMConfigV2]] = CDMLanguageModelV2, CDMConfigV2
    small = RunSettings("small", width=96, layers=2, steps=800, batch_size=16, seq_len=64, lr=5e-3)
    full = RunSettings("full", width=384, layers=8, steps=600, batch_size=32, seq_len=256, lr=1e-3)

    def build(self, settings: RunSettings) -> CDMLanguageModel:
        model_class, config_class = self.classes
        config = config_class(**_trunk(settings), max_len=settings.seq_len)
        if settings.size == "small":
            config = replace(config, n_kv_heads=2, K=8, dropout=0.0)
        return model_class(config)

    def logits(self, model: CDMLanguageModel, tokens: Tensor) -> Tensor:
        return model(tokens)[0]

    def shardable_blocks(self, model: CDMLanguageModel) -> Iterable[nn.Module]:
        return model.blocks


class _CDMV3(_CDM):
    name = "cdm-v3"
    load = CDMLanguageModelV3.from_checkpoint
    classes = CDMLanguageModelV3, CDMConfigV3


class _Conveyer(TrainingRecipe[ConveyerDiffusionLM]):
    name = "conveyer"
    load = ConveyerDiffusionLM.from_checkpoint
    small = RunSettings(
        "small", width=64, layers=2, steps=1200, batch_size=48, seq_len=24, lr=4e-3, ticks=2
    )
    full = RunSettings(
        "full", width=512, layers=8, steps=1000, batch_size=16, seq_len=160, lr=1e-3, ticks=16
    )

    def build(self, settings: RunSettings) -> ConveyerDiffusionLM:
        config = ConveyerConfig(**_trunk(settings), max_seq_len=settings.seq_len)
        if settings.size == "small":
            config = replace(config, belt_size=4, front_conveyer_slots=3)
        return ConveyerDiffusionLM(config)

    def logits(self, model: ConveyerDiffusionLM, tokens: Tensor) -> Tensor:
        return model.forward_causal_and_cache(tokens, 0)[0]

    def loss_options(self, settings: RunSettings) -> dict[str, Any]:
        # Tokens inside a prompt carry no loss, so a short window needs short prompts.
        longest = min(RolloutSettings.longest_prompt, settings.seq_len * 2 // 5)
        shortest = min(RolloutSettings.shortest_prompt, longest)
        return {"rollout": RolloutSettings(settings.ticks, shortest, longest)}


class _NTransformer(TrainingRecipe[NTransformersModel]):
    name = "n-transformer"
    load = NTransformersModel.from_checkpoint
    small = RunSettings("small", width=96, layers=2, steps=600, batch_size=32, seq_len=32, lr=5e-3)
    full = RunSettings("full", width=512, layers=4, steps=600, batch_size=32, seq_len=128, lr=1e-3)
    uses_graph_ops = True

    def build(self, settings: RunSettings) -> NTransformersModel:
        lm_config = SmallTransformerConfig(**_trunk(settings), max_len=settings.seq_len)
        config = NTCfg(d=settings.width, vocab_size=VOCAB_SIZE)
        if settings.size == "small":
            config = replace(config, J=8, k=8, K=3, r_gamma=16, nti_tau=16)
        lm, coupler = SmallTransformer(lm_config), NTransformerCoupler(config)
        # At their default of 0.5 these terms drive a fresh transformer to a constant output.
        losses = PFLosses(lambda_coh=0.01, lambda_gauge=0.01)
        return NTransformersModel(lm, coupler, losses)

    def logits(self, model: NTransformersModel, tokens: Tensor) -> Tensor:
        return model(tokens)["logits"]

    def shardable_blocks(self, model: NTransformersModel) -> Iterable[nn.Module]:
        return _lm(model).blocks


RECIPES: dict[str, TrainingRecipe[Any]] = {
    recipe.name: recipe for recipe in (_CDM(), _CDMV3(), _Conveyer(), _NTransformer())
}


def _trunk(settings: RunSettings) -> dict[str, Any]:
    """The fields that the three transformers' configs have in common."""
    return {
        "vocab_size": VOCAB_SIZE,
        "d_model": settings.width,
        "n_layers": settings.layers,
        "n_heads": 4 if settings.size == "small" else 8,
        "d_ff": math.ceil(settings.width * 8 / 3 / 64) * 64,
    }


def _lm(model: NTransformersModel) -> SmallTransformer:
    assert isinstance(model.lm, SmallTransformer)
    return model.lm
