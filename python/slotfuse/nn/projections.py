"""Several linear layers of one input as a single matrix product."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from slotfuse.nn.fusion import is_plain
from slotfuse.ops.stack_weights import stack_weights
from slotfuse.precision import COLUMN_ALIGNMENT, product_dtype
from slotfuse.reuse import linear, reused

Projection = Callable[[Tensor], Sequence[Tensor]]
"""From an input to the outputs of several layers."""


@dataclass  # not frozen: torch 2.11 cannot trace a call to a frozen one
class PackedLinear:
    """Several linear maps of one input as a single matrix product. Made by `pack_layers`."""

    weight: Tensor  # [sum(widths) + padding, in], already in the dtype of the product
    bias: Tensor | None
    widths: list[int]

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        return self.separate(linear(x, self.weight, self.bias))

    def reused(self, saves_memory: bool = False) -> "PackedLinear":
        """The same maps for many calls, which sum the weight's gradient by `slotfuse.reuse`."""
        return PackedLinear(reused(self.weight, saves_memory), self.bias, self.widths)

    def separate(self, product: Tensor) -> Sequence[Tensor]:
        """Each map's output, as a slice of the one product."""
        padding = product.shape[-1] - sum(self.widths)
        if len(self.widths) == 1:  # such as logits, and a result of `split` cannot be edited
            return (product[..., : self.widths[0]] if padding else product,)
        if padding:
            return product.split([*self.widths, padding], -1)[:-1]
        return product.split(self.widths, -1)


def pack_layers(
    weights: Sequence[Sequence[Tensor]],
    biases: Sequence[Sequence[Tensor | None]],
    scale: Tensor | None = None,
) -> list[PackedLinear]:
    """Stack each layer's ``[out, in]`` weights, pad them to an aligned width and cast them.

    This is differentiable. The layers are built alike, and together take the launches of one.
    `scale` broadcasts to ``[layers, sum(out), in]`` and multiplies the stacks. That folds in the
    weight of a norm that precedes the maps.
    """
    first, widths = weights[0][0], [weight.shape[0] for weight in weights[0]]
    padding = -sum(widths) % COLUMN_ALIGNMENT.get(first.device.type, 1)
    if len(widths) == 1 and scale is None and not padding and first.dtype == product_dtype(first):
        as_given = zip(weights, biases, strict=True)
        return [PackedLinear(own[0], bias[0] if bias else None, widths) for own, bias in as_given]
    alike = all((part.shape, part.dtype) == (first.shape, first.dtype) for part in weights[0])
    by_column = scale is None or scale.shape == (len(weights), 1, first.shape[1])
    if alike and by_column and not padding and all(bias is None for bias in biases[0]):
        scales = None if scale is None else scale.squeeze(1)
        stacks = stack_weights(weights, scales, product_dtype(first))
        return [PackedLinear(stack, None, widths) for stack in stacks]

    stacked = stack_layers(weights)
    if scale is not None:
        stacked = stacked * scale
    stacked = stacked.to(product_dtype(stacked))
    if padding:
        stacked = torch.cat([stacked, stacked.new_zeros(len(weights), padding, first.shape[1])], 1)

    packed_biases: Sequence[Tensor | None] = [None] * len(weights)
    if given := [bias for bias in biases[0] if bias is not None]:
        zeros, sizes = given[0].new_zeros(stacked.shape[1]), [*widths, padding]
        parts = [
            [zeros[:n] if b is None else b for b, n in zip([*own, None], sizes, strict=True)]
            for own in biases
        ]
        packed_biases = unstack_layers(stack_layers(parts).to(stacked.dtype))
    layers = zip(unstack_layers(stacked), packed_biases, strict=True)
    return [PackedLinear(weight, bias, widths) for weight, bias in layers]


def stack_layers(layers: Sequence[Sequence[Tensor]]) -> Tensor:
    """``[layers, rows, ...]``, with each layer's tensors end to end, in at most one copy."""
    parts = [part for layer in layers for part in layer]
    return (parts[0] if len(parts) == 1 else torch.cat(parts)).unflatten(0, (len(layers), -1))


def unstack_layers(stacked: Tensor) -> Sequence[Tensor]:
    """``stacked.unbind()``, whose backward pass would copy even a single layer."""
    return [stacked.squeeze(0)] if stacked.shape[0] == 1 else stacked.unbind()


def pack_modules(
    layers: Sequence[Sequence[nn.Linear]], scale: Tensor | None = None
) -> list[PackedLinear]:
    """`pack_layers` for plain modules."""
    weights = [[part.weight for part in layer] for layer in layers]
    return pack_layers(weights, [[part.bias for part in layer] for layer in layers], scale)


def are_alike(blocks: Sequence[nn.Module]) -> bool:
    """Whether the blocks' linear layers can be packed together.

    Frozen weights count as another kind, since the backward pass may not have to reach them.
    """

    def form(layer: nn.Linear) -> tuple[object, ...]:
        weight = layer.weight
        return weight.shape, weight.dtype, weight.device, weight.requires_grad, layer.bias is None

    first, *others = ([form(x) for x in b.modules() if isinstance(x, nn.Linear)] for b in blocks)
    return all(other == first for other in others)


def fuse(*layers: nn.Linear) -> Projection:
    """The `layers` of one input as one padded product, or called in turn unless all are plain.

    The result holds a cast copy of the weights. Make it once per forward pass or generation, and
    call it as often as needed.
    """
    if all(is_plain(layer) for layer in layers):
        return pack_modules([layers])[0]
    return lambda x: [layer(x) for layer in layers]


def uncopied(*layers: nn.Linear) -> Projection:
    """As `fuse`, but in a product for each layer, which suits too few calls to repay a copy."""
    if all(is_plain(layer) for layer in layers):
        return lambda x: [linear(x, layer.weight, layer.bias) for layer in layers]
    return lambda x: [layer(x) for layer in layers]
