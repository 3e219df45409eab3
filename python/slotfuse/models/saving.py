"""From a model to a checkpoint: `save_checkpoint`, the counterpart of `from_checkpoint`."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, ClassVar

import safetensors.torch
import torch
from torch import Tensor, nn

from slotfuse.models.checkpoint import FORMAT_VERSION


class Saveable(nn.Module):
    """A model that can write the file which its `from_checkpoint` reads."""

    architecture: ClassVar[str]
    """The model's name in checkpoints, which is also its name in ``slotfuse train``."""

    def checkpoint_config(self) -> dict[str, Any]:
        """The settings from which the model is built again, in its authors' layout."""
        raise NotImplementedError

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Write the weights and the config. An earlier file stays until the new one is whole.

        A path that ends in ``.safetensors`` gets that format, with the config as JSON under
        ``config`` in its metadata. Any other gets the authors' layout, written by `torch.save`.
        """
        path, weights = Path(path), self.state_dict()
        for name, weight in weights.items():
            if isinstance(weight, Tensor) and (weight.is_meta or hasattr(weight, "device_mesh")):
                raise ValueError(
                    f"save_checkpoint: {name} is sharded or on the meta device; load the whole "
                    "state dict into an ordinary model and save that"
                )
        config = self.checkpoint_config()
        with _replacing(path) as file:
            if path.suffix == ".safetensors":
                metadata = {"architecture": self.architecture, "config": json.dumps(config)}
                file.write(safetensors.torch.save(_each_once(self), {"format": "pt", **metadata}))
            else:
                header = {"format_version": FORMAT_VERSION, "architecture": self.architecture}
                torch.save({**header, "config": config, "model_state": weights}, file)


def _each_once(model: nn.Module) -> dict[str, Tensor]:
    """The weights as safetensors takes them: a tied one under its first name, and none a view."""
    first: dict[int, tuple[str, Tensor]] = {}
    for name, weight in model.state_dict(keep_vars=True).items():
        first.setdefault(id(weight), (name, weight))
    return {name: x.detach().to("cpu", copy=True).contiguous() for name, x in first.values()}


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """A new file beside `path`, which takes its place once the bytes are on disk."""
    target = path.resolve()
    if not target.parent.is_dir() or (target.exists() and not target.is_file()):
        raise ValueError(
            f"save_checkpoint: path must name a file in an existing folder, got {path}"
        )
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(f"save_checkpoint: {path} is read-only")
    draft = target.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
