"""`stack_weights`: the weights of many layers, joined, scaled and cast in one pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from slotfuse.backend import needs_plain_backward, takes_kernel
from slotfuse.ops.arguments import Arguments
from slotfuse.ops.kernel_op import holds_data, kernel_op
from slotfuse.precision import wide_dtype


def stack_weights(
    layers: Sequence[Sequence[Tensor]], scales: Tensor | None, dtype: torch.dtype
) -> Sequence[Tensor]:
    """``(torch.cat(layer) * scale).to(dtype)`` for each layer and its row of `scales`.

    Every layer has the same number of matrices. Those are all ``[R, C]``, and of one dtype.
    `scales` is ``[layers, C]`` or None.
    """
    check, weights = Arguments("stack_weights"), [weight for layer in layers for weight in layer]
    if not weights or any(len(layer) != len(layers[0]) for layer in layers):
        counts = [len(layer) for layer in layers]
        raise ValueError(f"{check.op}: the layers must have equally many matrices, got {counts}")
    check.tensor("weight", weights[0], "R C")
    for weight in weights[1:]:
        check.tensor("weight", weight, "R C", dtypes=(weights[0].dtype,))
    check.sizes["layers"] = len(layers)
    check.optional("scales", scales, "layers C")
    # The compiler fuses the plain form by itself.
    if not torch.compiler.is_compiling() and takes_kernel(check.op, weights[0]):
        return _StackWeights.apply(len(layers), dtype, scales, *weights)
    stacks = [layer[0] if len(layer) == 1 else torch.cat(list(layer)) for layer in layers]
    if scales is not None:
        stacks = [stack * scale for stack, scale in zip(stacks, scales.unbind(), strict=True)]
    return [stack.to(dtype) for stack in stacks]


class _StackWeights(torch.autograd.Function):
    """The derivative of a `kernel_op` cannot take lists."""

    @staticmethod
    def forward(
        ctx: Any, layers: int, dtype: torch.dtype, scales: Tensor | None, *weights: Tensor
    ) -> tuple[Tensor, ...]:
        # Without scales no value is needed, so any number of backward passes can come through.
        ctx.unread = (None, *weights) if scales is None else None
        ctx.save_for_backward(*(() if scales is None else (scales, *weights)))
        return tuple(_forward(list(weights), scales, layers, dtype))

    @staticmethod
    def backward(ctx: Any, *d_stacks: Tensor) -> tuple[Tensor | None, ...]:
        if needs_plain_backward(d_stacks[0]):
            raise RuntimeError(
                "stack_weights: the kernel has no second derivative and takes no batched "
                "gradients; run the forward pass under slotfuse.use_backend('reference')"
            )
        scales, *weights = ctx.unread or ctx.saved_tensors
        d_weights, d_scales = _backward(weights, scales, list(d_stacks))
        return None, None, None if scales is None else d_scales, *d_weights.unbind()


@kernel_op("stack_weights")
def _forward(
    weights: list[Tensor], scales: Tensor | None, layers: int, dtype: torch.dtype
) -> list[Tensor]:
    rows, cols = weights[0].shape
    shape = len(weights) // layers * rows, cols
    stacks = [weights[0].new_empty(shape, dtype=dtype) for _ in range(layers)]
    if holds_data(stacks[0]):
        from slotfuse.triton_kernels import stack_weights as kernels

        kernels.forward(weights, scales, stacks)
    return stacks


@kernel_op("stack_weights_backward")
def _backward(
    weights: list[Tensor], scales: Tensor | None, d_stacks: list[Tensor]
) -> tuple[Tensor, Tensor]:
    first = weights[0]
    d_weights = first.new_empty(len(weights), *first.shape)
    layers = 0 if scales is None else len(d_stacks)
    d_scales = first.new_empty((layers, first.shape[1]), dtype=wide_dtype(first, scales))
    if holds_data(d_weights):
        from slotfuse.triton_kernels import stack_weights as kernels

        kernels.backward(weights, scales, d_stacks, d_weights, d_scales)
    return d_weights, d_scales
