"""A conversation that is carried from one call to the next."""

import inspect
import weakref
from collections.abc import Generator, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from slotfuse.precision import wide_dtype


class Cache:
    """A batch of conversations with one model. `copy.deepcopy` forks it.

    It holds the text, and what the model has computed from it. The second is only a shortcut: if
    the model has changed since, the text is encoded again.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self._rows: list[Tensor] | None = None
        self._saved: tuple[Hashable, Any] | None = None
        self._turn: weakref.ref[Generator[Any, None, None]] | None = None

    @property
    def tokens(self) -> list[Tensor]:
        """Each row's text, from all finished turns."""
        return [row.clone() for row in self._rows or ()]

    def earlier_rows(self, model: nn.Module) -> list[Tensor] | None:
        """The text that a call of `model` continues. A stream that is still open ends here."""
        if self._model() is not model:
            raise ValueError("generate: cache was made by another model's new_cache()")
        turn = None if self._turn is None else self._turn()
        if turn is not None:
            if inspect.getgeneratorstate(turn) == inspect.GEN_RUNNING:
                raise RuntimeError("generate: cache is in use by a call that has not returned")
            turn.close()
        return self._rows

    def begin(self, turn: Generator[Any, None, None]) -> None:
        self._turn = weakref.ref(turn)

    def take_saved(self, conditions: Hashable) -> Any:
        """Give up the decoder's state. It is None unless it was made under these `conditions`."""
        saved, self._saved = self._saved, None
        return saved[1] if saved is not None and saved[0] == conditions else None

    def store(self, rows: list[Tensor], saved: tuple[Hashable, Any] | None = None) -> None:
        self._rows, self._saved = rows, saved or self._saved

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_turn": None}


def checksums(model: nn.Module) -> tuple[float, ...]:
    """The sum of each weight, which any training step or load changes."""
    tensors = *model.parameters(), *model.buffers()
    sums = [x.sum(dtype=wide_dtype(x)) for x in tensors if not x.is_meta]
    return tuple(torch.stack([x.to(sums[0].device) for x in sums]).tolist()) if sums else ()
