"""Packed weights that separate calls share for just as long as autocast would share its casts.

Autocast casts a parameter once, and keeps that copy until its outermost region ends or
``torch.clear_autocast_cache()`` is called. A packed copy that is made at the same moment and lives
as long holds the same values. So it is never staler than what calling the layers would use.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from slotfuse.backend import is_transformed, takes_kernel
from slotfuse.nn.projections import PackedLinear, pack_modules
from slotfuse.precision import product_dtype
from slotfuse.torch_internals import running_checkpoint


class AutocastCache:
    """The copies of one autocast region. Get it from `of`, anew for every call."""

    def __init__(self, copies: dict[Any, Any]) -> None:
        self._copies = copies

    @staticmethod
    def of(weight: Tensor) -> "AutocastCache | None":
        """The running region's cache, if gradients are recorded for kernels beside `weight`."""
        if (
            is_transformed()
            or not torch.is_grad_enabled()
            or product_dtype(weight) == weight.dtype
            or running_checkpoint() is not None  # its two runs must save the same tensors
            or not takes_kernel("stack_weights", weight)
        ):
            return None
        # Autocast keeps its cast of the marker, and with it that cast's node and all that it holds.
        marker = _marker(weight.device)
        product = torch.mm(marker, marker).grad_fn
        cast = product and product.next_functions[0][0]
        return None if cast is None else AutocastCache(cast.metadata)  # type: ignore[arg-type]

    def packed(self, layers: list[nn.Linear], saves_memory: bool) -> PackedLinear | None:
        """Plain `layers` as one `reused` product, or None if autocast would cast them each time."""
        tensors = [x for layer in layers for x in (layer.weight, layer.bias) if x is not None]
        if not all(map(_is_cast_once, tensors)):
            return None
        # The copy's graph holds the tensors, so no others can get their ids.
        key = *map(id, tensors), product_dtype(tensors[0]), saves_memory
        if key not in self._copies:
            self._copies[key] = pack_modules([layers])[0].reused(saves_memory)
        return self._copies[key]


def _is_cast_once(x: Tensor) -> bool:
    """Autocast keeps the casts of leaves that are not views, and a parameter is such a leaf."""
    return isinstance(x, nn.Parameter) and x.requires_grad and x.dtype == torch.float32


@cache
def _marker(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, 0, dtype=torch.float32, device=device, requires_grad=True)
