"""Runs of `slotfuse train` that take a fraction of a second."""

import os
import re
import subprocess
import sys

import torch

from slotfuse.cli import main

MODELS = ["cdm", "conveyer", "n-transformer"]
TINY = {"size": "small", "width": 16, "layers": 1, "batch_size": 4, "seq_len": 16}
TINY["text"] = (__file__,)


def arguments(model="cdm", **options):
    """The command line for a tiny model. True makes a flag, and None leaves an option out."""
    line = ["train", model]
    defaults = {**TINY, "steps": 2, "device": "cpu", "sample_bytes": 0}
    for name, value in {**defaults, **options}.items():
        if value is not None:
            values = () if value is True else value if isinstance(value, tuple) else (value,)
            line += [f"--{name.replace('_', '-')}", *map(str, values)]
    return line


def train(model="cdm", **options):
    return main(arguments(model, **options))


def trained(path, model="cdm", **options):
    """The checkpoint of a run that must succeed."""
    assert train(model, save=path, **options) == 0
    return torch.load(path, weights_only=True)


def assert_same_state(actual, expected, **tolerances):
    """Weights and optimizer state are bit-identical, or within `tolerances`."""
    assert actual["step"] == expected["step"]
    for key in ("model_state", "optimizer_state"):
        torch.testing.assert_close(
            actual[key], expected[key], **{"rtol": 0, "atol": 0, **tolerances}
        )


def held_out_loss(output):
    return float(re.search(r"held-out loss (\S+)", output)[1])


def error_line(capsys):
    """The one line that a failed command printed."""
    (line,) = capsys.readouterr().err.splitlines()
    return line


def python(*command, interpreter=sys.executable, env=(), **options):
    """The output of a fresh interpreter in a user's environment, which must succeed."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("TRITON_", "SLOTFUSE_"))}
    result = subprocess.run(
        [interpreter, *map(str, command)],
        env={**inherited, "OMP_NUM_THREADS": "1", **dict(env)},
        capture_output=True,
        text=True,
        timeout=900,
        **options,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
