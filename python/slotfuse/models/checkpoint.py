"""Checkpoint files: the reading behind every model's `from_checkpoint`."""

import dataclasses
import os
import pickle
import re
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import torch
from torch import Tensor, nn

FORMAT_VERSION = 1
"""Of the files that `slotfuse train` writes. Every later release must still read this one."""

Built = TypeVar("Built")
Model = TypeVar("Model", bound=nn.Module)

# What DistributedDataParallel and torch.compile add to the names of the weights.
_WRAPPERS = re.compile(r"^(?:module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")


class CheckpointError(ValueError):
    """A checkpoint is missing, damaged or does not fit. The message is one line."""


class Checkpoint:
    """A ``torch.save`` dict with ``model_state`` and ``config``, read onto the CPU.

    No code in the file is run. `architecture` is the model that the caller is going to build.
    """

    def __init__(self, path: str | os.PathLike[str], architecture: str) -> None:
        self.path = Path(path)
        self.contents = self._read()
        for key in ("model_state", "config"):
            if not isinstance(self.contents.get(key), Mapping):
                found = _listed([str(name) for name in self.contents]) or "nothing"
                raise self.error(f"expected a dict under {key!r}; the file holds {found}")
        version = self.contents.get("format_version", FORMAT_VERSION)
        if not isinstance(version, int) or version > FORMAT_VERSION:
            raise self.error(
                f"has format {version!r}, and this slotfuse reads up to {FORMAT_VERSION}: upgrade"
            )
        saved = self.contents.get("architecture", architecture)
        if saved != architecture:
            raise self.error(f"holds a {saved} model, not a {architecture} model")

    def error(self, problem: str) -> CheckpointError:
        return CheckpointError(f"checkpoint {self.path}: {problem}")

    def has(self, section: str) -> bool:
        """Whether ``config[section]`` holds fields."""
        return isinstance(self.contents["config"].get(section), Mapping)

    def config(self, config_class: type[Built], section: str = "model") -> Built:
        """The dataclass filled from ``config[section]``, or from a flat ``config``.

        Other keys, such as the authors' training settings, are passed over.
        """
        saved = self.contents["config"][section] if self.has(section) else self.contents["config"]
        names = [field.name for field in dataclasses.fields(config_class)]  # type: ignore[arg-type]
        fields = {name: saved[name] for name in names if name in saved}
        if not fields:
            raise self.error(f"its config has no field of {config_class.__name__}")
        return self.build(lambda: config_class(**fields))

    def build(self, constructor: Callable[[], Built]) -> Built:
        """Call a constructor on saved settings, blaming the file if it rejects them."""
        try:
            return constructor()
        except CheckpointError:
            raise
        except (TypeError, ValueError, ArithmeticError, RuntimeError) as error:
            reason = str(error).partition("\n")[0]
            raise self.error(f"its config is not valid: {reason}") from error

    def model(self, kind: Callable[[Any], Model], config: type) -> Model:
        """The model that `kind` makes from the stored `config`, loaded and in eval mode."""
        model = self.build(lambda: kind(self.config(config)))
        self.load_into(model)
        return model.eval()

    def load_into(self, model: nn.Module) -> None:
        """Copy the weights into `model`, or name the keys that do not fit and change nothing."""
        expected = model.state_dict(keep_vars=True)
        own_name = {_WRAPPERS.sub("", name): name for name in expected}
        weights = {
            own_name.get(_WRAPPERS.sub("", str(name)), str(name)): value
            for name, value in self.contents["model_state"].items()
        }
        misfits = _misfits(weights, expected)
        if misfits:
            raise self.error(f"does not fit {type(model).__name__}: {misfits}")
        model.load_state_dict(weights)

    def _read(self) -> Mapping[str, Any]:
        try:
            file = self.path.open("rb")
        except OSError as error:
            raise self.error(str(error.strerror)) from error
        with file:
            try:
                _verify_checksums(file)
                contents = torch.load(file, map_location="cpu", weights_only=True)
            except Exception as error:  # damaged bytes raise all kinds
                foreign = re.search(r"GLOBAL (\S+)", str(error))
                if isinstance(error, pickle.UnpicklingError) and foreign:
                    raise self.error(
                        f"holds a pickled {foreign[1]}, which is not safe to load; "
                        "save tensors, numbers, strings, lists and dicts only"
                    ) from error
                raise self.error("is damaged, or was not written by torch.save") from error
        if not isinstance(contents, Mapping):
            raise self.error(f"expected a dict, got {type(contents).__name__}")
        return contents


def _verify_checksums(file: BinaryIO) -> None:
    """``torch.save`` writes a CRC for each tensor, which ``torch.load`` does not look at."""
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            # They are all 0 in a file saved with checksums switched off.
            if any(entry.CRC for entry in archive.infolist()) and archive.testzip():
                raise zipfile.BadZipFile("a checksum differs")
    file.seek(0)


def _misfits(weights: Mapping[str, Any], expected: Mapping[str, Any]) -> str:
    """Every key that keeps `weights` from loading, by kind. Empty if they fit."""
    misshapen, untied = [], []
    first_name: dict[int, str] = {}
    for name, wanted in expected.items():
        if name not in weights or not isinstance(wanted, Tensor):
            continue
        saved = weights[name]
        if not isinstance(saved, Tensor) or saved.shape != wanted.shape:
            got = list(saved.shape) if isinstance(saved, Tensor) else type(saved).__name__
            misshapen.append(f"{name} (got {got}, expected {list(wanted.shape)})")
            continue
        # Loading two values into one tied weight would silently keep the last.
        twin = first_name.setdefault(id(wanted), name)
        if twin != name and not torch.equal(
            saved.nan_to_num(), weights[twin].nan_to_num().to(saved.dtype)
        ):
            untied.append(f"{twin} and {name}")
    kinds = {
        "missing": [name for name in expected if name not in weights],
        "unexpected": [name for name in weights if name not in expected],
        "wrong shape": misshapen,
        "tied in the model but different in the file": untied,
    }
    return "; ".join(f"{kind}: {_listed(names)}" for kind, names in kinds.items() if names)


def _listed(names: list[str], at_most: int = 12) -> str:
    rest = f" and {len(names) - at_most} more" if len(names) > at_most else ""
    return ", ".join(names[:at_most]) + rest
