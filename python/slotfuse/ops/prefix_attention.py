"""`prefix_attention`: rotary self-attention of some tokens behind the keys of earlier ones."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from slotfuse.backend import takes_kernel
from slotfuse.ops.arguments import INTEGERS, Arguments
from slotfuse.ops.kernel_op import holds_data, kernel_op
from slotfuse.precision import wide_dtype
from slotfuse.reference import prefix_attention as reference
from slotfuse.reuse import GradientSum

MAX_HEAD_SIZE = 128


def prefix_attention(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    lengths: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Attention of T tokens over a prefix and themselves, reading both where they lie.

    With ``q, k, v = qkv.unbind(2)``, and ``[a; b]`` for one row of tokens after another::

        out = softmax(rope(q) [keys[:length]; rope(k)]^T / sqrt(D)) [values[:length]; v]

    Args:
        qkv: ``[B, T, 3, H, D]``, with D even.
        cos, sin: ``[T, D/2]`` or ``[B, T, D/2]``, each token's phases. They get no gradient.
        keys, values: ``[B, P, H, D]``, the prefix. Its keys are rotated already.
        lengths: ``[]`` or ``[B]``, how much of the prefix each row has, clamped to ``0 .. P``. The
            rest is never read, and costs nothing. By default all of it is used.
        mask: ``[T, P + T]`` or ``[B, T, P + T]``, true where a token may see a key. A token that
            sees none gives zeros.

    Returns:
        ``[B, T, H, D]`` in the dtype that `qkv`, `keys` and `values` share.
    """
    check = Arguments("prefix_attention")
    check.tensor("qkv", qkv, "B T 3 H D")
    check.at_least(2, "D")
    if check["D"] % 2:
        raise ValueError(f"{check.op}: the head size D must be even, got {check['D']}")
    check.tensor("keys", keys, "B P H D", dtypes=(qkv.dtype,))
    check.tensor("values", values, "B P H D", dtypes=(qkv.dtype,))
    check.sizes |= {"D/2": check["D"] // 2, "P+T": check["P"] + check["T"]}
    check.tensor("cos", cos, "T D/2", "B T D/2")
    check.tensor("sin", sin, "T D/2", "B T D/2")
    check.optional("lengths", lengths, "", "B", dtypes=INTEGERS)
    check.optional("mask", mask, "T P+T", "B T P+T", dtypes=(torch.bool,))

    batch = check["B"]
    cos, sin = (phases.detach().expand(batch, -1, -1) for phases in (cos, sin))
    lengths = None if lengths is None else lengths.expand(batch)
    mask = None if mask is None else mask.expand(batch, -1, -1)
    too_wide = check["D"] > MAX_HEAD_SIZE
    limit = f"the kernel takes head sizes up to {MAX_HEAD_SIZE}" if too_wide else None
    if takes_kernel(check.op, qkv, limit=limit):
        return _forward(qkv, cos, sin, keys, values, lengths, mask)[0]
    return reference.prefix_attention(qkv, cos, sin, keys, values, lengths, mask)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, _, _, keys, values, _, _ = inputs
    ctx.sums = GradientSum.of(keys), GradientSum.of(values)
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*inputs, *output)


def _gradients(ctx: Any, d_out: Tensor, d_log_sums: None) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    _, _, _, keys, values, *_ = saved
    returned: Sequence[Tensor | None] = [None, None]
    d_prefix = returned
    if any(ctx.needs_input_grad[3:5]) and not any(ctx.sums) and holds_data(keys):
        d_prefix = returned = keys.new_zeros(2, *keys.shape).unbind()  # in one launch
    elif any(ctx.needs_input_grad[3:5]):
        pairs = zip((keys, values), ctx.sums, strict=True)
        d_prefix = [x.new_zeros(x.shape) if sum_ is None else sum_.total(x) for x, sum_ in pairs]
        returned = [d if sum_ is None else None for d, sum_ in zip(d_prefix, ctx.sums, strict=True)]
    arguments: tuple[Any, ...] = *saved, d_out, *d_prefix
    return _backward(*arguments), None, None, *returned, None, None


@kernel_op("prefix_attention", save=_save, backward=_gradients)
def _forward(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    keys: Tensor,
    values: Tensor,
    lengths: Tensor | None,
    mask: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The result, and the logarithm of each softmax's denominator."""
    batch, tokens, _, heads, size = qkv.shape
    out = qkv.new_empty(batch, tokens, heads, size)
    log_sums = qkv.new_empty((batch, heads, tokens), dtype=wide_dtype(qkv))
    if holds_data(out):
        from slotfuse.triton_kernels import prefix_attention as kernels

        kernels.forward((qkv, cos, sin, keys, values, lengths, mask), out, log_sums)
    return out, log_sums


@kernel_op("prefix_attention_backward", changes=("d_keys", "d_values"))
def _backward(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    keys: Tensor,
    values: Tensor,
    lengths: Tensor | None,
    mask: Tensor | None,
    out: Tensor,
    log_sums: Tensor,
    d_out: Tensor,
    d_keys: Tensor | None,
    d_values: Tensor | None,
) -> Tensor:
    d_qkv = qkv.new_empty(qkv.shape)
    if holds_data(d_qkv):
        from slotfuse.triton_kernels import prefix_attention as kernels

        inputs = qkv, cos, sin, keys, values, lengths, mask
        kernels.backward(inputs, out, log_sums, d_out, d_qkv, d_keys, d_values)
    return d_qkv
