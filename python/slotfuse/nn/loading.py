"""Tied weights and derived tables that survive every way to build a model and load it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from slotfuse.precision import wide_dtype
from slotfuse.torch_internals import ObservedModule, share_parameter


class Loadable(ObservedModule):
    """A module with tied weights, or with tables that follow from its settings.

    **Ties.** `to_empty` and most loaders give each owner of a shared parameter a new one, after
    which the owners would train apart. List the ties in `ties` and call `tie` in ``__init__``.

    **Tables.** Return them from `make_tables` and call `reset_tables` in ``__init__``. Each becomes
    a plain attribute, because loaders leave raw memory in a buffer that is not in the state dict.
    Tables follow the module's device and `double()`, but never drop below float32. A loader that
    places parameters one by one does not move them, so call `move_tables` before using them.
    """

    ties: ClassVar[dict[str, str]] = {}
    """From the name of a parameter to the name of the one that it shares."""

    table_names: ClassVar[tuple[str, ...]] = ()
    """The attributes that hold the results of `make_tables`, in order."""

    def make_tables(self) -> tuple[Tensor, ...]:
        """The tables, on the CPU whatever the default device."""
        return ()

    def tie(self) -> None:
        """Make the `ties`."""
        for name, source in self.ties.items():
            self._share(name, source)

    def reset_tables(self, like: Tensor) -> None:
        """Make the tables afresh for a module whose device and dtype are those of `like`."""
        # Tables made during generation must still serve a later backward pass.
        with torch.inference_mode(False):
            for name, table in zip(self.table_names, self.make_tables(), strict=True):
                setattr(self, name, _placed(table, like))

    def move_tables(self, device: torch.device) -> None:
        """Bring the tables to `device`, unless they are there already."""
        first = getattr(self, self.table_names[0])
        if first.device != device:
            self._place_tables(self._tables(), first.new_empty(0, device=device))

    @contextmanager
    def converting(self, convert: Callable[[Tensor], Tensor]) -> Iterator[None]:
        shared, tables = self._shared_names(), self._tables()
        yield
        for name, source in shared:
            self._share(name, source)
        if not tables:
            return
        like = tables[0].new_empty(0, dtype=wide_dtype(*tables))
        try:
            like = convert(like)
        except NotImplementedError:  # a move off the meta device, which has no values to copy
            like = convert(like.new_empty(0, device="cpu"))
        self._place_tables(tables, like)

    def before_loading(self, state: dict[str, Any], prefix: str, assign: bool) -> None:
        if not assign:
            return
        for name, source in self._shared_names():
            keys = prefix + source, prefix + name
            saved = [state[key] for key in keys if isinstance(state.get(key), Tensor)]
            if saved and _could_be_tied(saved[0], saved[-1]):
                # PyTorch assigns a Parameter as it is, so both names get this very one.
                state.update(dict.fromkeys(keys, nn.Parameter(saved[0], requires_grad=False)))
        if self.table_names:
            own = (x for key, x in state.items() if key.startswith(prefix) and torch.is_tensor(x))
            if (first := next(own, None)) is not None:
                self.move_tables(first.device)

    # transformers reads the next two from the modules inside a model, to save a tied weight once
    # and to tie it again. It sets the third on each module when `from_pretrained` is done with it.
    @property
    def _tied_weights_keys(self) -> Mapping[str, str]:
        # Not a dict, which PEFT would take for the sign of a whole transformers model.
        return MappingProxyType(dict(self._shared_names()))

    @property
    def all_tied_weights_keys(self) -> dict[str, str]:
        return dict(self._shared_names())

    @property
    def _is_hf_initialized(self) -> bool:
        return self.__dict__.get("_is_hf_initialized", False)

    @_is_hf_initialized.setter
    def _is_hf_initialized(self, done: bool) -> None:
        self.__dict__["_is_hf_initialized"] = done
        parameters = dict(self.named_parameters(remove_duplicate=False))
        loaded = {name for name, p in parameters.items() if getattr(p, "_is_hf_initialized", False)}
        for name, source in self.ties.items():
            if name in parameters and name not in loaded and source in loaded:
                self._share(name, source)

    def _shared_names(self) -> list[tuple[str, str]]:
        """Each parameter that is shared right now, with the first name under which it appears."""
        first: dict[int, str] = {}
        named = self.named_parameters(remove_duplicate=False)
        pairs = [(name, first.setdefault(id(parameter), name)) for name, parameter in named]
        return [(name, source) for name, source in pairs if name != source]

    def _share(self, name: str, source: str) -> None:
        owner, _, attribute = name.rpartition(".")
        share_parameter(self.get_submodule(owner), attribute, self.get_parameter(source))

    def _tables(self) -> list[Tensor]:
        return [getattr(self, name) for name in self.table_names]

    def _place_tables(self, tables: list[Tensor], like: Tensor) -> None:
        """Keep the values of `tables`, unless they have none or too few digits."""
        widened = wide_dtype(like).itemsize > wide_dtype(*tables).itemsize
        if tables[0].is_meta or (widened and wide_dtype(*self.make_tables()) == torch.float64):
            self.reset_tables(like)
            return
        with torch.inference_mode(False):
            for name, table in zip(self.table_names, tables, strict=True):
                setattr(self, name, _placed(table, like))


def _placed(table: Tensor, like: Tensor) -> Tensor:
    # The cast comes first, since not every GPU has float64.
    return (table.to(wide_dtype(like)) if table.is_floating_point() else table).to(like.device)


def _could_be_tied(first: Tensor, second: Tensor) -> bool:
    """False for the weights of a model that was untied before it was saved."""
    return first is second or first.is_meta or second.is_meta or torch.equal(first, second)
