"""`rope` and `rms_norm_rope`: rotary position embedding of queries and keys."""

from typing import Any

import torch
from torch import Tensor

from slotfuse.backend import takes_kernel
from slotfuse.ops.arguments import INTEGERS, Arguments
from slotfuse.ops.kernel_op import holds_data, kernel_op
from slotfuse.ops.norm import checked_eps
from slotfuse.precision import wide_dtype
from slotfuse.reference import rope as reference

MAX_HEAD_SIZE = 4096


def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    positions: Tensor | None = None,
    interleaved: bool = False,
    rotary_dim: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Rotate each head of `q` and `k` by its token's position. With ``a, b`` its two halves::

        a' = a cos - b sin
        b' = b cos + a sin

    Args:
        q: ``[B, T, H, D]``, with D even. Slices of a packed projection are read in place.
        k: ``[B, T, G, D]``.
        cos, sin: ``[P, R/2]``, a row for each position. They get no gradient.
        positions: ``[T]``, ``[1, T]`` or ``[B, T]``, by default ``0 .. T-1``. One outside
            ``0 .. P-1`` raises on a CPU. On a GPU or under compilation, what it rotates is NaN.
        interleaved: whether ``a`` and ``b`` are the even and the odd features instead.
        rotary_dim: R, an even number that is D by default. The features from R on pass through,
            and ``a`` and ``b`` are taken from those before.
    """
    check = Arguments("rope")
    _check(check, q, k, cos, sin, positions, interleaved, rotary_dim)
    if takes_kernel(check.op, q, limit=_limit(check)):
        return _rotate(q, k, cos.detach(), sin.detach(), positions, interleaved, False)
    return reference.rope(q, k, cos, sin, positions, interleaved)


def rms_norm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    *,
    positions: Tensor | None = None,
    eps: float | None = None,
    interleaved: bool = False,
    rotary_dim: int | None = None,
) -> tuple[Tensor, Tensor]:
    """`rms_norm` of each head, then `rope`, with no rounding in between.

    `q_weight` and `k_weight` are ``[D]`` or None. The other arguments are those of the two ops.
    """
    check = Arguments("rms_norm_rope")
    _check(check, q, k, cos, sin, positions, interleaved, rotary_dim)
    check.optional("q_weight", q_weight, "D")
    check.optional("k_weight", k_weight, "D")
    eps = checked_eps(check.op, eps, q, k)
    if takes_kernel(check.op, q, limit=_limit(check)):
        cos, sin = cos.detach(), sin.detach()
        return _norm_forward(q, k, q_weight, k_weight, cos, sin, positions, interleaved, eps)
    return reference.rms_norm_rope(q, k, q_weight, k_weight, cos, sin, positions, interleaved, eps)


def _check(
    check: Arguments,
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    interleaved: bool,
    rotary_dim: int | None,
) -> None:
    check.tensor("q", q, "B T H D")
    check.tensor("k", k, "B T G D")
    check.at_least(2, "D")
    if check["D"] % 2:
        raise ValueError(f"{check.op}: the head size D must be even, got {check['D']}")
    if not isinstance(interleaved, bool):
        raise TypeError(f"{check.op}: interleaved must be True or False, got {interleaved!r}")
    pairs, rotated = ("D/2", check["D"]) if rotary_dim is None else ("rotary_dim/2", rotary_dim)
    if rotary_dim is not None and not (
        isinstance(rotated, (int, torch.SymInt)) and 2 <= rotated <= check["D"] and rotated % 2 == 0
    ):
        raise ValueError(
            f"{check.op}: rotary_dim must be an even int from 2 to D={check['D']}, got {rotated!r}"
        )
    check.sizes[pairs] = rotated // 2
    check.tensor("cos", cos, f"P {pairs}")
    check.tensor("sin", sin, f"P {pairs}")
    check.optional("positions", positions, "T", "B T", "1 T", dtypes=INTEGERS)
    if positions is not None:
        check.at_least(1, "P")
        check.within("positions", positions, 0, check["P"] - 1)
    elif check["P"] < check["T"]:
        raise ValueError(
            f"{check.op}: cos and sin must have a row for each of the T={check['T']} tokens, "
            f"got {check['P']}"
        )


def _limit(check: Arguments) -> str | None:
    if check["D"] > MAX_HEAD_SIZE:
        return f"the kernel takes head sizes up to {MAX_HEAD_SIZE}"
    return None


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _, _, cos, sin, positions, ctx.interleaved, _ = inputs
    ctx.save_for_backward(cos, sin, positions)


def _gradients(ctx: Any, d_q: Tensor | None, d_k: Tensor | None) -> tuple[Tensor | None, ...]:
    """The transpose of a rotation is the rotation back."""
    cos, sin, positions = ctx.saved_tensors
    q_back, k_back = _rotate(*_both(d_q, d_k), cos, sin, positions, ctx.interleaved, True)
    return None if d_q is None else q_back, None if d_k is None else k_back, *[None] * 5


def _norm_save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    *tensors, interleaved, eps = inputs
    ctx.options = interleaved, eps
    ctx.save_for_backward(*tensors)


def _norm_gradients(
    ctx: Any, d_q_out: Tensor | None, d_k_out: Tensor | None
) -> tuple[Tensor | None, ...]:
    q, k, q_weight, k_weight, cos, sin, positions = ctx.saved_tensors
    d_q, d_k, d_weights = _norm_backward(
        q, k, *_both(d_q_out, d_k_out), q_weight, k_weight, cos, sin, positions, *ctx.options
    )
    d_q_weight, d_k_weight = d_weights.unbind()
    return (
        None if d_q_out is None else d_q,
        None if d_k_out is None else d_k,
        None if d_q_out is None or q_weight is None else d_q_weight,
        None if d_k_out is None or k_weight is None else d_k_weight,
        *[None] * 5,
    )


def _both(d_q: Tensor | None, d_k: Tensor | None) -> tuple[Tensor, Tensor]:
    """The two gradients, with a tensor of no heads in place of an unused one."""
    if d_q is not None and d_k is not None:
        return d_q, d_k
    empty = next(gradient for gradient in (d_q, d_k) if gradient is not None)[:, :, :0]
    return empty if d_q is None else d_q, empty if d_k is None else d_k


@kernel_op("rope", save=_save, backward=_gradients)
def _rotate(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    interleaved: bool,
    inverse: bool,
) -> tuple[Tensor, Tensor]:
    q_out, k_out = q.new_empty(q.shape), k.new_empty(k.shape)
    if holds_data(q_out):
        from slotfuse.triton_kernels import rope

        rope.forward(
            q, k, None, None, cos, sin, positions, interleaved, None, inverse, q_out, k_out
        )
    return q_out, k_out


@kernel_op("rms_norm_rope", save=_norm_save, backward=_norm_gradients)
def _norm_forward(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    interleaved: bool,
    eps: float,
) -> tuple[Tensor, Tensor]:
    q_out, k_out = q.new_empty(q.shape), k.new_empty(k.shape)
    if holds_data(q_out):
        from slotfuse.triton_kernels import rope

        rope.forward(
            q, k, q_weight, k_weight, cos, sin, positions, interleaved, eps, False, q_out, k_out
        )
    return q_out, k_out


@kernel_op("rms_norm_rope_backward")
def _norm_backward(
    q: Tensor,
    k: Tensor,
    d_q_out: Tensor,
    d_k_out: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    interleaved: bool,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `q` and `k`, and those of the two weights as the rows of one tensor."""
    d_q, d_k = q.new_empty(d_q_out.shape), k.new_empty(d_k_out.shape)
    dtypes = {weight.dtype for weight in (q_weight, k_weight) if weight is not None}
    dtype: torch.dtype = dtypes.pop() if len(dtypes) == 1 else wide_dtype(q_weight, k_weight)
    d_weights = q.new_empty((2, q.shape[-1]), dtype=dtype)
    if holds_data(d_q):
        from slotfuse.triton_kernels import rope

        inputs = (q, k, d_q_out, d_k_out, q_weight, k_weight)
        rope.backward(inputs, cos, sin, positions, interleaved, eps, d_q, d_k, d_weights)
    return d_q, d_k, d_weights
