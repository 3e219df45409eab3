"""A conversation that is carried from one call to the next."""

import inspect
import weakref
from collections.abc import Generator, Hashable
from typing import Any

import torch
from torch import Tensor, nn

# How many numbers are hashed at a time. A CPU gains from its cache, and a GPU from few launches.
_CPU_PIECE, _GPU_PIECE = 2**16, 2**22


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


def checksums(model: nn.Module) -> tuple[int, ...]:
    """A hash of each weight's bits, which follows any change to a value or to its place.

    It is their sum modulo 2**64, with a fixed random factor for each place. A plain sum would miss
    two rows that are swapped, and a change that is lost in its rounding.
    """
    weights = [_bits(x) for x in (*model.parameters(), *model.buffers()) if not x.is_meta]
    sums: list[Tensor] = []
    for device in dict.fromkeys(x.device for x in weights):
        local = [x for x in weights if x.device == device]
        size = min(max(1, *map(len, local)), _CPU_PIECE if device.type == "cpu" else _GPU_PIECE)
        generator = torch.Generator(device).manual_seed(0)
        factors = torch.randint(2**62, (size,), generator=generator, device=device)
        pieces = (piece for x in local for piece in x.split(size))
        sums.append(torch.stack([(piece * factors[: len(piece)]).sum() for piece in pieces]))
    return tuple(value for each in sums for value in each.tolist())


def _bits(x: Tensor) -> Tensor:
    """`x` as a vector of integers. In wider ones, two changes of sign would cancel."""
    flat = x.detach().to_dense().contiguous().view(-1)
    return flat.view({1: torch.int8, 2: torch.int16}.get(x.element_size(), torch.int32))
