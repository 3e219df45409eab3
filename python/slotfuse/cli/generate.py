"""`slotfuse generate`."""

import codecs
import os
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from slotfuse.models.checkpoint import Checkpoint
from slotfuse.out_of_memory import is_out_of_memory
from slotfuse.training.recipes import RECIPES
from slotfuse.training.step import mixed_precision
from slotfuse.training.world import pick_device


def run(options: Namespace) -> int:
    if not options.prompt:
        raise ValueError("--prompt must hold at least one character")
    device, prompt = pick_device(options.device), os.fsencode(options.prompt)
    model = _load(options.checkpoint).to(device)
    try:
        with mixed_precision(device):
            steps = model.stream(
                torch.tensor([list(prompt)], device=device),
                options.max_new,
                options.temperature,
                options.top_k,
                top_p=options.top_p,
                end_token=options.end_token,
                seed=torch.Generator().seed() if options.seed is None else options.seed,
            )
        # A character can take several steps.
        decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode
        print(printable(decode(prompt)), end="", flush=True)
        for token in steps:
            print(printable(decode(bytes(token.tolist()))), end="", flush=True)
        print(printable(decode(b"", final=True)), flush=True)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (MemoryError, RuntimeError) as error:
        problem = "out of memory; lower --max-new" if is_out_of_memory(error) else str(error)
        raise ValueError(problem) from error
    return 0


def printable(text: str) -> str:
    """A young model emits any byte, the terminal's control codes included."""
    encoding = sys.stdout.encoding or "utf-8"
    text = "".join(c if c.isprintable() or c in "\n\t" else "?" for c in text.replace("\r", ""))
    return text.encode(encoding, errors="replace").decode(encoding)


def _load(path: str) -> Any:
    """Only a model of `slotfuse train` is known to have bytes for tokens."""
    contents = Checkpoint(path).contents
    name = contents.get("architecture")
    if "training" not in contents["config"] or not isinstance(name, str) or name not in RECIPES:
        raise ValueError(
            f"checkpoint {path} is not from slotfuse train, so its tokenizer is unknown; "
            "load it with from_checkpoint, and call stream"
        )
    return RECIPES[name].load(Path(path))
