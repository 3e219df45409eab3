"""Giving a module our methods by changing its class, and nothing else about it."""

from collections.abc import Mapping
from functools import cache
from inspect import getattr_static
from types import FunctionType
from typing import Any, ClassVar, SupportsIndex

from torch import nn

Recipe = tuple[type, type, frozenset[str], tuple[str, ...]]
"""Our class, the module's own, the methods replaced, and the attributes attached."""


class Patched:
    """The mark of a class made by `swap`."""

    _recipe: ClassVar[Recipe]

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # Pickle cannot find the class by its name, so it is made again on loading.
        return _empty_instance, (self._recipe,), self.__getstate__()  # type: ignore[attr-defined]


def swap(
    module: nn.Module, ours: type[nn.Module], replaced: frozenset[str], attached: Mapping[str, Any]
) -> None:
    """Make `module` an instance of both its class and `ours`, with our `replaced` methods."""
    vars(module).update(attached)
    recipe: Recipe = ours, type(module), replaced, tuple(attached)
    module.__class__ = _combined(recipe)


def swap_back(module: Any) -> None:
    _, module.__class__, _, attached = module._recipe
    for name in attached:
        del vars(module)[name]


def methods_of(cls: type) -> dict[str, Any]:
    """The methods and properties that `cls` adds to `nn.Module` or overrides, as it stores them."""
    added = [base for base in cls.__mro__ if base not in (nn.Module, object)]
    members = {name: getattr_static(cls, name) for base in added for name in vars(base)}
    kinds = (FunctionType, staticmethod, classmethod, property)
    return {name: member for name, member in members.items() if isinstance(member, kinds)}


@cache
def _combined(recipe: Recipe) -> type[nn.Module]:
    ours, theirs, replaced, _ = recipe
    # Ours comes first, so each method that is not to be replaced has to be put back in front.
    shadowed = methods_of(ours).keys() - replaced
    kept = {name: member for name, member in methods_of(theirs).items() if name in shadowed}
    members = {**kept, "_recipe": recipe, "__module__": __name__}
    return type(theirs.__name__, (Patched, ours, theirs), members)


def _empty_instance(recipe: Recipe) -> nn.Module:
    return object.__new__(_combined(recipe))
