"""`slotfuse train`."""

import os
import sys
from argparse import Namespace
from dataclasses import fields
from pathlib import Path

import torch

from slotfuse.backend import Toolkit, gpu_obstacle, triton_toolkit
from slotfuse.cli.environment import chosen_backend, describe_device
from slotfuse.extension import cuda_toolkit
from slotfuse.training.loop import Diverged, checked_held_out_loss, train
from slotfuse.training.recipes import RECIPES
from slotfuse.training.run import Run
from slotfuse.training.saving import check_writable
from slotfuse.training.settings import Settings
from slotfuse.training.world import World, join_world, pick_device

INTERRUPTED = 128
"""Plus a signal's number, the exit status of a command that the signal stopped."""


def run(options: Namespace) -> int:
    with join_world(pick_device(options.device)) as world:
        try:
            return _train(options, world)
        except Diverged as error:
            kept = f", and {options.save} keeps what it last held" if options.save else ""
            raise ValueError(
                f"{error}; this state was not saved{kept}; try a lower --lr"
            ) from error
        except torch.OutOfMemoryError as error:
            raise ValueError(f"{world.device} is out of memory; lower --batch-size") from error


def _train(options: Namespace, world: World) -> int:
    if options.fsdp and not world.distributed:
        raise ValueError("--fsdp needs torchrun: torchrun --nproc-per-node N -m slotfuse train ...")
    if options.save is not None and world.rank == 0:
        check_writable(options.save)
    given = {field.name: getattr(options, field.name) for field in fields(Settings)}
    run = Run(
        RECIPES[options.model],
        {name: value for name, value in given.items() if value is not None},
        world,
        resume=options.resume,
        compiled=options.compile,
        sharded=options.fsdp,
    )
    text = run.settings.text
    if options.save and text and Path(options.save).resolve() == Path(text).resolve():
        raise ValueError(f"cannot save to {options.save}: it is the text being trained on")
    for label, line in _summary(run, options).items():
        world.say(f"{label:<8} {line}")

    stopped_by = train(run, options.save, options.save_every)
    if options.save is not None:
        world.say(f"saved step {run.step} to {options.save}")
    if stopped_by:
        advice = (
            f"continue with --resume {options.save}" if options.save else "--save was not given"
        )
        world.say(f"interrupted at step {run.step} of {run.settings.steps}; {advice}")
        return INTERRUPTED + stopped_by

    world.say(f"held-out loss {checked_held_out_loss(run):.4f} nats per byte")
    if options.sample_bytes:
        sample = run.sample(os.fsencode(options.prompt or ""), options.sample_bytes)
        world.say(f"sample:\n{_printable(sample)}")
    return 0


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
        toolkits["the CUDA extension"] = cuda_toolkit
    described = []
    for name, toolkit in toolkits.items():
        backend, reason = chosen_backend(toolkit, run.world.device)
        if backend == "none":
            raise ValueError(f"SLOTFUSE_BACKEND is 'kernel', but {reason}")
        described.append(name if backend == "kernel" else f"PyTorch reference ({reason})")
    return " and ".join(dict.fromkeys(described))


def _printable(sample: bytes) -> str:
    """A young model emits any byte, the terminal's control codes included."""
    encoding = sys.stdout.encoding or "utf-8"
    text = sample.decode(errors="replace").replace("\r\n", "\n")
    text = "".join(c if c.isprintable() or c in "\n\t" else "?" for c in text)
    return text.encode(encoding, errors="replace").decode(encoding)
