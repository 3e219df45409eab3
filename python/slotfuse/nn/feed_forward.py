"""The gated feed-forward layer (SwiGLU), as a function over projections."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from slotfuse.backend import takes_kernel
from slotfuse.nn.projections import PackedLinear, Projection
from slotfuse.ops.swiglu import packed_swiglu, packed_swiglu_backward, swiglu
from slotfuse.reuse import GradientSum, linear, weight_gradient
from slotfuse.torch_internals import in_forward_mode, in_function_transform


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
        # The compiler decides for itself what to keep, and torch.func refuses this Function.
        if (
            isinstance(down, PackedLinear)
            and down.bias is None
            and product.requires_grad
            and not torch.compiler.is_compiling()
            and not (in_function_transform() or in_forward_mode())
        ):
            return down.separate(_GatedProduct.apply(product, down.weight))[0]
        return down(packed_swiglu(product, packed.widths[0]))[0]


class _GatedProduct(torch.autograd.Function):
    """``F.linear(packed_swiglu(product), weight)``, which keeps no activation but `product`."""

    @staticmethod
    def forward(ctx: Any, product: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(product, weight)
        activated = packed_swiglu(product, weight.shape[1])
        ctx.weight_sum = GradientSum.of(weight)
        ctx.kernel = takes_kernel("packed_swiglu", product)
        return F.linear(activated, weight)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor | None]:
        product, weight = ctx.saved_tensors
        d_product, activated = packed_swiglu_backward(
            product, weight.shape[1], d_out @ weight, kernel=ctx.kernel
        )
        if not ctx.needs_input_grad[1]:
            return d_product, None
        return d_product, weight_gradient(d_out, activated, ctx.weight_sum)
