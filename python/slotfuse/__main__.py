"""``python -m slotfuse``, which is also how `torchrun` starts the command."""

from slotfuse.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
