"""Hashes of a method and of all that it uses. This file needs nothing but Python.

Names are looked up where the running function looks them up, so a helper or a constant that was
replaced at run time is seen. The search ends at libraries such as PyTorch, whose functions are
identified by name, since their code changes from one version to the next.
"""

import ast
import copy
import dataclasses
import dis
import hashlib
import math
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from slotfuse.patching.source import NoSourceError, canonical, definition_of, nested_code

Fingerprint = dict[str, str]
"""From each name that a method leads to, such as ``self.forward`` or ``apply_rope``, to a hash."""

LIBRARY_CALLS = "a library function"
"""The entry of a fingerprint that stands for all that the method takes from the libraries."""

_LIBRARIES = {"torch", "transformers", "fla", "einops", *sys.stdlib_module_names}
_MODELS_IN_LIBRARIES = ("transformers.models.", "fla.layers.gsa")  # which are read all the same
# No known method comes near these. An edited one may lead into any package, or to any data.
_LIMITS = {"functions": 40, "values": 10_000}
_LITERALS = (bool, int, float, complex, str, bytes, type(None))


def fingerprint(cls: type, method: str, rule: str = "") -> Fingerprint:
    """That of ``cls.method``. Raises `NoSourceError` if anything on the way cannot be read.

    Of the method named `rule`, it holds only that it is called.
    """
    search = _Search(cls, follows_modules=method != "__init__")  # children are judged by themselves
    search.rule = "" if rule == method else rule
    try:
        search.visit_member(method)
    except NoSourceError:
        raise
    except Exception as error:  # a global may be any object, and do anything when it is looked at
        raise NoSourceError(f"uses a value that cannot be read ({error!r})") from error
    return {name: short_hash(sorted(texts)) for name, texts in sorted(search.texts.items())}


def short_hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


class _Search:
    """Collects a description of each thing that a method of `cls` leads to."""

    def __init__(self, cls: type, follows_modules: bool) -> None:
        self.cls, self.follows_modules = cls, follows_modules
        self.texts: dict[str, set[str]] = defaultdict(set)
        self.left, self.rule = dict(_LIMITS), ""
        self.seen: list[object] = []  # what is being described, to end a recursion

    def visit_member(self, name: str) -> None:
        # All definitions count, since one may call the next through super().
        owners = [base for base in self.cls.__mro__ if name in vars(base) and not _in_library(base)]
        if owners and f"self.{name}" not in self.texts:
            texts = self.texts[f"self.{name}"]
            texts.add(self.describe([vars(base)[name] for base in owners if name != self.rule]))

    def visit_name(self, path: list[str], value: Any) -> None:
        """Follow a dotted name, such as ``F.silu`` or ``settings.EPS``, from its first value."""
        name, *attributes = path
        route = value.__name__ if isinstance(value, ModuleType) else ""
        for attribute in attributes:
            if not hasattr(value, "__dict__") or hasattr(value, "tolist"):
                break  # it is data, and all of it counts
            name, value = f"{name}.{attribute}", getattr(value, attribute, None)
        if hasattr(value, "__name__") and _in_library(value):
            self.texts[LIBRARY_CALLS].add(f"{name} {route} {self.describe(value)}")
        else:
            self.texts[name].add(self.describe(value))

    def describe(self, value: Any) -> str:
        self._spend("values", 1)
        value = _without_hub_wrapper(value)
        if type(value) in _LITERALS:
            return ascii(value)
        if isinstance(value, list | tuple):
            return f"[{','.join(self.describe(item) for item in value)}]"
        if isinstance(value, dict | set | frozenset):
            items = value.items() if isinstance(value, dict) else value
            return f"{{{','.join(sorted(self.describe(item) for item in items))}}}"
        if any(value is other for other in self.seen):
            return "recursion"
        self.seen.append(value)
        text = self._describe_object(value)
        self.seen.pop()
        return text

    def _describe_object(self, value: Any) -> str:
        if isinstance(value, MethodType) and _in_library(value):
            return self.describe(value.__func__)  # not the state of a logger, say
        if isinstance(value, staticmethod | classmethod | MethodType):
            return self.describe([type(value), value.__func__, getattr(value, "__self__", None)])
        if isinstance(value, property):
            return self.describe([property, value.fget, value.fset])
        if isinstance(value, partial):
            return self.describe([value.func, value.args, value.keywords])
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, type) and not _in_library(value):
            if hasattr(value, "forward"):  # a module, of which only the call counts
                return self.describe([value.forward] if self.follows_modules else [])
            return self.describe(_class_contents(value))
        if isinstance(value, FunctionType) and _package(value) not in _LIBRARIES:
            return self._describe_function(value)
        if hasattr(value, "__wrapped__") and not _in_library(value):
            # A library's decorator. torch.no_grad and its like differ only in what they hold.
            held = closure_of(value).values()
            contexts = [type(item.__self__) for item in held if isinstance(item, MethodType)]
            wrapper = value.__code__.co_name if isinstance(value, FunctionType) else type(value)
            if contexts and _package(value) == "torch":
                wrapper = "decorate_context"  # newer releases name it after its context instead
            return self.describe([wrapper, contexts, value.__wrapped__])
        if callable(value) and hasattr(value, "__name__"):
            return f"{_package(value)}:{value.__name__}"
        if hasattr(value, "tolist"):
            self._spend("values", math.prod(value.shape))
            return self.describe([str(value.dtype), value.tolist()])
        if hasattr(value, "__dict__"):
            return self.describe([type(value), vars(value)])
        return ascii(value)

    def _describe_function(self, function: FunctionType) -> str:
        self._spend("functions", 1)
        text, paths, global_names = _read(function.__code__)
        scope = {
            name: value for name, value in function.__globals__.items() if name in global_names
        }
        scope |= closure_of(function)
        scope.pop("__class__", None)  # which super() uses
        for path in paths:
            if path[0] in scope:
                self.visit_name(path, scope[path[0]])
            elif path[0] in ("self", "cls") and path[1:] and not self._inherits(path[1]):
                self.visit_member(path[1])
        return text + self.describe([function.__defaults__, function.__kwdefaults__])

    def _spend(self, what: str, count: int) -> None:
        self.left[what] -= count
        if self.left[what] < 0:
            raise NoSourceError(
                f"leads to more than {_LIMITS[what]} {what}, which no original does"
            )

    def _inherits(self, name: str) -> bool:
        """Whether `name` is one of `nn.Module`'s own, such as ``eval``."""
        return any(name in vars(base) for base in self.cls.__mro__ if _in_library(base))


@lru_cache(maxsize=1024)
def _read(code: CodeType) -> tuple[str, list[list[str]], set[str]]:
    """The function as text, the dotted names in it, and the globals that it loads."""
    definition = definition_of(code)
    # Decorators and defaults were evaluated long ago, so their values count instead of their text.
    arguments = copy.copy(definition.args)
    arguments.defaults, arguments.kw_defaults = [], []
    body = definition.body if isinstance(definition.body, list) else [definition.body]
    steps = [step for part in nested_code(code) for step in dis.get_instructions(part)]
    loaded = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    paths = sorted({path for node in body for path in _dotted_names(node)})
    return canonical([arguments, *body]), [path.split(".") for path in paths], loaded


def _dotted_names(node: ast.AST) -> Iterator[str]:
    root = node
    while isinstance(root, ast.Attribute):
        root = root.value
    if isinstance(root, ast.Name):
        yield ast.unparse(node)
        return
    annotations = getattr(node, "annotation", None), getattr(node, "returns", None)
    for child in ast.iter_child_nodes(node):
        if child not in annotations:
            yield from _dotted_names(child)


def _class_contents(cls: type) -> list[object]:
    """What counts of a class that a method names, such as the dataclass that it returns."""
    members = {
        name: member for name, member in vars(cls).items() if not _is_generated(name, member)
    }
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    return [cls.__bases__, [field.name for field in fields], members]


def _is_generated(name: str, member: Any) -> bool:
    """Whether Python or `dataclasses` added `member`, which each version does differently."""
    function = getattr(member, "__wrapped__", member)
    written = isinstance(function, FunctionType) and function.__code__.co_filename != "<string>"
    is_special = name.startswith("__") and name != "__call__"
    return is_special and (not written or _in_library(function) or name == "__annotate_func__")


def closure_of(function: Any) -> dict[str, Any]:
    """The variables that `function` takes from the functions around it."""
    if not isinstance(function, FunctionType):
        return {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != CellType()}


def _without_hub_wrapper(value: Any) -> Any:
    """The function that the package `kernels` has wrapped, as it does in transformers' models.

    Its wrappers only let another kernel be swapped in, and exist only where it is installed.
    """
    if isinstance(value, FunctionType) and _package(value) == "kernels":
        return getattr(value, "__wrapped__", value)
    forward = getattr(type(value), "forward", None)
    if isinstance(forward, FunctionType) and _package(forward) == "kernels":
        return vars(value).get("forward") or closure_of(forward).get("func", value)
    return value


def _package(value: Any) -> str:
    """The top-level package that defines `value`. `functools.wraps` does not disguise it."""
    if isinstance(value, FunctionType):
        name = value.__globals__.get("__name__")
    else:
        name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    return str(name) if str(name).startswith(_MODELS_IN_LIBRARIES) else str(name).partition(".")[0]


def _in_library(value: Any) -> bool:
    """Whether `value`, and whatever it wraps, belongs to one of the libraries."""
    wrapped = None if isinstance(value, type) else getattr(value, "__wrapped__", None)
    return _package(value) in _LIBRARIES and (wrapped is None or _in_library(wrapped))
