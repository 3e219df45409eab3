"""slotfuse's models as transformers classes. Importing this registers them with its Auto classes.

One pair of classes serves every model. The model itself is the wrapper's ``model`` attribute.
"""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import asdict
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.generation import GenerateDecoderOnlyOutput
from transformers.modeling_outputs import CausalLMOutput
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from slotfuse import models
from slotfuse.models.accumulation import Accumulates, Batch
from slotfuse.models.saving import Saveable
from slotfuse.models.small_transformer import SmallTransformer, SmallTransformerConfig
from slotfuse.nn.padding import IGNORE_INDEX, right_padded
from slotfuse.nn.terms import Counts, share_of
from slotfuse.ops.arguments import INTEGERS, Arguments
from slotfuse.ops.logits_loss import logits_loss

__all__ = ["SlotfuseConfig", "SlotfuseForCausalLM", "Trainer", "wrap"]

_DRAWS = ("start_tick", "prompt_lengths")  # Conveyer's


class SlotfuseConfig(transformers.PretrainedConfig):
    """What ``config.json`` holds.

    Attributes:
        architecture: which model this is, such as ``"cdm"``.
        settings: its config, in the layout of its checkpoints.
        rollout: the fields of Conveyer's `RolloutSettings`, or None for their defaults.
    """

    model_type = "slotfuse"

    def __init__(
        self,
        architecture: str | None = None,
        settings: dict[str, Any] | None = None,
        rollout: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.architecture, self.settings, self.rollout = architecture, settings or {}, rollout


def wrap(
    model: nn.Module, *, rollout: models.RolloutSettings | None = None
) -> "SlotfuseForCausalLM":
    """`model` as a transformers model that shares its weights. `rollout` sets Conveyer's loss."""
    if not isinstance(model, Saveable):
        raise TypeError(
            "wrap: model must be a language model of slotfuse.models, or a patched one, "
            f"got {type(model).__name__}"
        )
    if rollout is not None and not isinstance(model, models.ConveyerDiffusionLM):
        raise ValueError(f"wrap: only Conveyer takes rollout, got a {model.architecture} model")
    settings = model.checkpoint_config()
    if isinstance(model, models.NTransformersModel):
        settings |= _describe_lm(model.lm)
    config = SlotfuseConfig(model.architecture, settings, asdict(rollout) if rollout else None)
    wrapper = SlotfuseForCausalLM(config, wrapped=model)
    wrapper.training = model.training
    return wrapper


class SlotfuseForCausalLM(transformers.PreTrainedModel, transformers.GenerationMixin, Accumulates):
    """Any of slotfuse's language models. Make one with `wrap` or ``from_pretrained``.

    `lm` receives the weights of an N-Transformer's language model that `config` cannot describe.
    """

    config_class = SlotfuseConfig
    base_model_prefix = "model"
    accepts_loss_kwargs = True  # so that a trainer passes num_items_in_batch

    def __init__(
        self, config: SlotfuseConfig, lm: nn.Module | None = None, wrapped: nn.Module | None = None
    ) -> None:
        super().__init__(config)
        self.model: Any = _build(config, lm) if wrapped is None else wrapped
        self.config.vocab_size = config.settings.get("model", config.settings)["vocab_size"]
        self.loss_type = "ForCausalLM"  # a trainer then knows that no first label is a target
        self.post_init()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        num_items_in_batch: Tensor | int | None = None,
        totals: dict[str, Any] | None = None,
        draws: dict[str, Any] | None = None,
        return_terms: bool = False,
        return_dict: bool | None = None,
        **unused: Any,
    ) -> Any:
        """The logits, or with `labels` the loss. Position t is scored on ``labels[:, t + 1]``.

        In training mode the loss is the model's own, and comes without logits. In eval mode it is
        the cross-entropy of the logits, which come with it.

        Args:
            num_items_in_batch: the targets of all the batches whose gradients are accumulated.
                The loss is then weighted by this batch's part of them.
            totals, draws: what `as_one_batch` adds, which makes the training loss an exact share.
            return_terms: whether to return the training loss alone, as `LossTerms`.
            unused: transformers' other options, each of which must be None or False.
        """
        check = _checked(input_ids)
        check.optional("labels", labels, "B T", dtypes=INTEGERS)
        if asked := [name for name, x in unused.items() if x is not None and x is not False]:
            raise TypeError(f"{check.op}: unsupported options: {', '.join(asked)}")

        if (return_terms or totals is not None) and (labels is None or not self.training):
            raise ValueError(f"{check.op}: totals and return_terms need labels and training mode")

        logits = loss = None
        if labels is None or not self.training:
            logits = _logits_of(self.model(input_ids, attention_mask=attention_mask))
        if labels is not None:
            options = self._loss_options(labels, attention_mask, draws)
            if logits is None:
                terms = self.model(input_ids, **options, return_terms=True, totals=totals)
                if return_terms:
                    return terms
                loss = terms.loss
            else:
                loss = _evaluation_loss(logits, options["targets"], attention_mask)
            if totals is None and num_items_in_batch is not None:
                # Counted as a trainer does, with any that follow padding, so the parts add up to 1.
                own = (options["targets"] != IGNORE_INDEX).sum()
                loss = share_of(loss, own, torch.as_tensor(num_items_in_batch).reshape(()))
        output = CausalLMOutput(loss=loss, logits=logits)  # type: ignore[arg-type]
        return output.to_tuple() if return_dict is False else output

    def _loss_options(
        self, labels: Tensor, mask: Tensor | None, draws: dict[str, Any] | None
    ) -> dict[str, Any]:
        """The keyword arguments with which the model returns its loss."""
        options = {"targets": F.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX), **(draws or {})}
        if self.config.rollout is not None:
            options["rollout"] = models.RolloutSettings(**self.config.rollout)
        return options | {"attention_mask": mask}

    def _with_draws(self, batches: list[Batch], group: "dist.ProcessGroup | None") -> list[Batch]:
        inner = [
            self._loss_options(batch["labels"], batch.get("attention_mask"), batch.get("draws"))
            | {"tokens": batch["input_ids"]}
            for batch in batches
        ]
        return [
            batch | {"draws": {name: drawn[name] for name in _DRAWS if name in drawn}}
            for batch, drawn in zip(batches, self.model._with_draws(inner, group), strict=True)
        ]

    def _loss_counts(
        self,
        input_ids: Tensor,
        labels: Tensor,
        draws: dict[str, Any],
        attention_mask: Tensor | None = None,
        **left_to_forward: Any,
    ) -> Counts | None:
        options = self._loss_options(labels, attention_mask, draws)
        return self.model._loss_counts(input_ids, **options)

    def init_weights(self) -> None:
        """Nothing is left to do, since the model has initialised and tied its own weights."""

    def _init_weights(self, module: nn.Module) -> None:
        """``from_pretrained`` calls this for a module whose weights it has not found."""
        own = module.named_parameters(recurse=False)
        if lacking := [name for name, x in own if not getattr(x, "_is_hf_initialized", False)]:
            owner = next(name for name, part in self.named_modules() if part is module)
            raise ValueError(f"from_pretrained: the checkpoint lacks {owner}.{lacking[0]}")

    def _prepare_cache_for_generation(self, *args: Any, **kwargs: Any) -> Any:
        args[0].use_cache = False  # the models have their own caches, and take none of these

    def _sample(  # type: ignore[override]
        self,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        streamer: Any = None,
        attention_mask: Tensor | None = None,
        **unused: Any,
    ) -> Any:
        """The loop of ``generate``, greedy or sampling, over the model's own cached `stream`."""
        settings, sequences = generation_config, input_ids
        record = settings.return_dict_in_generate
        history: dict[str, Any] = {
            name: ()
            for name in ("logits", "scores")
            if record and getattr(settings, f"output_{name}")
        }
        processors, sampling = list(logits_processor), {"temperature": 0, "top_k": None}
        if settings.do_sample:
            sampling |= {"temperature": 1} | ({} if history else _take_sampling(processors))
        prompts = right_padded(_checked(input_ids), input_ids, None, attention_mask)
        lengths = prompts.lengths().tolist()

        def process(text: Tensor, logits: Tensor) -> Tensor:
            # The processors count from the prompts as the caller padded them.
            text, scores = torch.cat([input_ids, text[:, max(lengths) :]], 1), logits.clone()
            scores = transformers.LogitsProcessorList(processors)(text, scores)  # type: ignore[arg-type]
            for name in history:
                history[name] += (scores if name == "scores" else logits.clone(),)
            return scores

        steps = self.model.stream(
            prompts.tokens,
            settings.max_length - input_ids.shape[1],
            **sampling,
            prompt_lengths=lengths,
            logits_processor=process if processors or history else None,
        )
        done, pad = torch.zeros_like(input_ids[:, 0], dtype=torch.bool), settings._pad_token_tensor
        with closing(steps):
            for tokens in steps:
                tokens = tokens if pad is None else tokens.where(~done, pad)
                sequences = torch.cat([sequences, tokens[:, None]], 1)
                if streamer is not None:
                    streamer.put(tokens.cpu())
                done |= stopping_criteria(sequences, history.get("scores"))
                if done.all():
                    break
        if streamer is not None:
            streamer.end()
        return GenerateDecoderOnlyOutput(sequences, **history) if record else sequences  # type: ignore[arg-type]


class Trainer(transformers.Trainer):
    """transformers' `Trainer`, whose accumulated batches give the gradients of one large batch."""

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any
    ) -> tuple[list[Any], Any]:
        if self.label_smoother or self.compute_loss_func:
            return super().get_batch_samples(epoch_iterator, *args, **kwargs)
        scored = map(_with_scored_labels, epoch_iterator)
        batches, targets = super().get_batch_samples(scored, *args, **kwargs)
        settings = self.args
        across = settings.average_tokens_across_devices and settings.world_size > 1
        split = settings.n_gpu > 1  # by DataParallel
        if (
            targets is None
            or not (len(batches) > 1 or across or split)
            or (split and not settings.average_tokens_across_devices)
        ):
            return batches, targets
        model: Any = self.model
        model.train()  # as each step will, which may follow an evaluation
        with self.compute_loss_context_manager():
            batches = models.as_one_batch(
                model,
                map(self._prepare_inputs, batches),
                group=dist.group.WORLD if across else None,
            )
        return [_unsplittable(batch) for batch in batches] if split else batches, targets


def _unsplittable(batch: Batch) -> Batch:
    """`batch` with lists and ints for what DataParallel must give whole to every GPU."""
    totals = {name: x.tolist() for name, x in batch["totals"].items()}
    draws = {name: x if x.dim() else int(x) for name, x in batch["draws"].items()}
    return batch | {"totals": totals, "draws": draws}


def _checked(input_ids: Tensor) -> Arguments:
    check = Arguments("SlotfuseForCausalLM")
    check.tensor("input_ids", input_ids, "B T", dtypes=INTEGERS)
    return check


def _take_sampling(processors: list[Any]) -> dict[str, Any]:
    """Remove the last `processors` if the model's sampler can do their work, which is faster."""
    warpers = {
        "top_p": transformers.TopPLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "temperature": transformers.TemperatureLogitsWarper,
    }
    options = {}
    for name, warper in warpers.items():
        if processors and type(processors[-1]) is warper:
            value = getattr(processors[-1], name)
            if vars(processors[-1]) == vars(warper(value)) and value > 0:
                options[name] = value
                processors.pop()
    return options


def _logits_of(output: Any) -> Tensor:
    """Each model returns its logits as its original does."""
    if isinstance(output, Tensor):
        return output
    return output["logits"] if isinstance(output, dict) else output[0]


def _evaluation_loss(logits: Tensor, targets: Tensor, mask: Tensor | None) -> Tensor:
    if mask is not None:
        targets = targets.masked_fill(mask == 0, IGNORE_INDEX)
    return logits_loss(logits, targets)


def _with_scored_labels(batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """`batch` without the labels that follow padding, from which nothing is predicted."""
    labels, mask = batch.get("labels"), batch.get("attention_mask")
    if labels is None or mask is None:
        return batch
    return {**batch, "labels": labels.masked_fill(F.pad(mask[:, :-1] == 0, (1, 0)), IGNORE_INDEX)}


def _describe_lm(lm: nn.Module) -> dict[str, Any]:
    """The settings of those language models that an N-Transformer's checkpoint leaves out."""
    if isinstance(lm, models.HuggingFaceLM):
        config: Any = lm.model.config
        return {"transformers_lm": config.to_dict()}
    return {"dummy_lm": True} if type(lm) is models.DummyDecoderOnlyLM else {}


def _build_lm(settings: dict[str, Any]) -> nn.Module:
    if "lm" in settings:
        return SmallTransformer(SmallTransformerConfig(**settings["lm"]))
    if "transformers_lm" in settings:
        config = transformers.AutoConfig.for_model(**settings["transformers_lm"])
        return models.HuggingFaceLM(transformers.AutoModelForCausalLM.from_config(config))
    if "dummy_lm" in settings:
        return models.DummyDecoderOnlyLM(settings["model"]["d"], settings["model"]["vocab_size"])
    raise ValueError("SlotfuseConfig: it does not describe its language model: pass one as lm=")


def _build(config: SlotfuseConfig, lm: nn.Module | None) -> nn.Module:
    settings = config.settings
    builders: dict[str | None, Callable[[], nn.Module]] = {
        "cdm": lambda: models.CDMLanguageModelV2(models.CDMConfigV2(**settings)),
        "cdm-v3": lambda: models.CDMLanguageModelV3(models.CDMConfigV3(**settings)),
        "conveyer": lambda: models.ConveyerDiffusionLM(models.ConveyerConfig(**settings["model"])),
        "n-transformer": lambda: models.NTransformersModel(
            _build_lm(settings) if lm is None else lm,
            models.NTransformerCoupler(models.NTCfg(**settings["model"])),
            models.PFLosses(**settings["losses"]),
        ),
    }
    if config.architecture not in builders:
        raise ValueError(
            f"SlotfuseConfig: architecture must be one of {list(builders)}, "
            f"got {config.architecture!r}"
        )
    return builders[config.architecture]()


transformers.AutoConfig.register(SlotfuseConfig.model_type, SlotfuseConfig, exist_ok=True)
transformers.AutoModelForCausalLM.register(SlotfuseConfig, SlotfuseForCausalLM, exist_ok=True)
# Label smoothing shifts the labels only for the classes that are named here.
MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[SlotfuseConfig.model_type] = SlotfuseForCausalLM.__name__
