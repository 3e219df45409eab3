"""How one class of the originals is described to `patch`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Call:
    """A call on which a module's own method and ours have to agree."""

    method: str
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    gradients: bool = True  # if not, it runs in evaluation only
    raises_in_original: bool = False  # so only a mended copy has a result to compare
    tolerance: float = 3e-4  # relative RMS; float32's own error is some ten times less


def call(method: str, *args: Any, **kwargs: Any) -> Call:
    return Call(method, args, kwargs)


def activations(*shape: int) -> Tensor:
    """An input whose gradient is compared too."""
    return torch.randn(shape, requires_grad=True)


def input_width(layer: nn.Module) -> int:
    """Of a linear layer, or of the one inside an adapter."""
    return next(part.in_features for part in layer.modules() if isinstance(part, nn.Linear))


@dataclass(frozen=True)
class Kind:
    """One of the originals' classes, and the class of ours that can act on its instances.

    Attributes:
        attributes: The submodules, tensors and settings that identify it, separated by spaces.
        calls: Given a stand-in for the module, the calls that decide. Only the methods that they
            name, and `helpers`, are replaced; the module keeps any other.
        helpers: Private methods that those calls exercise.
        extras: Positional arguments of our methods that the original's lack.
        config: The dataclass of the settings that `attributes` names as ``cfg``.
        standalone: False if `attributes` says too little, so that it is looked for only among the
            children of another kind.
        requires: Children that must have been patched.
        stubs: Makes a cheap substitute for each child that the probe should not copy.
        attach: The attributes that our class needs and the original lacks.
        restore: Runs on the module once `unpatch` has given every class back.
        attempts: More than 1 where rounding alone may, rarely, change a discrete choice.
        repairs: The original's defects that our class does not have.
    """

    ours: type[nn.Module]
    attributes: str
    calls: Callable[[Any], Iterable[Call]]
    helpers: tuple[str, ...] = ()
    extras: tuple[str, ...] = ()
    config: type | None = None
    standalone: bool = True
    requires: tuple[str, ...] = ()
    stubs: Mapping[str, Callable[[Any], nn.Module]] = field(default_factory=dict)
    attach: Callable[[Any], Mapping[str, Any]] = lambda module: {}
    restore: Callable[[Any], object] = lambda module: None
    attempts: int = 1
    repairs: tuple[str, ...] = ()

    def fits(self, module: nn.Module) -> bool:
        return own_names(module) >= set(self.attributes.split())


def own_names(module: nn.Module) -> set[str]:
    """What `module` holds beyond what every module does. A wrapper does not hold what it wraps."""
    held = {*vars(module), *module._modules, *module._parameters, *module._buffers}
    return held - _OF_EVERY_MODULE


_OF_EVERY_MODULE = {*vars(nn.Module()), "_compiled_call_impl"}
