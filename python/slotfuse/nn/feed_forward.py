"""The gated feed-forward layer (SwiGLU), as a function over projections."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from slotfuse.backend import is_transformed, takes_kernel
from slotfuse.linear_products import input_gradient, linear_output
from slotfuse.nn.fusion import is_plain
from slotfuse.nn.projections import PackedLinear, Projection
from slotfuse.ops.swiglu import packed_swiglu, packed_swiglu_backward, swiglu, swiglu_backward
from slotfuse.precision import product_dtype
from slotfuse.reuse import GradientSum, linear, weight_gradient


@dataclass
class GatedFeedForward:
    """``down(silu(gate(x)) * up(x))``, made from ``fuse(gate, up)`` and ``fuse(down)``."""

    gate_and_up: Projection
    down: Projection

    def __call__(self, x: Tensor) -> Tensor:
        packed, down = self.gate_and_up, self.down
        if not isinstance(packed, PackedLinear):
            return down(swiglu(*packed(x)))[0]
        product = linear(x, packed.weight, packed.bias)
        if isinstance(down, PackedLinear) and down.bias is None and _can_recompute(product):
            return down.separate(_GatedProduct.apply(product, down.weight))[0]
        return down(packed_swiglu(product, packed.widths[0]))[0]


def gated_down(gate: Tensor, up: Tensor, down: nn.Module) -> Tensor:
    """``down(swiglu(gate, up))``. A plain `down` does not keep its input for the backward pass."""
    if is_plain(down) and down.bias is None and _can_recompute(down.weight):  # type: ignore[arg-type]
        weight: Any = down.weight
        if gate.dtype == up.dtype == product_dtype(weight):
            return _GatedPair.apply(gate, up, weight.to(gate.dtype))
    return down(swiglu(gate, up))


def _can_recompute(x: Tensor) -> bool:
    """The compiler decides for itself what to keep, and torch.func refuses the Functions below."""
    return x.requires_grad and not is_transformed()


class _GatedPair(torch.autograd.Function):
    """`_GatedProduct` for a gate and an up projection that lie apart."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        ctx.kernel = takes_kernel("swiglu", gate)
        return linear_output(swiglu(gate, up), weight)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        gate, up, weight = ctx.saved_tensors
        d_activated = input_gradient(d_out, weight)
        d_gate, d_up, activated = swiglu_backward(gate, up, d_activated, kernel=ctx.kernel)
        return d_gate, d_up, weight_gradient(d_out, activated, None)


class _GatedProduct(torch.autograd.Function):
    """``F.linear(packed_swiglu(product), weight)``, which keeps no activation but `product`."""

    @staticmethod
    def forward(ctx: Any, product: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(product, weight)
        activated = packed_swiglu(product, weight.shape[1])
        ctx.weight_sum = GradientSum.of(weight)
        ctx.kernel = takes_kernel("packed_swiglu", product)
        return linear_output(activated, weight)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor | None]:
        product, weight = ctx.saved_tensors
        d_product, activated = packed_swiglu_backward(
            product, weight.shape[1], input_gradient(d_out, weight), kernel=ctx.kernel
        )
        if not ctx.needs_input_grad[1]:
            return d_product, None
        return d_product, weight_gradient(d_out, activated, ctx.weight_sum)
