"""Tied weights that stay tied when a model is built on the meta device."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


class KeepsTies(nn.Module):
    """`to_empty` and ``load_state_dict(assign=True)`` give each owner of a shared parameter a new
    one of its own, after which they would train apart. A module of this class ties them again."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        with _retying(self):
            return super()._apply(fn, recurse)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        with _retying(self):
            return super().load_state_dict(state_dict, strict, assign)


@contextmanager
def _retying(model: nn.Module) -> Iterator[None]:
    first_name: dict[int, str] = {}
    ties = [
        (first_name.setdefault(id(parameter), name), name)
        for name, parameter in model.named_parameters(remove_duplicate=False)
    ]
    yield
    for first, name in ties:
        if first != name:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, model.get_parameter(first))
