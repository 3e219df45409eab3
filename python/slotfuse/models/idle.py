"""Parameters that a loss does not depend on."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def with_idle_parameters(loss: Tensor, parameters: Iterable[Tensor]) -> Tensor:
    """`loss`, with a backward pass that visits `parameters` and adds nothing to their gradients.

    DistributedDataParallel waits until the backward pass has visited every parameter. Adding
    ``0 * parameter`` would serve too, but a gradient of zeros lets an optimizer decay the weight.
    """
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    return _Visit.apply(loss, *trainable) if trainable and loss.requires_grad else loss


class _Visit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, *parameters: Tensor) -> Tensor:
        ctx.count = len(parameters)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        return (d_loss, *[None] * ctx.count)
