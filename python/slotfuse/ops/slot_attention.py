"""`slot_attention`: each token attends to its own slots."""

import math
from typing import Any

import torch
from torch import Tensor

from slotfuse.backend import takes_kernel
from slotfuse.ops.arguments import Arguments
from slotfuse.ops.kernel_op import holds_data, kernel_op
from slotfuse.precision import wide_dtype
from slotfuse.reference import slot_attention as reference

MAX_SLOTS = 128
MAX_HEADS_PER_GROUP = 64


def slot_attention(q: Tensor, k: Tensor, v: Tensor, *, scale: float | None = None) -> Tensor:
    """Attention of one query per head over M slots, with grouped heads.

    ::

        out[h] = sum over m of softmax(scale * q[h] . k[:, g])[m] * v[m, g],  g = h // (H / G)

    Args:
        q: ``[..., H, Dk]``.
        k: ``[..., M, G, Dk]``, where G divides H.
        v: ``[..., M, G, Dv]``.
        scale: ``Dk ** -0.5`` by default.

    Returns:
        ``[..., H, Dv]`` in the dtype that q, k and v share.
    """
    check = Arguments("slot_attention")
    check.tensor("q", q, "... H Dk")
    check.tensor("k", k, "... M G Dk", dtypes=(q.dtype,))
    check.tensor("v", v, "... M G Dv", dtypes=(q.dtype,))
    scale = check_heads(check, scale)

    limit = slot_limit(check, wide_dtype(q))
    if check["H"] > MAX_HEADS_PER_GROUP * check["G"]:
        limit = f"the kernel takes at most {MAX_HEADS_PER_GROUP} query heads per key/value head"
    if takes_kernel("slot_attention", q, limit=limit):
        return _forward(q, k, v, scale)
    return reference.slot_attention(q, k, v, scale)


def check_heads(check: Arguments, scale: float | None) -> float:
    """Check the sizes of an attention over slots, and return the scale of its logits."""
    check.at_least(1, "H", "G", "M", "Dk", "Dv")
    if check["H"] % check["G"]:
        raise ValueError(
            f"{check.op}: the heads of q must be a multiple of those of k, "
            f"got H = {check['H']} and G = {check['G']}"
        )
    if isinstance(scale, Tensor):
        raise TypeError(f"{check.op}: scale must be a number, got a tensor; multiply q by it")
    return 1 / math.sqrt(check["Dk"]) if scale is None else float(scale)


def slot_limit(check: Arguments, wide: torch.dtype) -> str | None:
    most = MAX_SLOTS // 2 if wide == torch.float64 else MAX_SLOTS  # what shared memory holds
    return f"the kernel takes at most {most} slots in {wide}" if check["M"] > most else None


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(*tensors)


def _gradients(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    q, k, v = ctx.saved_tensors
    return *_backward(q, k, v, d_out, ctx.scale), None


@kernel_op("slot_attention", save=_save, backward=_gradients)
def _forward(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    out = q.new_empty(*q.shape[:-1], v.shape[-1])
    if holds_data(out):
        from slotfuse.triton_kernels import slot_attention

        slot_attention.forward(q, k, v, out, scale)
    return out


@kernel_op("slot_attention_backward")
def _backward(
    q: Tensor, k: Tensor, v: Tensor, d_out: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
    if holds_data(dq):
        from slotfuse.triton_kernels import slot_attention

        slot_attention.backward(q, k, v, d_out, dq, dk, dv, scale)
    return dq, dk, dv
