"""An output of transformers whose logits are computed only if they are read."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutputWithPast

from slotfuse.precision import product_dtype, without_autocast
from slotfuse.torch_internals import is_under_fsdp


class DeferredLogits:
    """What ``head(hidden)`` would have been at the time of the forward pass."""

    def __init__(self, hidden: Tensor, head: nn.Linear) -> None:
        self._dtype, self._with_grad = product_dtype(head.weight), torch.is_grad_enabled()

        def kept(x: Tensor) -> Tensor:
            # An optimizer may change a parameter before the logits are read, and FSDP may free it.
            return x.to(self._dtype, copy=True) if x.requires_grad or is_under_fsdp(head) else x

        self._operands = [hidden, *(kept(x) for x in (head.weight, head.bias) if x is not None)]

    @cached_property
    def logits(self) -> Tensor:
        with torch.set_grad_enabled(self._with_grad), without_autocast(self._operands[0]):
            return F.linear(*(x.to(self._dtype) for x in self._operands))


class OutputWithDeferredLogits(CausalLMOutputWithPast):
    """Reading ``logits`` by name, key or index computes them.

    ``values()`` and ``items()`` give the `DeferredLogits` itself, because accelerate, DDP and FSDP
    walk through every output that way.
    """

    _is_built = False  # some releases read every field while they build an output

    def __post_init__(self) -> None:
        super().__post_init__()
        self._is_built = True

    @property
    def logits(self) -> Any:
        return _computed(self._logits) if self._is_built else self._logits

    @logits.setter
    def logits(self, value: Any) -> None:
        self._logits = self.__dict__["logits"] = value

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return tuple(self[name] for name in list(self.keys())[key])
        return _computed(
            super().__getitem__(list(self.keys())[key] if isinstance(key, int) else key)
        )

    def get(self, key: str, default: Any = None) -> Any:
        return _computed(super().get(key, default))


def _computed(value: Any) -> Any:
    return value.logits if isinstance(value, DeferredLogits) else value
