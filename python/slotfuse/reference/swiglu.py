"""Reference for `swiglu`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from slotfuse.backend import can_read, is_transformed
from slotfuse.reference.hand_derived import HandDerived, can_write_gradients

# From this size on, taking the activation again in the backward pass is faster than keeping it.
_LARGE = 2**20


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    if gate.dtype != up.dtype or is_transformed():
        return _definition(gate, up)
    if not torch.is_grad_enabled():
        return _forward(gate, up)[0]
    return _PAIR.apply((gate, up)) if gate.numel() >= _LARGE else _definition(gate, up)


def packed_swiglu(product: Tensor, width: int) -> Tensor:
    if product.requires_grad and torch.is_grad_enabled():
        return _PACKED.apply((product,), width)
    return _on_halves(product, width)


def _on_halves(product: Tensor, width: int) -> Tensor:
    gate, up, _ = unpack(product, width)
    return swiglu(gate, up)


def unpack(product: Tensor, width: int) -> tuple[Tensor, ...]:
    """The gate, the up projection and the padding, as views."""
    return product.split_with_sizes([width, width, product.shape[-1] - 2 * width], -1)


def packed_backward(product: Tensor, width: int, d_out: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient of the packed product, and the forward's result."""
    gate, up, padding = unpack(product, width)
    active = F.silu(gate)
    if can_write_gradients(d_out):
        return _packed_gradient(product, width, active, d_out)[0], active.mul_(up)
    opened = gate.sigmoid()
    d_gate = d_out * up * (opened + active * (1 - opened))
    return F.pad(torch.cat([d_gate, d_out * active], -1), (0, padding.shape[-1])), active * up


def _definition(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def _forward(gate: Tensor, up: Tensor) -> tuple[Tensor]:
    return (F.silu(gate).mul_(up) if can_read(up) else _definition(gate, up),)


def _gradients(gate: Tensor, up: Tensor, d_out: Tensor) -> tuple[Tensor, Tensor]:
    return _through_silu(gate, d_out * up), F.silu(gate).mul_(d_out)


def _through_silu(gate: Tensor, d_active: Tensor) -> Tensor:
    """Turn `d_active` into the gradient of `gate`, in place."""
    return torch.ops.aten.silu_backward.grad_input(d_active, gate, grad_input=d_active)


def _packed_forward(product: Tensor, width: int) -> tuple[Tensor, Tensor]:
    gate, up, _ = unpack(product, width)
    active = F.silu(gate)
    return active * up, active


def _packed_gradient(product: Tensor, width: int, active: Tensor, d_out: Tensor) -> tuple[Tensor]:
    """Each half is written where it belongs, so that nothing has to join them."""
    d_product = product.new_empty(product.shape)
    (gate, up, _), (d_gate, d_up, d_padding) = unpack(product, width), unpack(d_product, width)
    torch.mul(d_out, active, out=d_up)
    _through_silu(gate, torch.mul(d_out, up, out=d_gate))
    d_padding.zero_()
    return (d_product,)


_PAIR = HandDerived(_definition, _forward, _gradients)
_PACKED = HandDerived(_on_halves, _packed_forward, _packed_gradient)
