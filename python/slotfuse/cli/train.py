"""`slotfuse train`."""

import math
import os
from argparse import Namespace
from dataclasses import fields
from pathlib import Path

from slotfuse.backend import Toolkit, gpu_obstacle, triton_toolkit
from slotfuse.cli.environment import chosen_backend, describe_device
from slotfuse.cli.generate import printable
from slotfuse.extension import extension_toolkit
from slotfuse.out_of_memory import is_out_of_memory
from slotfuse.training.corpus import RAW_BYTES, VOCAB_SIZE
from slotfuse.training.recipes import RECIPES
from slotfuse.training.run import Run
from slotfuse.training.save_file import SaveFile
from slotfuse.training.settings import RunSettings
from slotfuse.training.trainer import Diverged, checked_held_out_loss, train
from slotfuse.training.world import World, join_world, pick_device

INTERRUPTED = 128
"""Plus a signal's number, the exit status of a command that the signal stopped."""

_LOSS_OF_A_GUESS = math.log(VOCAB_SIZE)


def run(options: Namespace) -> int:
    with join_world(pick_device(options.device)) as world:
        try:
            return _train(options, world)
        except Diverged as error:
            path = options.save or options.resume
            kept = f", and {path} keeps what it last held" if path else ""
            raise ValueError(
                f"{error}; this state was not saved{kept}; try a lower --lr"
            ) from error
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise ValueError(
                "out of memory; lower --batch-size, --seq-len or --width, or use less text"
            ) from error


def _train(options: Namespace, world: World) -> int:
    if options.fsdp and not world.distributed:
        raise ValueError("--fsdp needs torchrun: torchrun --nproc-per-node N -m slotfuse train ...")
    given = {field.name: getattr(options, field.name) for field in fields(RunSettings)}
    run = Run(
        RECIPES[options.model],
        {name: value for name, value in given.items() if value is not None},
        world,
        resume=options.resume,
        compiled=options.compile,
        sharded=options.fsdp,
    )
    save = _save_file(run, options)
    for label, line in _summary(run, options).items():
        world.say(f"{label:<8} {line}")

    resumed_loss = run.held_out_loss() if options.resume else math.inf
    stopped_by = train(run, save, options.save_every)
    if save is not None:
        world.say(f"saved step {run.step} to {save.path}")
    if stopped_by:
        advice = f"continue with --resume {save.path}" if save else "--save was not given"
        world.say(f"interrupted at step {run.step} of {run.settings.steps}; {advice}")
        return INTERRUPTED + stopped_by

    loss = checked_held_out_loss(run)
    world.say(f"held-out loss {loss:.4f} nats per byte")
    if save is not None and resumed_loss < _LOSS_OF_A_GUESS < loss:
        same_file = Path(save.path).resolve() == Path(options.resume).resolve()
        start = save.kept[0] if same_file and save.kept else options.resume
        raise ValueError(
            f"the held-out loss rose from {resumed_loss:.4f} to {loss:.4f}, which is worse than "
            f"guessing; go back with --resume {start}, and try a lower --lr or fewer --steps"
        )
    if options.sample_bytes:
        sample = run.sample(os.fsencode(options.prompt or ""), options.sample_bytes)
        world.say(f"sample:\n{printable(sample.decode(errors='replace'))}")
    return 0


def _save_file(run: Run, options: Namespace) -> SaveFile | None:
    """Where the run will be saved, if anywhere, once that is known to be possible."""
    path = options.save or options.resume
    if path is None:
        return None
    target = Path(path).resolve()
    if run.step == run.settings.steps and target == Path(options.resume).resolve():
        return None  # the file holds this very state
    if any(target == Path(text).resolve() for text in run.settings.text):
        raise ValueError(f"cannot save to {path}: it is the text being trained on")
    save = SaveFile(path)
    if run.world.rank == 0:
        save.check_writable()
    return save


def _summary(run: Run, options: Namespace) -> dict[str, str]:
    settings, world = run.settings, run.world
    parameters = sum(parameter.numel() for parameter in run.model.parameters())
    device = describe_device(world.device)
    device += ", float32" if gpu_obstacle(world.device) else ", bf16 autocast"
    if world.distributed:
        device += f", {world.size} processes under {'FSDP2' if options.fsdp else 'DDP'}"
    if options.compile:
        device += ", compiled and captured" if run.training_step.captured else ", compiled"
    lines = {
        "model": f"{run.recipe.name}, width {settings.width}, depth {settings.layers}, "
        f"{parameters:,} parameters",
        "text": f"{run.text.name}, {run.text.size:,} bytes",
        "device": device,
        "backend": _backends(run),
        "steps": f"{settings.steps}, each on {settings.batch_size} x {settings.seq_len} bytes",
    }
    if settings.text:
        is_raw = settings.encoding == RAW_BYTES
        lines["text"] += ", taken as they are" if is_raw else f", read as {settings.encoding}"
    if options.compile:
        lines["compile"] = "in the first step, which can take minutes"
    if options.resume is not None:
        lines["resume"] = f"{options.resume} at step {run.step}"
        if run.text_changed:
            lines["resume"] += ", on another text than before"
        if run.step == settings.steps:
            lines["resume"] += ", its last; raise --steps to train further"
    return lines


def _backends(run: Run) -> str:
    toolkits: dict[str, Toolkit] = {"Triton kernels": triton_toolkit}
    if run.recipe.uses_graph_ops:
        toolkits["the graph kernels"] = extension_toolkit
    described = []
    for name, toolkit in toolkits.items():
        backend, reason = chosen_backend(toolkit, run.world.device)
        if backend == "none":
            raise ValueError(f"SLOTFUSE_BACKEND is 'kernel', but {reason}")
        described.append(name if backend == "kernel" else f"PyTorch reference ({reason})")
    return " and ".join(dict.fromkeys(described))
