"""The state of a training run, which a checkpoint holds in full."""

import random
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from slotfuse.models.checkpoint import FORMAT_VERSION, Checkpoint
from slotfuse.models.decoding import seeded
from slotfuse.models.idle import freeze_idle_parameters
from slotfuse.models.saving import Saveable
from slotfuse.ops.logits_loss import logits_loss
from slotfuse.training import parallel
from slotfuse.training.corpus import RAW_BYTES, Corpus
from slotfuse.training.recipes import TrainingRecipe
from slotfuse.training.settings import MODEL_SHAPE, RunSettings
from slotfuse.training.step import TrainingStep, learning_rate, mixed_precision, training_loss
from slotfuse.training.world import World

TEMPERATURE, TOP_K = 0.7, 20
"""How the command line samples, unless it is told otherwise."""

_PROMPT_BYTES = 24
_SCORED_AT_ONCE = 2048  # bytes


class Run:
    """A model, its optimizer and its place in the data.

    The batch, the learning rate and the random draws of a step follow from the settings and the
    step's number. So `step` is all the state that they have, on any number of ranks.

    Args:
        chosen: the settings that override the recipe's, or those of the checkpoint `resume`.
    """

    def __init__(
        self,
        recipe: TrainingRecipe[Any],
        chosen: Mapping[str, Any],
        world: World,
        *,
        resume: str | None = None,
        compiled: bool = False,
        sharded: bool = False,
    ) -> None:
        saved = None if resume is None else Checkpoint(resume, recipe.name)
        self.recipe, self.world, self.step = recipe, world, 0
        self.settings = _settings(recipe, chosen, world, saved)
        self.text = Corpus(self.settings.text, self.settings.encoding, self.settings.seq_len)
        self.text_changed = False
        # The saved state of parameters that this run freezes, which a later one may train again.
        self._frozen_state: parallel.OptimizerState = {}
        with seeded(self.settings.seed, torch.device("cpu")):
            model = recipe.build(self.settings) if saved is None else recipe.load(saved.path)
        # Scoring and sampling call methods other than forward, which a sharded model cannot serve.
        self._unsharded = deepcopy(model) if sharded else model
        self.model: Saveable = model.to(world.device).train()
        loss_options = recipe.loss_options(self.settings)
        if world.distributed:
            window = self.text.batch(seed=0, step=0, batch_size=1).to(world.device)
            freeze_idle_parameters(model, training_loss(model, window, loss_options))
        if sharded:
            parallel.shard(model, recipe.shardable_blocks(model), world)
        trained = model if sharded else parallel.replicate(model, world)
        self.training_step = TrainingStep(trained, loss_options, world, compiled=compiled)
        if saved is not None:
            self._restore(saved)

    def advance(self) -> Tensor:
        """Take the next step, and return this rank's loss without waiting for it."""
        self.step += 1
        settings, device = self.settings, self.world.device
        windows = self.world.share(self.text.batch(settings.seed, self.step, settings.batch_size))
        noise = random.Random(f"noise {settings.seed} {self.step} {self.world.rank}")
        _default_generator(device).manual_seed(noise.getrandbits(63))
        if not self.model.training:
            self.model.train()
        return self.training_step(windows, learning_rate(settings.lr, self.step))

    @torch.no_grad()
    def held_out_loss(self) -> float:
        """Cross-entropy of the next byte in nats. Every rank must call this."""
        model, device = self._for_inference(), self.world.device
        windows = self.text.held_out().to(device)
        total = torch.zeros((), device=device)
        with seeded(self.settings.seed, device), mixed_precision(device):
            for batch in windows.split(max(1, _SCORED_AT_ONCE // self.settings.seq_len)):
                logits = self.recipe.logits(model, batch[:, :-1])
                total += len(batch) * logits_loss(logits, batch[:, 1:])
        return total.item() / len(windows)

    @torch.no_grad()
    def sample(self, prompt: bytes | None, count: int) -> bytes:
        """`prompt`, or else some held-out text, and `count` more bytes. Every rank must call."""
        model, device = self._for_inference(), self.world.device
        start = torch.tensor(list(prompt)) if prompt else self.text.held_out()[0, :_PROMPT_BYTES]
        with mixed_precision(device):
            tokens = model.generate(
                start[None].to(device), count, TEMPERATURE, TOP_K, seed=self.settings.seed
            )
        return bytes(tokens[0].tolist())

    def checkpoint(self) -> dict[str, Any]:
        """What `resume` and the model's `from_checkpoint` read. Every rank must call this, and
        rank 0 gets all of it."""
        text = tuple(str(Path(path).absolute()) for path in self.settings.text)
        training = asdict(replace(self.settings, text=text))
        optimizer_state = parallel.whole_optimizer_state(self.model, self.training_step.optimizer)
        return {
            "format_version": FORMAT_VERSION,
            "architecture": self.recipe.name,
            "config": {**self.model.checkpoint_config(), "training": training},
            "model_state": parallel.whole_weights(self.model),
            "optimizer_state": {**self._frozen_state, **optimizer_state},
            "step": self.step,
            "text_sha256": self.text.sha256,
        }

    def _for_inference(self) -> Any:
        if self._unsharded is self.model:
            return self.model.eval()
        self._unsharded.load_state_dict(parallel.whole_weights(self.model))
        return deepcopy(self._unsharded).to(self.world.device).eval()

    def _restore(self, saved: Checkpoint) -> None:
        try:
            self.step = int(saved.contents["step"])
            self.text_changed = saved.contents["text_sha256"] != self.text.sha256
            state = saved.contents["optimizer_state"]
            parallel.load_optimizer_state(self.model, self.training_step.optimizer, state)
            frozen = [name for name in state if not self.model.get_parameter(name).requires_grad]
            self._frozen_state = {name: state[name] for name in frozen}
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise saved.error(f"its training state is damaged: {error!r}") from error
        if self.settings.steps < self.step:
            raise ValueError(
                f"--steps counts from the start of the run, and {saved.path} is at step "
                f"{self.step} already: expected at least that, got {self.settings.steps}"
            )


def _settings(
    recipe: TrainingRecipe[Any], chosen: Mapping[str, Any], world: World, saved: Checkpoint | None
) -> RunSettings:
    if saved is None:
        size = chosen.get("size", "full" if world.device.type == "cuda" else "small")
        base = recipe.full if size == "full" else recipe.small
        # A default must suit any number of ranks.
        base = replace(base, batch_size=base.batch_size + -base.batch_size % world.size)
    elif not saved.has("training"):
        raise saved.error("holds no training state: only a file written by --save can be resumed")
    else:
        if saved.version == 1:
            _upgrade_format_1(saved.contents["config"]["training"])
        base = saved.config(RunSettings, "training")
        for name in MODEL_SHAPE:
            if chosen.get(name, getattr(base, name)) != getattr(base, name):
                option = f"--{name.replace('_', '-')} {getattr(base, name)}"
                raise saved.error(f"has {option}, which cannot change to {chosen[name]}")
    settings = replace(base, **chosen)
    if settings.batch_size % world.size:
        raise ValueError(
            f"--batch-size must be a multiple of the {world.size} processes, "
            f"got {settings.batch_size}"
        )
    return settings


def _upgrade_format_1(training: dict[str, Any]) -> None:
    """Format 1 named one text file or None, and trained on the file's bytes as they were."""
    path = training.get("text")
    training.update(text=(path,) if path else (), encoding=RAW_BYTES if path else "utf-8")


def _default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.default_generator
