"""Whole numbers among the models' settings."""

import operator
from typing import Any


def whole_number(owner: str, name: str, value: Any, least: int | None = 1) -> int:
    """`value` as an int. NumPy's integers and integer tensors of one entry count."""
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or (least is not None and number < least):
        expected = "an int" if least is None else f"an int of at least {least}"
        raise ValueError(f"{owner}: {name} must be {expected}, got {value!r}")
    return number


def check_sizes(owner: str, config: object, *names: str) -> None:
    """Check that these fields of `config` are positive, and make them plain ints."""
    for name in names:
        vars(config)[name] = whole_number(owner, name, getattr(config, name))
