"""Writing checkpoints so that their path always holds a whole one, and no other file is lost."""

import glob
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock

_DRAFT_DIGITS = 8


class _Stamp(NamedTuple):
    """Tells one version of a file from the next."""

    inode: int
    size: int
    modified: int


class SaveFile:
    """The path that a run saves to. It replaces only what the same run last wrote there.

    Attributes:
        kept: the new names of the other files that were found at `path`, oldest first.
    """

    def __init__(self, path: str) -> None:
        self.path, self._target = path, Path(path).resolve()
        self.kept: list[Path] = []
        self._written: _Stamp | None = None

    def check_writable(self) -> None:
        """Raise now if `write` could not succeed."""
        target, problem = self._target, None
        if self.path.endswith(os.sep) or (target.exists() and not target.is_file()):
            problem = "it names a folder or a device, not a file"
        elif not target.parent.is_dir():
            problem = "its folder does not exist"
        elif not all(os.access(path, os.W_OK) for path in (target, target.parent) if path.exists()):
            problem = "it is read-only"
        if problem:
            raise ValueError(f"cannot save to {self.path}: {problem}; give --save another path")
        with self._draft() as draft:
            draft.touch()

    def write(self, contents: dict[str, Any]) -> Path | None:
        """Write beside the path, and rename once the bytes are on disk.

        Any other file at the path first gets a free name, which is returned.
        """
        # Writing to a file itself, torch.save would hide a full disk behind an error of its own.
        serialised = BytesIO()
        torch.save(contents, serialised)
        target, kept = self._target, None
        with self._draft() as draft:
            with draft.open("wb") as file:
                file.write(serialised.getbuffer())
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
                if (found := _stamp(target)).size and found != self._written:
                    kept = _keep(target)
                    self.kept.append(kept)
            draft.replace(target)
            self._written = _stamp(target)
        return kept

    @contextmanager
    def _draft(self) -> Iterator[Path]:
        """A hidden name beside the path. Runs that save to one path take turns in this block."""
        folder, prefix = self._target.parent, f".{self._target.name}."
        lock = folder / f"{prefix}lock"
        try:
            with FileLock(lock):
                try:
                    yield folder / f"{prefix}{uuid.uuid4().hex[:_DRAFT_DIGITS]}"
                finally:
                    # No other living run has a draft now, so any others are from killed ones.
                    for left in folder.glob(glob.escape(prefix) + "[0-9a-f]" * _DRAFT_DIGITS):
                        left.unlink()
                    with suppress(OSError):  # Windows cannot remove an open file
                        lock.unlink()
        except OSError as error:
            raise OSError(f"cannot save to {self.path}: {error.strerror or error}") from error


def _stamp(path: Path) -> _Stamp:
    status = path.stat()
    return _Stamp(status.st_ino, status.st_size, status.st_mtime_ns)


def _keep(path: Path) -> Path:
    """Give the file a second name: ``run.old1.pt`` for ``run.pt``, or the next free number."""
    names = (path.with_suffix(f".old{number}{path.suffix}") for number in count(1))
    kept = next(name for name in names if not os.path.lexists(name))
    try:
        kept.hardlink_to(path)  # whole at once, and needs no room
    except OSError:  # not every file system has links
        shutil.copy2(path, kept)
    return kept
