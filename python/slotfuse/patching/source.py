"""The syntax tree of a function as it runs, in a form that every version of Python agrees on.

A file may be edited after its import, so its text is not taken on trust. A definition counts as the
function's only if it compiles to the function's bytecode. This file needs nothing but Python.
"""

import __future__

import ast
import linecache
import warnings
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_IGNORED_FIELDS = {"annotation", "returns", "type_comment", "type_params", "kind", "ctx"}


class NoSourceError(Exception):
    """The message completes "its source ..."."""


@lru_cache(maxsize=1024)
def definition_of(code: CodeType) -> Definition:
    """The definition that `code` was compiled from, wherever it now stands in its file."""
    linecache.checkcache(code.co_filename)
    text = "".join(linecache.getlines(code.co_filename))
    if not text:
        raise NoSourceError("is not available")
    flags, wanted = code.co_flags & __future__.annotations.compiler_flag, _without_lines(code)
    # A notebook compiles a cell one statement at a time, which gives other bytecode.
    for in_pieces in (False, True):
        for candidate, node in _definitions(text, flags, in_pieces):
            if candidate.co_name == code.co_name and _without_lines(candidate) == wanted:
                return node
    raise NoSourceError("has changed since it was imported")


def canonical(node: object) -> str:
    """`node` as text, without docstrings, annotations, or anything that depends on its layout."""
    if isinstance(node, list):
        return f"[{','.join(canonical(item) for item in node if not _does_nothing(item))}]"
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.AnnAssign) and node.value is not None:
        return canonical(ast.Assign([node.target], node.value))
    if isinstance(node, ast.JoinedStr):  # some versions of Python add empty pieces to an f-string
        return "f" + canonical([part for part in node.values if canonical(part) != "''"])
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = (
        f"{name}={canonical(value)}"
        for name, value in sorted(ast.iter_fields(node))
        if name not in _IGNORED_FIELDS and value not in (None, [])
    )
    return f"{type(node).__name__}({','.join(fields)})"


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of every function, class and comprehension inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def _does_nothing(node: object) -> bool:
    if isinstance(node, ast.Expr):
        return isinstance(node.value, ast.Constant)
    return isinstance(node, ast.Pass) or (isinstance(node, ast.AnnAssign) and node.value is None)


@lru_cache(maxsize=16)
def _definitions(text: str, flags: int, in_pieces: bool) -> list[tuple[CodeType, Definition]]:
    """Each function in `text`, compiled and as a tree. Nothing is run."""
    flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the import has already shown them
            tree = ast.parse(text)
            units = [ast.Module([node], []) for node in tree.body] if in_pieces else [tree]
            compiled = [compile(unit, "", "exec", flags, dont_inherit=True) for unit in units]
    except SyntaxError:
        return []
    nodes: dict[tuple[str, int], list[Definition]] = {}
    for node in ast.walk(tree):
        if isinstance(node, Definition):
            first_line = [*getattr(node, "decorator_list", ()), node][0].lineno
            nodes.setdefault((getattr(node, "name", "<lambda>"), first_line), []).append(node)
    codes = [code for unit in compiled for code in nested_code(unit)]
    found = [(code, nodes.get((code.co_name, code.co_firstlineno), [])) for code in codes]
    # Two lambdas on one line cannot be told apart.
    return [(code, candidates[0]) for code, candidates in found if len(candidates) == 1]


def _without_lines(code: CodeType) -> CodeType:
    constants = tuple(_without_lines(c) if isinstance(c, CodeType) else c for c in code.co_consts)
    return code.replace(co_firstlineno=1, co_linetable=b"", co_consts=constants)
