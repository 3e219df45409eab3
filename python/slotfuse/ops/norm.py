"""`rms_norm` and `add_rms_norm`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from slotfuse.backend import takes_kernel
from slotfuse.ops.arguments import FLOATS, Arguments
from slotfuse.ops.kernel_op import holds_data, kernel_op
from slotfuse.precision import wide_dtype
from slotfuse.reference import norm as reference


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Root mean square normalisation over the last dimension.

    ::

        y = weight * x / sqrt(mean(x^2) + eps)

    Args:
        x: ``[..., D]``.
        weight: ``[D]``, in any floating dtype.
        eps: by default the machine epsilon of float32, or of float64 for float64 input.
        out_dtype: the dtype of ``y``, by default that of `x`.
    """
    check = Arguments("rms_norm")
    out_dtype = _check(check, x, weight, out_dtype)
    eps = checked_eps(check.op, eps, x)
    if takes_kernel(check.op, x):
        return _forward(x, weight, eps, out_dtype)
    return reference.rms_norm(x, weight, eps, out_dtype)


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    dropout: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """A residual connection and the norm that follows it, in one pass.

    Args:
        x: ``[..., D]``, the output of a layer.
        residual: ``[..., D]``, the stream that it joins.
        weight, eps, out_dtype: as in `rms_norm`. ``y`` has the dtype of `x` by default.
        dropout: the rate of a dropout that `x` goes through first. Pass 0 when not training. It
            draws from PyTorch's generator for the device, as `F.dropout` does.

    Returns:
        ``y = rms_norm(x + residual)``, and ``x + residual`` in the dtype that PyTorch gives it.
    """
    return seeded_add_rms_norm(x, residual, weight, eps, dropout, None, out_dtype)


def draw_seeds(count: int, device: torch.device) -> Tensor:
    """Seeds on the device are new in each replay of a graph, and repeat under a checkpoint."""
    return torch.randint(2**62, (count,), device=device)


def seeded_add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float | None,
    dropout: float,
    seed: Tensor | None,
    out_dtype: torch.dtype | None,
    feeds_product: bool = False,
) -> tuple[Tensor, Tensor]:
    """`add_rms_norm` for a caller who may have drawn the kernel's `seed` along with others.

    `feeds_product` says that a matrix product will keep ``y`` for its backward pass. Without a
    weight, the kernel then shares that tensor in place of keeping the sum.
    """
    check = Arguments("add_rms_norm")
    out_dtype = _check(check, x, weight, out_dtype)
    check.tensor("residual", residual, "... D")
    eps = checked_eps(check.op, eps, x, residual)
    if not isinstance(dropout, int | float):
        raise TypeError(f"{check.op}: dropout must be a number, got {type(dropout).__name__}")
    if not 0 <= dropout <= 1:
        raise ValueError(f"{check.op}: dropout must be in [0, 1], got {dropout}")
    if not takes_kernel(check.op, x):
        return reference.add_rms_norm(x, residual, weight, eps, dropout, out_dtype)
    if dropout and seed is None:
        seed = draw_seeds(1, x.device)
    keeps_y = feeds_product and weight is None
    return _add_forward(x, residual, weight, eps, seed, float(dropout), out_dtype, keeps_y)[:2]


def checked_eps(op: str, eps: float | None, *activations: Tensor) -> float:
    """`eps`, or the default of `torch.nn.RMSNorm`."""
    if eps is None:
        return torch.finfo(wide_dtype(*activations)).eps
    if not isinstance(eps, int | float):
        raise TypeError(f"{op}: eps must be a number or None, got {type(eps).__name__}")
    if not eps >= 0:
        raise ValueError(f"{op}: eps must be at least 0, got {eps}")
    return float(eps)


def _check(
    check: Arguments, x: Tensor, weight: Tensor | None, out_dtype: torch.dtype | None
) -> torch.dtype:
    check.tensor("x", x, "... D")
    check.optional("weight", weight, "D")
    check.at_least(1, "D")
    if out_dtype is not None and out_dtype not in FLOATS:
        raise TypeError(f"{check.op}: out_dtype must be one of {FLOATS}, got {out_dtype}")
    return x.dtype if out_dtype is None else out_dtype


class _Gradients(NamedTuple):
    d_x: Tensor
    d_x_copy: Tensor | None  # the same in another dtype, or through dropout
    d_weight: Tensor | None


def _named(found: list[Tensor], copies: bool, learns: bool) -> _Gradients:
    """What `_backward` returns, which as a registered op cannot include None."""
    return _Gradients(found[0], found[1] if copies else None, found[-1] if learns else None)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    x, weight, ctx.eps, _ = inputs
    ctx.save_for_backward(x, weight)


def _gradients(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    learns = weight is not None and ctx.needs_input_grad[1]
    found = _backward(x, weight, d_y, None, ctx.eps, None, 0.0, None, learns, None, x.dtype)
    d_x, _, d_weight = _named(found, False, learns)
    return d_x, d_weight, None, None


def _add_save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    x, residual, weight, ctx.eps, seed, ctx.dropout, _, keeps_y = inputs
    y, total, scales = output
    ctx.dtypes, ctx.dtype = (x.dtype, residual.dtype), total.dtype
    ctx.mark_non_differentiable(scales)
    ctx.save_for_backward(y if keeps_y else total, weight, seed, scales if keeps_y else None)


def _add_gradients(
    ctx: Any, d_y: Tensor | None, d_total: Tensor | None, _: Tensor | None
) -> tuple[Tensor | None, ...]:
    kept, weight, seed, scales = ctx.saved_tensors
    learns = weight is not None and ctx.needs_input_grad[2] and d_y is not None
    if d_y is None and seed is None:
        return d_total, d_total, *[None] * 6
    if d_y is None:
        d_y = kept.new_zeros(kept.shape[-1]).expand_as(kept)
    # The same launch makes a second gradient for a term that was dropped, or that is narrower.
    apart = [seed is not None or ctx.dtypes[0] != ctx.dtype]
    apart.append(not apart[0] and ctx.dtypes[1] != ctx.dtype)
    copy_dtype = ctx.dtypes[apart.index(True)] if any(apart) else None
    options = ctx.eps, seed, ctx.dropout, copy_dtype, learns, scales, ctx.dtype
    found = _backward(kept, weight, d_y, d_total, *options)
    d_sum, d_copy, d_weight = _named(found, any(apart), learns)
    return *[d_copy if copied else d_sum for copied in apart], d_weight, *[None] * 5


@kernel_op("rms_norm", save=_save, backward=_gradients)
def _forward(x: Tensor, weight: Tensor | None, eps: float, out_dtype: torch.dtype) -> Tensor:
    y = x.new_empty(x.shape, dtype=out_dtype)
    if holds_data(y):
        from slotfuse.triton_kernels import norm

        norm.forward(x, None, weight, eps, y, None)
    return y


@kernel_op("add_rms_norm", save=_add_save, backward=_add_gradients)
def _add_forward(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    seed: Tensor | None,
    dropout: float,
    out_dtype: torch.dtype,
    keeps_y: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    y = x.new_empty(x.shape, dtype=out_dtype)
    total = x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, residual.dtype))
    scales = x.new_empty(x.shape[:-1] if keeps_y else (0,), dtype=wide_dtype(total))
    if holds_data(y):
        from slotfuse.triton_kernels import norm

        norm.forward(x, residual, weight, eps, y, total, seed, dropout, scales if keeps_y else None)
    return y, total, scales


@kernel_op("rms_norm_backward")
def _backward(
    x: Tensor,
    weight: Tensor | None,
    d_y: Tensor,
    d_stream: Tensor | None,
    eps: float,
    seed: Tensor | None,
    dropout: float,
    copy_dtype: torch.dtype | None,
    learns: bool,
    scales: Tensor | None,
    dtype: torch.dtype,
) -> list[Tensor]:
    """The gradient of `x` plus `d_stream`; then, if asked for, a copy and the weight's gradient."""
    d_x = x.new_empty(x.shape, dtype=dtype)
    d_x_copy = None if copy_dtype is None else x.new_empty(x.shape, dtype=copy_dtype)
    d_weight = weight.new_empty(weight.shape) if weight is not None and learns else None
    if holds_data(d_x):
        from slotfuse.triton_kernels import norm

        norm.backward(x, weight, d_y, d_stream, eps, d_x, d_x_copy, d_weight, seed, dropout, scales)
    return [gradient for gradient in (d_x, d_x_copy, d_weight) if gradient is not None]
