"""`slot_gates`: from routing logits to what each slot writes and keeps."""

from typing import Any

import torch
from torch import Tensor

from slotfuse.backend import takes_kernel
from slotfuse.ops.arguments import Arguments
from slotfuse.ops.kernel_op import holds_data, kernel_op
from slotfuse.precision import wide_dtype
from slotfuse.reference import gates as reference

MAX_SLOTS = 4096


def slot_gates(route_logits: Tensor, eta_logits: Tensor) -> tuple[Tensor, Tensor]:
    """Gates for `gated_slot_attention`, accurate even where one slot takes the whole write.

    ::

        write    = softmax(route_logits) * sigmoid(eta_logits)
        log_keep = log(1 - write)

    Args:
        route_logits: ``[..., M]``, which slot a token goes to.
        eta_logits: ``[..., 1]``, how strongly it is written.

    Returns:
        ``write`` and ``log_keep``, both ``[..., M]`` in float32 or wider. ``1 - write`` is floored
        at 2^-30 (2^-60 in float64).
    """
    check = Arguments("slot_gates")
    check.tensor("route_logits", route_logits, "... M")
    check.tensor("eta_logits", eta_logits, "... 1")
    check.at_least(1, "M")

    limit = f"the kernel takes at most {MAX_SLOTS} slots" if check["M"] > MAX_SLOTS else None
    if takes_kernel("slot_gates", route_logits, limit=limit):
        return _forward(route_logits, eta_logits)
    return reference.slot_gates(route_logits, eta_logits)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs)


def _gradients(ctx: Any, d_write: Tensor | None, d_log_keep: Tensor | None) -> tuple[Tensor, ...]:
    route_logits, eta_logits = ctx.saved_tensors
    return _backward(route_logits, eta_logits, d_write, d_log_keep)


@kernel_op("slot_gates", save=_save, backward=_gradients)
def _forward(route_logits: Tensor, eta_logits: Tensor) -> tuple[Tensor, Tensor]:
    write = route_logits.new_empty(route_logits.shape, dtype=wide_dtype(route_logits, eta_logits))
    log_keep = torch.empty_like(write)
    if holds_data(write):
        from slotfuse.triton_kernels import gates

        gates.forward(route_logits, eta_logits, write, log_keep)
    return write, log_keep


@kernel_op("slot_gates_backward")
def _backward(
    route_logits: Tensor, eta_logits: Tensor, d_write: Tensor | None, d_log_keep: Tensor | None
) -> tuple[Tensor, Tensor]:
    d_route = route_logits.new_empty(route_logits.shape)
    d_eta = eta_logits.new_empty(eta_logits.shape)
    if holds_data(d_route):
        from slotfuse.triton_kernels import gates

        gates.backward(route_logits, eta_logits, d_write, d_log_keep, d_route, d_eta)
    return d_route, d_eta
