"""The gated feed-forward layer (SwiGLU), as a function over projections."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from slotfuse.nn.projections import PackedLinear, Projection
from slotfuse.torch_internals import in_forward_mode, in_function_transform


@dataclass
class GatedFeedForward:
    """``down(silu(gate(x)) * up(x))``, made from ``fuse(gate, up)`` and ``fuse(down)``."""

    gate_and_up: Projection
    down: Projection

    def __call__(self, x: Tensor) -> Tensor:
        gate, up = self.gate_and_up(x)
        down = self.down
        # The compiler decides for itself what to keep, and torch.func refuses this Function.
        if (
            isinstance(down, PackedLinear)
            and down.bias is None
            and gate.requires_grad
            and not torch.compiler.is_compiling()
            and not (in_function_transform() or in_forward_mode())
        ):
            return down.separate(_GatedProduct.apply(gate, up, down.weight))[0]
        return down(F.silu(gate) * up)[0]


class _GatedProduct(torch.autograd.Function):
    """Keeps `gate` and `up` and recomputes the rest, which halves the layer's saved activations."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        return F.linear(F.silu(gate).mul_(up), weight)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        gate, up, weight = ctx.saved_tensors
        active, d_product = F.silu(gate), d_out @ weight
        d_weight = None
        if ctx.needs_input_grad[2]:
            product = (active * up).to(d_out.dtype)
            d_weight = d_out.flatten(0, -2).T @ product.flatten(0, -2)
        d_active = (d_product * up).to(gate.dtype)
        return torch.ops.aten.silu_backward(d_active, gate), d_product * active, d_weight
