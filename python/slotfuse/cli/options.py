"""The command line's grammar."""

import argparse
import math
import re
from collections.abc import Callable, Sequence
from typing import NoReturn

from slotfuse import __version__
from slotfuse.training.corpus import RAW_BYTES
from slotfuse.training.recipes import RECIPES
from slotfuse.training.run import TEMPERATURE, TOP_K

_SAVE_EVERY = 200


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """The options, with None for each training setting that was not given."""
    parser = _Parser(prog="slotfuse", description="Fused GPU training kernels for PyTorch.")
    parser.add_argument("--version", action="version", version=f"slotfuse {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    summary = "train a model on the bytes of a text"
    train = commands.add_parser("train", help=summary, description=f"{summary.capitalize()}.")
    _add_training_options(train)
    summary = "continue a text with a model that slotfuse train saved"
    generate = commands.add_parser("generate", help=summary, description=f"{summary.capitalize()}.")
    _add_generation_options(generate)
    summary = "show each op's backend, and run each kernel against its definition"
    check = commands.add_parser("check", help=summary, description=f"{summary.capitalize()}.")
    for command in (train, generate, check):
        command.add_argument(
            "--device", type=_device, help="cpu, cuda or cuda:N (default: a GPU if there is one)"
        )

    options = parser.parse_args(argv)
    if options.command == "train":
        if options.ticks is not None and options.model != "conveyer":
            train.error("--ticks applies to conveyer only")
        if options.save_every is not None and not (options.save or options.resume):
            train.error("--save-every needs --save or --resume")
        options.text = options.text and tuple(options.text)
        options.save_every = options.save_every or _SAVE_EVERY
    return options


def _add_training_options(train: argparse.ArgumentParser) -> None:
    train.add_argument("model", choices=list(RECIPES))
    count, natural = _integer(least=1), _integer(least=0)

    add = train.add_argument_group(
        "settings", "Those left out come from the checkpoint being resumed, or else from --size."
    ).add_argument
    summary = "one or more files (default: Python's own help topics)"
    add("--text", type=_path, nargs="+", action="extend", metavar="FILE", help=summary)
    summary = f"that of the files, or {RAW_BYTES} to take them as they are (default: utf-8)"
    add("--encoding", type=_encoding, metavar="NAME", help=summary)
    add("--size", choices=["small", "full"], help="default: small on a CPU, full on a GPU")
    add("--width", type=_integer(least=16, multiple_of=16), metavar="N", help="the model's width")
    add("--layers", type=count, metavar="N", help="the model's depth")
    add("--steps", type=count, metavar="N", help="the step to stop at, counted from the start")
    add("--batch-size", type=count, metavar="N", help="windows in a step, over all processes")
    add("--seq-len", type=_integer(least=2), metavar="N", help="bytes in a window")
    add("--lr", type=_rate, metavar="RATE", help="the peak learning rate")
    add("--ticks", type=count, metavar="N", help="conveyer: belt ticks in a step")
    add("--seed", type=natural, metavar="N", help="fixes weights, batches and noise (default: 0)")

    add = train.add_argument_group("checkpoints").add_argument
    add("--save", type=_path, metavar="FILE", help="write a checkpoint at the end or on Ctrl-C")
    add("--save-every", type=count, metavar="N", help=f"and every N steps (default: {_SAVE_EVERY})")
    add("--resume", type=_path, metavar="FILE", help="continue that run, by default saving to it")

    add = train.add_argument_group("speed").add_argument
    add("--compile", action="store_true", help="compile the step, and on one GPU capture it")
    add("--fsdp", action="store_true", help="under torchrun, use FSDP2 instead of DDP")

    add = train.add_argument_group("sample").add_argument
    add("--prompt", metavar="TEXT", help="what the sample continues (default: held-out text)")
    add("--sample-bytes", type=natural, default=240, metavar="N", help="0 for none (default: 240)")


def _add_generation_options(generate: argparse.ArgumentParser) -> None:
    add, natural = generate.add_argument, _integer(least=0)
    add("checkpoint", type=_path, metavar="CHECKPOINT")
    add("--prompt", required=True, metavar="TEXT", help="the text to continue")
    add("--max-new", type=natural, default=240, metavar="N", help="bytes to add (default: 240)")
    summary = f"divides the logits; 0 takes the likeliest byte (default: {TEMPERATURE})"
    add("--temperature", type=float, default=TEMPERATURE, metavar="T", help=summary)
    summary = f"draw among the N likeliest bytes; 0 for all (default: {TOP_K})"
    add("--top-k", type=natural, default=TOP_K, metavar="N", help=summary)
    summary = "of those, draw among the fewest whose probabilities add up to P"
    add("--top-p", type=float, metavar="P", help=summary)
    summary = "stop after any of these bytes, such as 10 for a line's end"
    add("--end-token", type=natural, nargs="+", action="extend", metavar="BYTE", help=summary)
    add("--seed", type=natural, metavar="N", help="repeats the text (default: a new one each time)")


def _integer(least: int, multiple_of: int = 1) -> Callable[[str], int]:
    def integer(text: str) -> int:
        number = int(text)
        if not least <= number < 2**63 or number % multiple_of:
            kind = "an integer" if multiple_of == 1 else f"a multiple of {multiple_of}"
            raise argparse.ArgumentTypeError(f"expected {kind} from {least} up, got {text}")
        return number

    return integer


def _rate(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a positive number, got {text!r}")


def _device(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:[0-9]+)?", text):
        raise argparse.ArgumentTypeError(f"expected cpu, cuda or cuda:N, got {text!r}")
    return text


def _encoding(text: str) -> str:
    try:
        if text != RAW_BYTES:
            "a".encode(text)
    except (LookupError, UnicodeError):
        raise argparse.ArgumentTypeError(
            f"expected a text encoding such as utf-16 or cp1252, or {RAW_BYTES}, got {text!r}"
        ) from None
    return text


def _path(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("expected a path, got an empty string")
    return text
