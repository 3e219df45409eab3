"""The `slotfuse` command."""

import signal
import sys
from collections.abc import Sequence

from slotfuse.cli import check, generate, train
from slotfuse.cli.options import parse

_COMMANDS = {"train": train.run, "generate": generate.run, "check": check.run}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that `argv` names, and return its exit status."""
    options = parse(argv)
    try:
        return _COMMANDS[options.command](options)
    except KeyboardInterrupt:
        print("slotfuse: interrupted", file=sys.stderr)
        return train.INTERRUPTED + signal.SIGINT
    except (OSError, ValueError) as error:
        print(f"slotfuse: error: {error}", file=sys.stderr)
        return 1
