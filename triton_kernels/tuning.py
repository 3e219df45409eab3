"""Tile settings come from rules. A sweep or a test can force other values, to compare them.

A rule is a function from a call's sizes to a named tuple of settings. It lists the values that are
worth trying for each field, and every one of those must give a right result.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

P = ParamSpec("P")
Tiles = TypeVar("Tiles")

RULES: dict[str, "TileRule[..., Any]"] = {}
"""Every rule of the kernel modules imported so far, by name."""

FORGET_PLANS: list[Callable[[], object]] = []
"""Whatever remembers a rule's result adds a function here, to be called when that changes."""

_recordings: list[dict[str, Any]] = []


class RowTiles(NamedTuple):
    """The settings of a kernel whose programs each take whole rows."""

    elements: int  # of a tile, which has as many rows as that allows, and at least one
    warps: int


class TileRule(Generic[P, Tiles]):
    """A rule, with its results cached. Made by `tile_rule`."""

    def __init__(
        self, name: str, choose: Callable[P, Tiles], candidates: dict[str, Sequence[Any]]
    ) -> None:
        self.name = name
        self.candidates = candidates
        self._choose: Callable[..., Any] = lru_cache(maxsize=1024)(choose)
        self._forced: dict[str, Any] = {}

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Tiles:
        tiles = self._choose(*args, **kwargs)
        if self._forced:
            tiles = tiles._replace(**self._forced)
        for chosen in _recordings:
            chosen[self.name] = tiles
        return tiles

    @contextmanager
    def forcing(self, **values: Any) -> Iterator[None]:
        """Inside the block, the rule's result has these values, whatever the sizes."""
        if unknown := values.keys() - self.candidates.keys():
            raise ValueError(
                f"{self.name}: only {sorted(self.candidates)} can be forced, got {sorted(unknown)}"
            )
        outer = self._forced
        self._force(outer | values)
        try:
            yield
        finally:
            self._force(outer)

    def _force(self, values: dict[str, Any]) -> None:
        self._forced = values
        _forget_plans()


def tile_rule(
    name: str, **candidates: Sequence[Any]
) -> Callable[[Callable[P, Tiles]], TileRule[P, Tiles]]:
    """Register a rule as `name`, such as ``"gated_scan backward"``, which starts with its op."""

    def register(choose: Callable[P, Tiles]) -> TileRule[P, Tiles]:
        rule = TileRule(name, choose, candidates)
        RULES[name] = rule
        return rule

    return register


@contextmanager
def recording() -> Iterator[dict[str, Any]]:
    """Gives a dict that gets the latest result of each rule used inside the block, by name."""
    _forget_plans()
    _recordings.append({})
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


def _forget_plans() -> None:
    for forget in FORGET_PLANS:
        forget()
