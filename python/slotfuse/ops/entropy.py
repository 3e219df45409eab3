"""`usage_loss`: how unevenly sequences use their slots. It is CDM's entropy loss."""

from typing import Any

import torch
from torch import Tensor

from slotfuse.backend import takes_kernel
from slotfuse.ops.arguments import Arguments
from slotfuse.ops.gates import MAX_SLOTS
from slotfuse.ops.kernel_op import holds_data, kernel_op
from slotfuse.precision import wide_dtype
from slotfuse.reference import entropy as reference


def usage_loss(gates: Tensor, real: Tensor) -> Tensor:
    """Minus the entropy of each sequence's mean gates in each of L layers, ``[B, L]``.

    ::

        usage = the mean of gates over the real tokens
        share = usage / (sum(usage) + 1e-8)
        loss  = sum(share * log(share + 1e-12))

    `gates` is ``[B, T, L, M]`` and `real` ``[B, T]``. Without a real token, the loss is 0.
    """
    check = Arguments("usage_loss")
    check.tensor("gates", gates, "B T L M")
    check.tensor("real", real, "B T", dtypes=(torch.bool,))
    limit = f"the kernel takes at most {MAX_SLOTS} slots" if check["M"] > MAX_SLOTS else None
    if takes_kernel(check.op, gates, limit=limit):
        return _forward(gates, real)
    return reference.usage_loss(gates, real)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs)


def _gradients(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
    gates, real = ctx.saved_tensors
    return _backward(gates, real, d_loss), None


def _fill(out: Tensor, gates: Tensor, real: Tensor, d_loss: Tensor | None) -> Tensor:
    if holds_data(out):
        from slotfuse.triton_kernels import entropy

        entropy.run(gates, real, d_loss, out)
    return out


@kernel_op("usage_loss", save=_save, backward=_gradients)
def _forward(gates: Tensor, real: Tensor) -> Tensor:
    loss = gates.new_empty(gates.shape[0], gates.shape[2], dtype=wide_dtype(gates))
    return _fill(loss, gates, real, None)


@kernel_op("usage_loss_backward")
def _backward(gates: Tensor, real: Tensor, d_loss: Tensor) -> Tensor:
    return _fill(gates.new_empty(gates.shape), gates, real, d_loss)
