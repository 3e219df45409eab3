"""Giving a module our methods by changing its class, and nothing else about it."""

import sys
import warnings
from collections.abc import Iterable, Mapping
from functools import cache
from inspect import getattr_static
from types import FunctionType
from typing import Any, ClassVar, NamedTuple, SupportsIndex

from torch import nn

from slotfuse.patching.fingerprint import fingerprint, short_hash
from slotfuse.patching.source import NoSourceError


class Recipe(NamedTuple):
    """All that it takes to make a patched class. Pickled models hold one."""

    ours: type[nn.Module]
    theirs: type[nn.Module]
    replaced: frozenset[str]  # the methods of theirs that give way to ours
    attached: tuple[str, ...]  # the attributes that were added to the instance
    code: str = ""  # a hash of the replaced methods


class Patched:
    """The mark of a class made by `swap`."""

    _recipe: ClassVar[Recipe]

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # Pickle cannot find the class by its name, so it is made again on loading.
        state = self.__getstate__()  # type: ignore[attr-defined]
        return _empty_instance, (tuple(self._recipe),), state


_MADE_HERE: set[Recipe] = set()


def recipe_for(
    ours: type[nn.Module], theirs: type[nn.Module], replaced: Iterable[str], attached: Iterable[str]
) -> Recipe:
    names = frozenset(replaced)
    try:
        code = short_hash([fingerprint(theirs, name) for name in sorted(names)])
    except NoSourceError:
        code = "unknown"
    return Recipe(ours, theirs, names, tuple(attached), code)


def swap(module: nn.Module, recipe: Recipe, attached: Mapping[str, Any]) -> None:
    """Make `module` an instance of both its class and ours."""
    vars(module).update(attached)
    module.__class__ = _with_own_class(type(module), patched_class(recipe))


def swap_back(module: Any) -> None:
    for name in module._recipe.attached:
        del vars(module)[name]
    module.__class__ = _with_own_class(type(module), module._recipe.theirs)


def own_class(cls: type[nn.Module]) -> type[nn.Module]:
    """`cls` without the subclasses that `fully_shard` and parametrizations make at run time."""
    home = sys.modules.get(cls.__module__) if cls.__module__.startswith("torch.") else None
    return cls if home is None or hasattr(home, cls.__name__) else own_class(cls.__bases__[-1])


def methods_of(cls: type) -> dict[str, Any]:
    """The methods and properties that `cls` adds to `nn.Module` or overrides, as it stores them."""
    added = [base for base in cls.__mro__ if base not in (nn.Module, object)]
    members = {name: getattr_static(cls, name) for base in added for name in vars(base)}
    kinds = (FunctionType, staticmethod, classmethod, property)
    return {name: member for name, member in members.items() if isinstance(member, kinds)}


def _with_own_class(cls: type[nn.Module], new: type[nn.Module]) -> type[nn.Module]:
    """`cls` with `new` as its `own_class`. PyTorch expects its subclasses to stay outermost."""
    if own_class(cls) is cls:
        return new
    *mixins, inner = cls.__bases__
    # transformers gives each subclass of a layer a wrapper around the forward that it inherits.
    members = {name: member for name, member in vars(cls).items() if name != "forward"}
    return type(cls.__name__, (*mixins, _with_own_class(inner, new)), members)


def patched_class(recipe: Recipe) -> type[nn.Module]:
    """The subclass of both ours and theirs."""
    _MADE_HERE.add(recipe)
    # Ours comes first, so each method that is not to be replaced has to be put back in front.
    shadowed = methods_of(recipe.ours).keys() - recipe.replaced
    kept = tuple(item for item in methods_of(recipe.theirs).items() if item[0] in shadowed)
    return _combined(recipe, kept)  # type: ignore[arg-type]


@cache
def _combined(recipe: Recipe, kept: tuple[tuple[str, Any], ...]) -> type[nn.Module]:
    # transformers reads the file that a model's class comes from, to see what the model supports.
    home = recipe.theirs.__module__
    members = {**dict(kept), "_recipe": recipe}
    members["__module__"] = home if home.startswith("transformers.") else __name__
    return type(recipe.theirs.__name__, (Patched, recipe.ours, recipe.theirs), members)


def _empty_instance(fields: tuple[Any, ...]) -> nn.Module:
    """What pickle fills. The class that it names may have been edited since the model was saved."""
    recipe = Recipe(*fields)
    if recipe in _MADE_HERE or recipe == recipe_for(*recipe[:4]):
        return object.__new__(patched_class(recipe))
    warnings.warn(
        f"{recipe.theirs.__name__} is not the code that was patched when this model was saved, so "
        "it is loaded unpatched; call slotfuse.unpatch and then slotfuse.patch on the model",
        stacklevel=2,
    )
    return object.__new__(recipe.theirs)
