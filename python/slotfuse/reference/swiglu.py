"""Reference for `swiglu`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from slotfuse.backend import can_read, needs_plain_backward
from slotfuse.reference.hand_derived import HandDerived
from slotfuse.torch_internals import in_forward_mode


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    active = F.silu(gate)
    if torch.is_grad_enabled() or gate.dtype != up.dtype or in_forward_mode() or not can_read(up):
        return active * up
    return active.mul_(up)  # which spares a CPU an allocation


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
    if not needs_plain_backward(d_out):
        return _packed_gradient(product, width, active, d_out)[0], active.mul_(up)
    opened = gate.sigmoid()
    d_gate = d_out * up * (opened + active * (1 - opened))
    return F.pad(torch.cat([d_gate, d_out * active], -1), (0, padding.shape[-1])), active * up


def _packed_forward(product: Tensor, width: int) -> tuple[Tensor, Tensor]:
    gate, up, _ = unpack(product, width)
    active = F.silu(gate)
    return active * up, active


def _packed_gradient(product: Tensor, width: int, active: Tensor, d_out: Tensor) -> tuple[Tensor]:
    """Each half is written where it belongs, so that nothing has to join them."""
    d_product = product.new_empty(product.shape)
    (gate, up, _), (d_gate, d_up, d_padding) = unpack(product, width), unpack(d_product, width)
    torch.mul(d_out, active, out=d_up)
    torch.mul(d_out, up, out=d_gate)
    torch.ops.aten.silu_backward.grad_input(d_gate, gate, grad_input=d_gate)
    d_padding.zero_()
    return (d_product,)


_PACKED = HandDerived(_on_halves, _packed_forward, _packed_gradient)
