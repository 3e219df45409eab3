"""How one class of someone else's is described to `patch`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

Calls = Mapping[str, tuple[Any, ...]]
"""From the name of a method to arguments for it."""


@dataclass(frozen=True, eq=False)
class Kind:
    """A class of an original model, and the class of ours whose methods can act on its instances.

    Attributes:
        ours: The class of ours. Its ``__init__`` never runs on a patched module.
        parts: The submodules and parameters that our methods use, separated by spaces.
        settings: Likewise, the buffers and plain attributes.
        cost: What is slower if the module is left alone. It completes "so ...".
        probe: Given a stand-in for the module, the calls on which ``force=True`` compares it.
            None if no small probe could show that unknown code is safe to replace.
        original: The name of the authors' class, if it is not that of ours.
        distinctive: False if `parts` and `settings` are such common names that the module is looked
            for only directly inside another kind of its family.
        independent: Methods that no other method of ours calls or copies. If the module has its own
            version of one, it keeps that and gets the rest of ours.
        broken: Methods that raise in the original, so that a probe has nothing to compare.
        misfits: Any further ways in which a module is built otherwise than ours can take.
        tables: The values that ours assumes for buffers which the original's ``__init__`` computes.
        stubs: Makes a cheap substitute for each child that a stand-in should not copy.
        attach: The attributes that our class needs and the original lacks.
        restore: Runs on the module once `unpatch` has given every class back.
        repairs: From each defect of the original that is gone, to the method that had it.
        unfused: For a class that calls most of its children in any case: the names of those that
            it would fuse, but has to call.
        rule: A method that ours calls wherever the original does, so that an edited one is kept.
        rule_problem: Given a stand-in for the module, why ours could not work with its `rule`.
        library: The package that the original is part of, if it is part of one.
    """

    ours: type[nn.Module]
    _: KW_ONLY
    parts: str = ""
    settings: str = ""
    cost: str
    probe: Callable[[Any], Calls] | None
    original: str = ""
    distinctive: bool = True
    independent: tuple[str, ...] = ()
    broken: tuple[str, ...] = ()
    misfits: Callable[[Any], Iterable[str]] = lambda module: ()
    tables: Callable[[Any], Mapping[str, Tensor]] = lambda module: {}
    stubs: Mapping[str, Callable[[Any], nn.Module]] = field(default_factory=dict)
    attach: Callable[[Any], Mapping[str, Any]] = lambda module: {}
    restore: Callable[[Any], object] = lambda module: None
    repairs: Mapping[str, str] = field(default_factory=dict)
    unfused: Callable[[Any], Iterable[str]] | None = None
    rule: str = ""
    rule_problem: Callable[[Any], str | None] = lambda module: None
    library: str = ""

    @property
    def name(self) -> str:
        """The name of the authors' class, under which its fingerprints are recorded."""
        return self.original or self.ours.__name__

    @property
    def attributes(self) -> set[str]:
        return {*self.parts.split(), *self.settings.split()}


def activations(*shape: int) -> Tensor:
    """An input for a probe, whose gradient is compared too."""
    return torch.randn(shape, requires_grad=True)


def inputs_for(layer: nn.Module, *leading: int) -> Tensor:
    """`activations` as wide as a linear layer takes them, or the one inside an adapter."""
    width = next(part.in_features for part in layer.modules() if isinstance(part, nn.Linear))
    return activations(*leading, width)
