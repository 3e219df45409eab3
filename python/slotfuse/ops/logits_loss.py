"""`logits_loss`: the cross-entropy of logits that exist already, without a float32 copy of them."""

from typing import Any, Literal

import torch
from torch import Tensor

from slotfuse.backend import takes_kernel
from slotfuse.ops.arguments import INTEGERS, Arguments
from slotfuse.ops.cross_entropy import check_reduction, check_targets
from slotfuse.ops.kernel_op import holds_data, kernel_op
from slotfuse.precision import wide_dtype
from slotfuse.reference import logits_loss as reference
from slotfuse.reference.logits_loss import IGNORED


def logits_loss(
    logits: Tensor, targets: Tensor, reduction: Literal["mean", "sum"] = "mean"
) -> Tensor:
    """The cross-entropy, in float32 or wider.

    Args:
        logits: ``[..., V]``.
        targets: ``[...]``, each from 0 to V - 1, or -100 for a token that does not count. Any other
            value raises on a CPU, and makes the kernel's loss NaN on a GPU.
        reduction: the mean is over the tokens that count, and is 0 if there are none.
    """
    check = Arguments("logits_loss")
    check.tensor("logits", logits, "... V")
    check.tensor("targets", targets, "...", dtypes=INTEGERS)
    check.at_least(1, "V")
    check_reduction(check, reduction)
    check_targets(check, targets, IGNORED)
    if takes_kernel(check.op, logits):
        return _forward(logits, targets, reduction == "mean")[0]
    return reference.logits_loss(logits, targets, reduction == "mean")


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*inputs[:2], output[1])


def _gradients(ctx: Any, d_loss: Tensor, _: None) -> tuple[Tensor, None, None]:
    logits, targets, factor = ctx.saved_tensors
    return _backward(logits, targets, factor * d_loss), None, None


@kernel_op("logits_loss", save=_save, backward=_gradients)
def _forward(logits: Tensor, targets: Tensor, mean: bool) -> tuple[Tensor, Tensor]:
    """The loss, and the factor with which each token's enters it."""
    loss = logits.new_empty((), dtype=wide_dtype(logits))
    factor = torch.empty_like(loss)
    if holds_data(loss):
        from slotfuse.triton_kernels import cross_entropy

        cross_entropy.score_logits(logits, targets, IGNORED, mean, loss, factor)
    return loss, factor


@kernel_op("logits_loss_backward")
def _backward(logits: Tensor, targets: Tensor, weight: Tensor) -> Tensor:
    d_logits = logits.new_empty(logits.shape)
    if holds_data(d_logits):
        from slotfuse.triton_kernels import cross_entropy

        cross_entropy.differentiate_logits(logits, targets, IGNORED, weight, d_logits)
    return d_logits
