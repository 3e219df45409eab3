"""The table of ops: each one with its definition, a maker of inputs, and the sizes worth trying.

The tests, ``slotfuse check`` and the benchmarks all read this table. It needs no test framework::

    case = slotfuse.testing.case_named("rms_norm")
    case.check(case.inputs("cuda", torch.bfloat16, D=384))  # raises AssertionError if wrong

An op enters the table through the list `CASES` of any module in this package.
"""

import importlib
import pkgutil

from slotfuse.testing.case import Case, as_tuple, map_tensors, randn, results, seeded_cotangents
from slotfuse.testing.judging import TOLERANCE, assert_close, assert_identical

__all__ = [
    "TOLERANCE",
    "Case",
    "all_cases",
    "as_tuple",
    "assert_close",
    "assert_identical",
    "case_named",
    "map_tensors",
    "randn",
    "results",
    "seeded_cotangents",
]


def all_cases() -> list[Case]:
    """Every entry of the table."""
    names = [f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__)]
    return [case for name in names for case in getattr(importlib.import_module(name), "CASES", ())]


def case_named(name: str) -> Case:
    """The entry called `name`."""
    cases = {case.name: case for case in all_cases()}
    if name not in cases:
        raise ValueError(f"case_named: name must be one of {', '.join(cases)}, got {name!r}")
    return cases[name]
