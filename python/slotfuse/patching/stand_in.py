"""Copies of modules for the probe to run, so that it never runs or changes the real ones."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from slotfuse.patching.kind import Kind, own_names


class StandIns:
    """Makes each module's stand-in: the same class and settings, on the CPU, in float32, unhooked.

    Its parameters are random. The real ones may be sharded, in half precision or on the meta
    device, and an initial value of 0 or 1 would hide whatever is done with it.
    """

    def __init__(self, kinds: Mapping[nn.Module, Kind]) -> None:
        self._kinds = kinds
        self._made: dict[int, Any] = {}

    def of(self, module: nn.Module) -> nn.Module:
        if id(module) not in self._made:
            self._made[id(module)] = self._module(module)
        return self._made[id(module)]

    def _module(self, module: nn.Module) -> nn.Module:
        stand_in, kind = object.__new__(type(module)), self._kinds.get(module)
        nn.Module.__init__(stand_in)
        for name in own_names(module) & vars(module).keys():
            if not overrides_method(module, name):
                vars(stand_in)[name] = _setting(vars(module)[name])
        for name, parameter in module._parameters.items():
            stand_in._parameters[name] = None if parameter is None else self._parameter(parameter)
        for name, buffer in module._buffers.items():
            stand_in._buffers[name] = _setting(buffer)
        for name, child in module._modules.items():
            if kind is not None and name in kind.stubs:
                stand_in._modules[name] = kind.stubs[name](module)
            elif kind is None and isinstance(child, nn.Dropout):
                stand_in._modules[name] = nn.Dropout(0)  # an adapter's may draw in another order
            else:
                stand_in._modules[name] = None if child is None else self.of(child)
        return stand_in

    def _parameter(self, parameter: nn.Parameter) -> nn.Parameter:
        if id(parameter) not in self._made:
            values = torch.empty(parameter.shape)
            if parameter.dim() > 1:
                values.normal_(std=parameter.shape[-1] ** -0.5)
            else:
                values.uniform_(0.2, 1)  # safe as a bias, as a norm's weight and as a gate's scale
            self._made[id(parameter)] = nn.Parameter(values)
        return self._made[id(parameter)]


def overrides_method(module: nn.Module, name: str) -> bool:
    """Whether the instance holds something in place of its class's method `name`."""
    return name in vars(module) and callable(getattr(type(module), name, None))


def _setting(value: Any) -> Any:
    if isinstance(value, Tensor):
        dtype = torch.float32 if value.is_floating_point() else value.dtype
        if value.is_meta:
            return (1 + 2 * torch.rand(value.shape)).to(dtype)
        return value.detach().to("cpu", dtype, copy=True)
    mutable = isinstance(value, (list, dict, set)) or dataclasses.is_dataclass(value)
    return copy.copy(value) if mutable else value
