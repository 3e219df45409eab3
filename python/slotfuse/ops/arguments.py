"""Argument checks, written as the shape contract of an op."""

import math
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from slotfuse.backend import can_read

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGERS = (torch.int32, torch.int64)


def _name_sizes(layout: str, shape: torch.Size) -> list[tuple[str, Any]] | None:
    """Each name in `layout` with its size, or None if the rank or a fixed size is wrong."""
    dims = layout.split()
    sizes: list[Any] = list(shape)
    if dims and dims[0] == "..." and len(sizes) >= len(dims) - 1:
        leading = len(sizes) - len(dims) + 1
        sizes = [sizes[:leading], *sizes[leading:]]
    if len(sizes) != len(dims):
        return None
    named = []
    for dim, size in zip(dims, sizes, strict=True):
        if not dim.isdigit():
            named.append((dim, size))
        elif size != int(dim):
            return None
    return named


_cached_name_sizes = lru_cache(maxsize=1024)(_name_sizes)


class Arguments:
    """Checks one call's tensors against layouts such as ``"B T M"`` or ``"... H D"``.

    A name takes its size from the first tensor that has it, a number stands for itself, and a
    leading ``...`` for any dimensions, the same ones each time. All tensors share one device.
    Only `within` reads values, and only where that is free.
    """

    def __init__(self, op: str) -> None:
        self.op = op
        self.sizes: dict[str, Any] = {}
        self._first_name = ""
        self._device: torch.device | None = None
        self._name_sizes = _name_sizes if torch.compiler.is_compiling() else _cached_name_sizes

    def __getitem__(self, name: str) -> int:
        return self.sizes[name]

    def tensor(
        self, name: str, value: Tensor, *layouts: str, dtypes: tuple[torch.dtype, ...] = FLOATS
    ) -> None:
        """Check that `value` has one of `dtypes`, and the first of `layouts` that has its rank."""
        if not isinstance(value, Tensor):
            raise TypeError(f"{self.op}: {name} must be a tensor, got {type(value).__name__}")
        if type(value) is not Tensor and hasattr(value, "device_mesh"):
            raise TypeError(
                f"{self.op}: {name} must be a local tensor, got a DTensor; "
                "pass its to_local() or full_tensor()"
            )
        if value.dtype not in dtypes:
            expected = " or ".join([str(dtype) for dtype in dtypes])
            raise TypeError(f"{self.op}: {name} must have dtype {expected}, got {value.dtype}")
        if self._device is None:
            self._first_name, self._device = name, value.device
        elif value.device != self._device:
            raise ValueError(
                f"{self.op}: {name} must be on {self._device} like {self._first_name}, "
                f"got {value.device}"
            )
        for layout in layouts:
            if self._bind(layout, value.shape):
                return
        expected = " or ".join([self._describe(layout) for layout in layouts])
        raise ValueError(f"{self.op}: {name} must have shape {expected}, got {list(value.shape)}")

    def optional(
        self,
        name: str,
        value: Tensor | None,
        *layouts: str,
        dtypes: tuple[torch.dtype, ...] = FLOATS,
    ) -> None:
        """As `tensor`, for an argument that may be None."""
        if value is not None:
            self.tensor(name, value, *layouts, dtypes=dtypes)

    def at_least(self, minimum: int, *names: str) -> None:
        """Check that each named size is `minimum` or more."""
        for name in names:
            if self.sizes[name] < minimum:
                raise ValueError(
                    f"{self.op}: size {name} must be at least {minimum}, got {self.sizes[name]}"
                )

    def within(
        self, name: str, value: Tensor, low: float, high: float, used: slice | None = None
    ) -> None:
        """Check the values of a CPU tensor, or only the `used` ones along its dimension 1.

        NaN passes, so that it can reach the loss, where a gradient scaler looks for it.
        """
        if not can_read(value):
            return
        values = value.detach() if used is None else value.detach()[:, used]
        if values.numel() == 0:
            return
        least, most = values.aminmax()
        if low <= least.item() and most.item() <= high:
            return
        outside = values[(values < low) | (values > high)]
        if len(outside):
            expected = f"at most {high}" if low == -math.inf else f"from {low} to {high}"
            raise ValueError(f"{self.op}: {name} must be {expected}, got {outside[0].item()}")

    def _bind(self, layout: str, shape: torch.Size) -> bool:
        """Take the sizes that `shape` gives to the names in `layout`, unless they do not fit."""
        try:
            named = self._name_sizes(layout, shape)
        except TypeError:  # symbolic sizes cannot be looked up
            named = _name_sizes(layout, shape)
        if named is None:
            return False
        sizes = self.sizes.copy()
        for name, size in named:
            if sizes.setdefault(name, size) != size:
                return False
        self.sizes = sizes
        return True

    def _describe(self, layout: str) -> str:
        dims = [f"{dim}={self.sizes[dim]}" if dim in self.sizes else dim for dim in layout.split()]
        return f"[{', '.join(dims)}]"
