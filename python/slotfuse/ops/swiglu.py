"""`swiglu`: the activation of a gated feed-forward layer."""

from typing import Any

import torch
from torch import Tensor

from slotfuse.backend import needs_plain_backward, takes_kernel
from slotfuse.ops.arguments import Arguments
from slotfuse.ops.kernel_op import holds_data, kernel_op
from slotfuse.reference import swiglu as reference


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """``silu(gate) * up``, for two tensors ``[..., D]`` with any strides.

    The kernel keeps only its inputs for the backward pass. If they are the halves of one tensor,
    `packed_swiglu` also spares autograd the joining of their gradients.
    """
    check = Arguments("swiglu")
    check.tensor("gate", gate, "... D")
    check.tensor("up", up, "... D")
    if takes_kernel("swiglu", gate):
        return _forward(gate, up)
    return reference.swiglu(gate, up)


def packed_swiglu(product: Tensor, width: int | None = None) -> Tensor:
    """`swiglu` of the two halves of one matrix product, whose gradient is written in one piece.

    Args:
        product: ``[..., 2 * width + padding]``: the gate, the up projection, then any padding.
            The padding is not read, and its gradient is 0.
        width: that of the gate and of the result. The default is half of the product's.
    """
    check = Arguments("packed_swiglu")
    check.tensor("product", product, "... P")
    check.at_least(2, "P")
    if width is None:
        if check["P"] % 2:
            raise ValueError(
                f"packed_swiglu: without width, product must have an even number of columns, "
                f"got {check['P']}"
            )
        width = check["P"] // 2
    if not isinstance(width, (int, torch.SymInt)):
        raise TypeError(f"packed_swiglu: width must be an int, got {type(width).__name__}")
    if not 1 <= width <= check["P"] // 2:
        raise ValueError(f"packed_swiglu: width must be from 1 to {check['P'] // 2}, got {width}")
    if takes_kernel("packed_swiglu", product):
        return _packed_forward(product, width)
    return reference.packed_swiglu(product, width)


def packed_swiglu_backward(
    product: Tensor, width: int, d_out: Tensor, *, kernel: bool
) -> tuple[Tensor, Tensor]:
    """The gradient of `product`, and the result of `packed_swiglu` again, from one pass.

    This serves a hand-written backward pass, which then need not keep that result. `kernel` is what
    `takes_kernel` said in its forward pass. Under ``create_graph=True`` both are differentiable.
    """
    if kernel and not needs_plain_backward(d_out):
        return _packed_backward(product, width, d_out, True)
    return reference.packed_backward(product, width, d_out)


def swiglu_backward(
    gate: Tensor, up: Tensor, d_out: Tensor, *, kernel: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """As `packed_swiglu_backward`: the gradients of `gate` and `up`, and the result of `swiglu`."""
    if kernel and not needs_plain_backward(d_out):
        return _backward(gate, up, d_out, True)
    d_product, out = reference.packed_backward(torch.cat([gate, up], -1), gate.shape[-1], d_out)
    d_gate, d_up = d_product.chunk(2, -1)
    return d_gate, d_up, out


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs)


def _gradients(ctx: Any, d_out: Tensor) -> tuple[Tensor, ...]:
    gate, up = ctx.saved_tensors
    return _backward(gate, up, d_out, False)[:2]


@kernel_op("swiglu", save=_save, backward=_gradients)
def _forward(gate: Tensor, up: Tensor) -> Tensor:
    out = gate.new_empty(gate.shape, dtype=torch.promote_types(gate.dtype, up.dtype))
    if holds_data(out):
        from slotfuse.triton_kernels import swiglu as kernels

        kernels.forward(gate, up, out)
    return out


@kernel_op("swiglu_backward")
def _backward(
    gate: Tensor, up: Tensor, d_out: Tensor, with_out: bool
) -> tuple[Tensor, Tensor, Tensor]:
    d_gate, d_up = gate.new_empty(gate.shape), up.new_empty(up.shape)
    out = gate.new_empty(d_out.shape if with_out else (0,))
    if holds_data(d_gate):
        from slotfuse.triton_kernels import swiglu as kernels

        kernels.backward(gate, up, d_out, d_gate, d_up, None, out if with_out else None)
    return d_gate, d_up, out


def _save_packed(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.width = inputs[1]


def _packed_gradients(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    return _packed_backward(ctx.saved_tensors[0], ctx.width, d_out, False)[0], None


@kernel_op("packed_swiglu", save=_save_packed, backward=_packed_gradients)
def _packed_forward(product: Tensor, width: int) -> Tensor:
    out = product.new_empty(*product.shape[:-1], width)
    if holds_data(out):
        from slotfuse.triton_kernels import swiglu as kernels

        gate, up, _ = reference.unpack(product, width)
        kernels.forward(gate, up, out)
    return out


@kernel_op("packed_swiglu_backward")
def _packed_backward(
    product: Tensor, width: int, d_out: Tensor, with_out: bool
) -> tuple[Tensor, Tensor]:
    d_product = product.new_empty(product.shape)
    out = product.new_empty(d_out.shape if with_out else (0,))
    if holds_data(d_product):
        from slotfuse.triton_kernels import swiglu as kernels

        gate, up, _ = reference.unpack(product, width)
        d_gate, d_up, d_padding = reference.unpack(d_product, width)
        kernels.backward(gate, up, d_out, d_gate, d_up, d_padding, out if with_out else None)
    return d_product, out
