"""Methods that an instance holds on to, and which would outlive a change of its class.

accelerate, for one, sets ``model.forward`` to a wrapper around the class's function, and on
unwrapping sets it to that function itself.
"""

from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

from slotfuse.patching.fingerprint import closure_of


class OutOfReachError(Exception):
    """A wrapper holds the method in a global variable, which is not ours to change."""


def held_methods(module: nn.Module, replaced: frozenset[str], new: type) -> dict[str, Any]:
    """The attributes of `module` that hold a `replaced` method, rebuilt around that of `new`."""
    old = type(module)
    functions = {getattr(old, name, None): getattr(new, name, None) for name in replaced}
    swaps = {id(before): after for before, after in functions.items() if before and after}
    rebuilt = {name: _rebuilt(value, module, swaps) for name, value in vars(module).items()}
    return {name: value for name, value in rebuilt.items() if value is not vars(module)[name]}


def put_back(module: nn.Module, held: dict[str, Any]) -> None:
    """Give `module` the result of `held_methods`, once its class has changed."""
    for name, value in held.items():
        if isinstance(value, MethodType) and value.__func__ is getattr(type(module), name, None):
            del vars(module)[name]  # it only repeats the class's method
        else:
            vars(module)[name] = value


def _rebuilt(value: Any, module: nn.Module, swaps: dict[int, Any]) -> Any:
    """A copy of `value` that leads to the new functions, or `value` if it leads to no old one.

    Nothing is edited in place, because a deep copy of a model shares its wrappers.
    """
    if id(value) not in swaps:
        swaps[id(value)] = value  # a wrapper may refer to itself
        if callable(value) and not isinstance(value, nn.Module | type):
            swaps[id(value)] = _rebuilt_callable(value, module, swaps)
    return swaps[id(value)]


def _rebuilt_callable(value: Any, module: nn.Module, swaps: dict[int, Any]) -> Any:
    def changes(held: dict[Any, Any]) -> dict[Any, Any]:
        rebuilt = {key: _rebuilt(item, module, swaps) for key, item in held.items()}
        return {key: item for key, item in rebuilt.items() if item is not held[key]}

    if isinstance(value, MethodType):
        function = changes({0: value.__func__}) if value.__self__ is module else {}
        return MethodType(function[0], module) if function else value

    attributes = changes(getattr(value, "__dict__", {}))
    if isinstance(value, FunctionType):
        code, scope = value.__code__, value.__globals__
        named = [scope.get(name) for name in code.co_names]
        direct = [item for item in named if isinstance(item, MethodType) or id(item) in swaps]
        if changes(dict(enumerate(direct))):
            raise OutOfReachError
        cells, defaults = changes(closure_of(value)), dict(enumerate(value.__defaults__ or ()))
        if not (attributes or cells or changes(defaults)):
            return value
        shared = dict(zip(code.co_freevars, value.__closure__ or (), strict=True))
        closure = shared | {name: CellType(item) for name, item in cells.items()}
        defaults |= changes(defaults)
        copy: Any = FunctionType(
            code, scope, value.__name__, (*defaults.values(),), (*closure.values(),)
        )
        copy.__kwdefaults__ = value.__kwdefaults__
    elif isinstance(value, partial):
        parts = dict(enumerate([value.func, *value.args]))
        if not (attributes or changes(parts)):
            return value
        called, *args = (parts | changes(parts)).values()
        copy = partial(called, *args, **value.keywords)
    elif attributes:
        copy = object.__new__(type(value))
    else:
        return value
    vars(copy).update(vars(value) | attributes)
    return copy
