"""Writing a checkpoint so that its path always holds a whole one."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from itertools import count
from pathlib import Path
from typing import Any

import torch


def check_writable(path: str) -> None:
    """Raise now if `save_atomically` could not write to `path`."""
    target = Path(path)
    if path.endswith(os.sep) or (target.exists() and not target.is_file()):
        raise ValueError(f"cannot save to {path}: it names a folder or a device, not a file")
    if target.exists() and not os.access(target, os.W_OK):
        raise ValueError(f"cannot save to {path}: the file is read-only")
    with _draft_of(path) as draft:
        draft.touch()


def save_atomically(contents: dict[str, Any], path: str, supersedes: str | None) -> Path | None:
    """Write beside `path`, and rename once the bytes are on disk.

    A file at `path` other than `supersedes` is first copied to a free name, which is returned.
    """
    # Writing to a file itself, torch.save would hide a full disk behind an error of its own.
    serialised = BytesIO()
    torch.save(contents, serialised)
    with _draft_of(path) as draft:
        with draft.open("wb") as file:
            file.write(serialised.getbuffer())
            file.flush()
            os.fsync(file.fileno())
        target, kept = Path(path).resolve(), None
        if target.exists():
            shutil.copymode(target, draft)
            if target.stat().st_size and not (supersedes and Path(supersedes).resolve() == target):
                names = (target.with_suffix(f".old{number}{target.suffix}") for number in count(1))
                kept = next(name for name in names if not name.exists())
                shutil.copy2(target, kept)
        draft.replace(target)
    return kept


@contextmanager
def _draft_of(path: str) -> Iterator[Path]:
    target = Path(path).resolve()
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}")
    try:
        try:
            yield draft
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise OSError(f"cannot save to {path}: {error.strerror}") from error
