"""Fallbacks with a hand-written first derivative, for where autograd's would make more passes.

Such a fallback keeps its plain definition, which serves everything else: the compiler,
`torch.func`, forward mode, second derivatives and batched gradients.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from slotfuse.backend import is_transformed, needs_plain_backward
from slotfuse.torch_internals import bare_apply, in_function_transform, materialized


class HandDerived(NamedTuple):
    """Three functions that each take the same tensors, and then the same options."""

    definition: Callable[..., Tensor]
    # Runs without autograd. It returns the result, and any other tensors that `backward` needs.
    forward: Callable[..., tuple[Any, ...]]
    # Also takes those tensors and the result's gradient. It returns the gradient of each input.
    backward: Callable[..., Sequence[Tensor | None]]

    def apply(self, tensors: Sequence[Tensor | None], *options: Any) -> Tensor:
        if is_transformed():
            return self.definition(*tensors, *options)
        if torch.is_grad_enabled():
            for tensor in tensors:
                if tensor is not None and tensor.requires_grad:
                    return _apply(self, options, *tensors)
        return self.forward(*tensors, *options)[0]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: HandDerived, options: tuple[Any, ...], *tensors: Tensor) -> Tensor:
        result, *kept = op.forward(*tensors, *options)
        ctx.save_for_backward(*tensors, *kept)
        ctx.call = op, options, len(tensors)
        return result

    @staticmethod
    def backward(ctx: Any, d_result: Tensor) -> tuple[Tensor | None, ...]:
        (op, options, count), saved = ctx.call, ctx.saved_tensors
        tensors, kept = saved[:count], saved[count:]
        if can_write_gradients(d_result):
            return None, None, *op.backward(*tensors, *options, *kept, materialized(d_result))
        wanted = ctx.needs_input_grad[2:]
        found = plain_gradients(lambda *x: op.definition(*x, *options), tensors, wanted, d_result)
        return None, None, *found


_apply = bare_apply(_Function)


def can_write_gradients(d_result: Tensor) -> bool:
    """Whether this backward pass may work in place, which `vmap` around it does not allow."""
    return not (needs_plain_backward(d_result) or in_function_transform())


def plain_gradients(
    definition: Callable[..., Tensor],
    inputs: Sequence[Tensor | None],
    wanted: Sequence[bool],
    d_result: Tensor,
) -> tuple[Tensor | None, ...]:
    """In a backward pass, the gradient of each `wanted` input, by running `definition` again."""
    differentiated = torch.is_grad_enabled()
    with torch.enable_grad():
        # Through aliases, or an input's hooks would run once more, and a tied weight would also
        # get what reaches it through another input.
        aliases: Any = [None if x is None else x.view_as(x) for x in inputs]
        leaves = [x for x, needed in zip(aliases, wanted, strict=True) if needed]
        result = definition(*aliases)
        found = iter(torch.autograd.grad(result, leaves, d_result, create_graph=differentiated))
    return tuple(next(found) if needed else None for needed in wanted)
