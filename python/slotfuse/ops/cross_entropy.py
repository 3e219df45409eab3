"""`linear_cross_entropy`: a language model's loss from its hidden states and its head."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from slotfuse.backend import can_read, takes_kernel
from slotfuse.logit_chunks import LossCall, LossGradients, padded_vocabulary
from slotfuse.ops.arguments import INTEGERS, Arguments
from slotfuse.ops.kernel_op import holds_data, kernel_op
from slotfuse.precision import product_dtype
from slotfuse.reference import cross_entropy as reference
from slotfuse.reference.hand_derived import plain_gradients
from slotfuse.torch_internals import in_forward_mode, in_function_transform

Outputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]
"""The loss, a factor, and what that turns into the gradients of hidden, weight and bias."""


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum"] = "mean",
) -> Tensor:
    """``F.cross_entropy(F.linear(hidden, weight, bias), targets)``, without keeping the logits.

    Logits exist for one chunk of tokens at a time, except under `torch.func`, forward-mode
    differentiation and a second derivative. The products take the dtype of `weight`, or autocast's.

    Args:
        hidden: ``[..., D]``.
        weight: ``[V, D]``.
        targets: ``[...]``, each from 0 to V - 1 or `ignore_index`. Any other value raises on a CPU.
            Where the host cannot read the targets, it makes the loss and the gradients NaN.
        bias: ``[V]``.
        ignore_index: the target of a token that does not count. Its hidden state may hold anything.
        reduction: the mean is over the tokens that count, and is 0 if there are none.

    Returns:
        The loss, in float32 or wider.
    """
    check = Arguments("linear_cross_entropy")
    check.tensor("hidden", hidden, "... D")
    check.tensor("weight", weight, "V D")
    check.tensor("targets", targets, "...", dtypes=INTEGERS)
    check.optional("bias", bias, "V")
    check.at_least(1, "V", "D")
    check_reduction(check, reduction)
    if not isinstance(ignore_index, (int, torch.SymInt)):
        kind = type(ignore_index).__name__
        raise TypeError(f"{check.op}: ignore_index must be an int, got {kind}")
    bits = 8 * targets.element_size()
    if not -(2 ** (bits - 1)) <= ignore_index < 2 ** (bits - 1):  # or it would wrap round
        raise ValueError(
            f"{check.op}: ignore_index must fit in {bits} bits, as targets do, got {ignore_index}"
        )
    check_targets(check, targets, ignore_index, label="ignore_index=")

    call = LossCall(
        hidden, weight, bias, targets, ignore_index, reduction == "mean", product_dtype(weight)
    )
    wanted = [torch.is_grad_enabled() and x is not None and x.requires_grad for x in call[:3]]
    if takes_kernel("linear_cross_entropy", hidden):
        return _forward(*call, wanted[0], wanted[1], wanted[2])[0]
    if in_function_transform() or in_forward_mode() or torch.jit.is_tracing():
        return reference.whole(call)
    if not any(wanted):
        return _fallback_forward(*call, False, False, False)[0]
    return _Fallback.apply(*call, *wanted)


def check_reduction(check: Arguments, reduction: str) -> None:
    if reduction not in ("mean", "sum"):
        raise ValueError(f"{check.op}: reduction must be 'mean' or 'sum', got {reduction!r}")


def check_targets(check: Arguments, targets: Tensor, ignore_index: int, label: str = "") -> None:
    """Where they can be read, each target must be below the size V, or be `ignore_index`."""
    if can_read(targets) and not reference.are_all_scored(targets, check["V"], ignore_index):
        name = f"targets other than {label}{ignore_index}"
        check.within(name, targets.masked_fill(targets == ignore_index, 0), 0, check["V"] - 1)


def _run(fill: Callable[..., None], call: LossCall, wanted: tuple[bool, bool, bool]) -> Outputs:
    """Allocate the outputs, and have `fill` write them. A gradient that is not wanted is empty."""
    loss = call.hidden.new_empty((), dtype=torch.promote_types(call.dtype, torch.float32))
    factor = loss.new_empty(())
    (vocabulary, width), columns = call.weight.shape, padded_vocabulary(call.weight, call.dtype)
    d_hidden = loss.new_empty(call.hidden.shape if wanted[0] else (0,))
    d_weight = loss.new_empty(columns if wanted[1] else 0, width)
    d_bias = loss.new_empty(columns if wanted[2] else 0)
    if holds_data(loss):
        gradients = LossGradients(
            d_hidden.view(-1, width) if wanted[0] else None,
            d_weight if wanted[1] else None,
            d_bias if wanted[2] else None,
        )
        fill(call, loss, factor, gradients)
    return loss, factor, d_hidden, d_weight[:vocabulary], d_bias[:vocabulary]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Outputs) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*output[1:])
    ctx.dtypes = [None if x is None else x.dtype for x in inputs[:3]]


def _gradients(ctx: Any, d_loss: Tensor, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    factor, *gradients = ctx.saved_tensors
    scaled = [
        _scale(gradient, factor, d_loss, dtype) if needed else None
        for gradient, dtype, needed in zip(
            gradients, ctx.dtypes, ctx.needs_input_grad, strict=False
        )
    ]
    return *scaled, *[None] * 7


def _launch(*arguments: Any) -> None:
    from slotfuse.triton_kernels import cross_entropy

    cross_entropy.forward(*arguments)


@kernel_op("linear_cross_entropy", save=_save, backward=_gradients)
def _forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    ignore_index: int,
    mean: bool,
    dtype: torch.dtype,
    for_hidden: bool,
    for_weight: bool,
    for_bias: bool,
) -> Outputs:
    call = LossCall(hidden, weight, bias, targets, ignore_index, mean, dtype)
    return _run(_launch, call, (for_hidden, for_weight, for_bias))


@kernel_op("linear_cross_entropy_backward")
def _scale(gradient: Tensor, factor: Tensor, d_loss: Tensor, dtype: torch.dtype) -> Tensor:
    out = gradient.new_empty(gradient.shape, dtype=dtype)
    if holds_data(out):
        from slotfuse.triton_kernels import cross_entropy

        cross_entropy.scale(gradient, factor, d_loss, out)
    return out


@kernel_op("linear_cross_entropy_fallback")
def _fallback_forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    ignore_index: int,
    mean: bool,
    dtype: torch.dtype,
    for_hidden: bool,
    for_weight: bool,
    for_bias: bool,
) -> Outputs:
    """One op, so that neither the compiler nor a selective checkpoint sees the chunks' logits."""
    call = LossCall(hidden, weight, bias, targets, ignore_index, mean, dtype)
    return _run(reference.forward, call, (for_hidden, for_weight, for_bias))


class _Fallback(torch.autograd.Function):
    """The fallback in chunks. For a second derivative it takes the loss again from all logits."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        *options: Any,
    ) -> Tensor:
        loss, *kept = _fallback_forward(hidden, weight, bias, targets, *options)
        ctx.save_for_backward(hidden, weight, bias, targets, *kept)
        ctx.options, ctx.wanted = options[:3], options[3:]
        return loss

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, factor, *gradients = ctx.saved_tensors
        scale = factor * d_loss
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():

            def whole(*inputs: Any) -> Tensor:
                return reference.whole(
                    LossCall(inputs[0], inputs[1], inputs[2], targets, *ctx.options)
                )

            return *plain_gradients(whole, (hidden, weight, bias), ctx.wanted, d_loss), *[None] * 7
        scaled = [
            x * scale if need else None for x, need in zip(gradients, ctx.wanted, strict=True)
        ]
        return *scaled, *[None] * 7
