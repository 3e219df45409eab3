"""The `slotfuse` command."""

import signal
import sys
from collections.abc import Sequence

from slotfuse.cli import check, train
from slotfuse.cli.options import parse


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that `argv` names, and return its exit status."""
    options = parse(argv)
    try:
        return train.run(options) if options.command == "train" else check.run(options)
    except KeyboardInterrupt:
        print("slotfuse: interrupted", file=sys.stderr)
        return train.INTERRUPTED + signal.SIGINT
    except (OSError, ValueError) as error:
        print(f"slotfuse: error: {error}", file=sys.stderr)
        return 1
