"""Reference for `swiglu`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from slotfuse.backend import can_read
from slotfuse.torch_internals import in_forward_mode, is_batched_gradient


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    active = F.silu(gate)
    return active.mul_(up) if gate.dtype == up.dtype and _may_overwrite(up) else active * up


def unpack(product: Tensor, width: int) -> tuple[Tensor, ...]:
    """The gate, the up projection and the padding, as views."""
    return product.split([width, width, product.shape[-1] - 2 * width], -1)


def packed_backward(product: Tensor, width: int, d_out: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient of the packed product, and the forward's result."""
    gate, up, padding = unpack(product, width)
    active = F.silu(gate)
    if not _may_overwrite(d_out) or is_batched_gradient(d_out):
        opened = gate.sigmoid()
        d_gate = d_out * up * (opened + active * (1 - opened))
        return F.pad(torch.cat([d_gate, d_out * active], -1), (0, padding.shape[-1])), active * up

    d_product = product.new_empty(product.shape)
    d_gate, d_up, d_padding = unpack(d_product, width)
    torch.mul(d_out, active, out=d_up)
    torch.ops.aten.silu_backward(torch.mul(d_out, up, out=d_gate), gate, grad_input=d_gate)
    d_padding.zero_()
    return d_product, active.mul_(up)


def _may_overwrite(tensor: Tensor) -> bool:
    """Whether intermediate results can be reused, which spares a CPU their allocation."""
    return not torch.is_grad_enabled() and can_read(tensor) and not in_forward_mode()
