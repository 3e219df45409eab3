"""Several linear layers of one input as a single matrix product."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slotfuse.nn.fusion import is_plain
from slotfuse.precision import COLUMN_ALIGNMENT, product_dtype

Projection = Callable[[Tensor], Sequence[Tensor]]
"""From an input to the outputs of several layers."""


@dataclass  # not frozen: torch 2.11 cannot trace a call to a frozen one
class PackedLinear:
    """Several linear maps of one input as a single matrix product. Made by `pack`."""

    weight: Tensor  # [sum(widths) + padding, in], already in the dtype of the product
    bias: Tensor | None
    widths: list[int]

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        return self.separate(F.linear(x, self.weight, self.bias))

    def separate(self, product: Tensor) -> Sequence[Tensor]:
        """Each map's output, as a slice of the one product."""
        padding = product.shape[-1] - sum(self.widths)
        if len(self.widths) == 1:  # such as logits, and a result of `split` cannot be edited
            return (product[..., : self.widths[0]] if padding else product,)
        if padding:
            return product.split([*self.widths, padding], -1)[:-1]
        return product.split(self.widths, -1)


def pack(
    weights: Sequence[Tensor], biases: Sequence[Tensor | None] = (), scale: Tensor | None = None
) -> PackedLinear:
    """Stack ``[out, in]`` weights, pad them to an aligned width and cast them, differentiably.

    `scale`, ``[in]`` or ``[sum(out), in]``, multiplies the stack. That folds in the weight of a
    norm that precedes the maps.
    """
    widths = [weight.shape[0] for weight in weights]
    stacked = weights[0] if len(weights) == 1 else torch.cat(list(weights))
    if scale is not None:
        stacked = stacked * scale
    stacked = stacked.to(product_dtype(stacked))
    padding = -sum(widths) % COLUMN_ALIGNMENT.get(stacked.device.type, 1)
    if padding:
        stacked = F.pad(stacked, (0, 0, 0, padding))

    given = [bias for bias in biases if bias is not None]
    if not given:
        return PackedLinear(stacked, None, widths)
    zeros = given[0].new_zeros(stacked.shape[0])
    parts = [zeros[:n] if bias is None else bias for bias, n in zip(biases, widths, strict=True)]
    return PackedLinear(stacked, torch.cat([*parts, zeros[:padding]]).to(stacked.dtype), widths)


def fuse(*layers: nn.Linear) -> Projection:
    """The `layers` of one input as one padded product, or called in turn unless all are plain.

    The result holds a cast copy of the weights. Make it once per forward pass or generation, and
    call it as often as needed.
    """
    if all(is_plain(layer) for layer in layers):
        return pack([layer.weight for layer in layers], [layer.bias for layer in layers])
    return lambda x: [layer(x) for layer in layers]
