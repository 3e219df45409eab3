"""Signs that a module was edited which no numerical probe could see."""

import ast
import dataclasses
import dis
import inspect
import textwrap
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType
from typing import Any

from torch import nn

from slotfuse.patching.classes import methods_of
from slotfuse.patching.kind import Kind, own_names
from slotfuse.patching.stand_in import overrides_method


def visible_edit(module: nn.Module, kind: Kind, replaced: frozenset[str]) -> str | None:
    """Why the `replaced` methods of `module` may not be the original's, judged without a call."""
    for name in sorted(vars(module)):
        if overrides_method(module, name):
            return f"its {name} is replaced on the instance"

    methods = methods_of(type(module))
    for name in sorted(replaced):
        theirs, ours = (_parameters(getattr(cls, name)) for cls in (type(module), kind.ours))
        # An argument that only we add may mean something else in their copy.
        original = [p for p in ours if p.name not in kind.extras and p.kind != p.KEYWORD_ONLY]
        if theirs != original[: len(theirs)]:
            return f"its {name} takes other arguments than the original's"
        if _leaves_a_loop_early(getattr(type(module), name)):
            return f"its {name} can leave a loop early, which the original's cannot"

    # A setting that has no effect today, such as a scale of 1, may be changed during training.
    added = {("self", name) for name in own_names(module) - set(kind.attributes.split())}
    if kind.config is not None:
        added |= {("cfg", name) for name in set(dir(module.cfg)) - _field_names(kind.config)}
    used = sorted(f"{owner}.{name}" for owner, name in added & _accesses(methods, replaced))
    return f"it uses {', '.join(used)}, which the original does not have" if used else None


def overridden_in_subclass(cls: type, name: str) -> bool:
    """Whether the method `name` stands in front of an inherited one."""
    return sum(name in vars(base) for base in cls.__mro__ if base is not nn.Module) > 1


def _parameters(method: Any) -> list[inspect.Parameter]:
    return [p.replace(annotation=p.empty) for p in inspect.signature(method).parameters.values()]


def _leaves_a_loop_early(method: Any) -> bool:
    """As a stop at an end token does, which a probe of a few tokens would never draw."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(method)))
    except (OSError, SyntaxError):  # typed at a prompt, or not a whole statement
        return False
    return _has_exit(tree, in_loop=False)


def _has_exit(node: ast.AST, in_loop: bool) -> bool:
    if isinstance(node, (ast.Break, ast.While)) or (in_loop and isinstance(node, ast.Return)):
        return True
    in_loop = isinstance(node, ast.For) or (in_loop and not isinstance(node, ast.FunctionDef))
    return any(_has_exit(child, in_loop) for child in ast.iter_child_nodes(node))


def _field_names(config: type) -> set[str]:
    return {field.name for field in dataclasses.fields(config)}


def _accesses(methods: dict[str, Any], first: frozenset[str]) -> set[tuple[Any, Any]]:
    """Each ``owner.name`` in the `first` methods, and in every method that they lead to."""
    accesses: set[tuple[Any, Any]] = set()
    pending = list(first)
    while pending:
        member = methods[pending.pop()]
        function = inspect.unwrap(getattr(member, "fget", member))  # also of a property
        new = set(_neighbours(function.__code__)) - accesses
        accesses |= new
        pending += [name for owner, name in new if owner == "self" and name in methods]
    return accesses


def _neighbours(code: CodeType) -> Iterator[tuple[Any, Any]]:
    """The operands of consecutive instructions, which is how both ``a.b`` and ``getattr(a, "b")``
    compile on every version of Python."""
    operands = [i.argval for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
    for owner, name in pairwise(operands):
        if isinstance(name, CodeType):
            yield from _neighbours(name)
        elif isinstance(name, str):
            # One instruction may load two variables.
            yield owner[-1] if isinstance(owner, tuple) and owner else owner, name
