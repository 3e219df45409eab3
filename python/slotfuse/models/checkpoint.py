"""From a checkpoint's contents to a model: the work behind every model's `from_checkpoint`."""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from slotfuse.models.checkpoint_files import read_contents
from slotfuse.out_of_memory import is_out_of_memory

FORMAT_VERSION = 2
"""Of the files that `slotfuse train` writes. Every later release must still read each format."""

# A checkpoint must state every field of its config, except for those in these two tables.
CONFIRMED_BY_WEIGHTS = {
    "CDMConfigV2": "vocab_size n_layers d_model n_heads n_kv_heads d_ff K max_len",
    "CDMConfigV3": "vocab_size n_layers d_model n_heads n_kv_heads d_ff K max_len",
    "ConveyerConfig": "vocab_size n_layers d_model d_ff belt_size",
    "NTCfg": "vocab_size d r_gamma k",
}
"""If the default of one of these is wrong, the weights do not fit."""
WITHOUT_EFFECT = {
    "CDMConfigV2": "dropout",  # its authors always trained with the default, and do not save it
    "CDMConfigV3": "dropout alpha_init",
    "ConveyerConfig": "gate_bias_init grad_checkpointing",
    "NTCfg": "nti_period",
}
"""These change nothing that a loaded model computes in eval mode."""

Built = TypeVar("Built")
Model = TypeVar("Model", bound=nn.Module)

# What DistributedDataParallel and torch.compile add to the names of the weights.
_WRAPPERS = re.compile(r"^(?:module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")


class CheckpointError(ValueError):
    """A checkpoint is missing, damaged or does not fit. The message is one line."""


class Checkpoint:
    """The ``model_state`` and ``config`` of a file, and whatever else it holds, on the CPU.

    No code in the file is run. `architecture` is the model that the caller is going to build.
    """

    def __init__(self, path: str | os.PathLike[str], architecture: str | None = None) -> None:
        self.path = Path(path)
        self._defaults_taken: list[str] = []
        try:
            self.contents = read_contents(self.path)
        except (OSError, ValueError) as error:
            raise self.error(getattr(error, "strerror", None) or str(error)) from error
        if not isinstance(self.contents, Mapping):
            raise self.error(f"expected a dict, got {type(self.contents).__name__}")
        for key in ("model_state", "config"):
            if not isinstance(self.contents.get(key), Mapping):
                found = _listed([str(name) for name in self.contents]) or "nothing"
                raise self.error(f"expected a dict under {key!r}; the file holds {found}")
        self.version = version = self.contents.get("format_version", FORMAT_VERSION)
        if not isinstance(version, int) or version > FORMAT_VERSION:
            raise self.error(
                f"has format {version!r}, and this slotfuse reads up to {FORMAT_VERSION}: upgrade"
            )
        saved = self.contents.get("architecture", architecture)
        if architecture is not None and saved != architecture:
            raise self.error(f"holds a {saved} model, not a {architecture} model")

    def error(self, problem: str) -> CheckpointError:
        return CheckpointError(f"checkpoint {self.path}: {problem}")

    def has(self, section: str) -> bool:
        """Whether ``config[section]`` holds fields."""
        return isinstance(self.contents["config"].get(section), Mapping)

    def config(self, config_class: type[Built], section: str = "model") -> Built:
        """The dataclass filled from ``config[section]``, or from a flat ``config``.

        Other keys, such as the authors' training settings, are passed over. A field takes its
        default only where that cannot give another model unnoticed.
        """
        saved = self.contents["config"][section] if self.has(section) else self.contents["config"]
        names = [field.name for field in dataclasses.fields(config_class)]  # type: ignore[arg-type]
        fields = {name: saved[name] for name in names if name in saved}
        if not fields:
            raise self.error(f"its config has no field of {config_class.__name__}")
        kind, others = config_class.__name__, [str(key) for key in saved if key not in names]
        optional = f"{CONFIRMED_BY_WEIGHTS.get(kind, '')} {WITHOUT_EFFECT.get(kind, '')}".split()
        absent, lacking = [name for name in names if name not in saved], []
        for name in absent:
            if misnamed := get_close_matches(name, others, n=1, cutoff=0.7):
                lacking.append(f"{name} (it has {misnamed[0]})")
            elif name not in optional:
                lacking.append(name)
        if lacking:
            raise self.error(
                f"its config lacks these fields of {kind}, and a default could give another "
                f"model: {_listed(lacking)}; add them to the file's config"
            )
        self._defaults_taken += absent
        return self.build(lambda: config_class(**fields))

    def build(self, constructor: Callable[[], Built]) -> Built:
        """Call a constructor on saved settings, blaming the file if it rejects them."""
        try:
            return constructor()
        except CheckpointError:
            raise
        except (TypeError, ValueError, ArithmeticError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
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
        # A safetensors file keeps a tied weight under just one of its names.
        stored = {id(expected[name]): weights[name] for name in weights if name in expected}
        for name, wanted in expected.items():
            if isinstance(wanted, Tensor) and id(wanted) in stored:
                weights.setdefault(name, stored[id(wanted)])
        if misfits := _misfits(weights, expected):
            if self._defaults_taken:
                misfits += f"; its config lacks {_listed(self._defaults_taken)}"
            raise self.error(f"does not fit {type(model).__name__}: {misfits}")
        model.load_state_dict(weights)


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
