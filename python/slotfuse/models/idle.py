"""Idle parameters: those that a loss does not depend on."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from slotfuse.torch_internals import in_ddp_forward


def with_idle_parameters(loss: Tensor, parameters: Iterable[Tensor]) -> Tensor:
    """`loss`, made safe for DistributedDataParallel although some of `parameters` may be idle.

    DDP waits until the backward pass has reached every parameter. This leads it to all of them
    without computing anything, so the caller need not know which are idle. DDP gives those a
    gradient of zeros. Elsewhere they keep a gradient of None, which spares them weight decay.
    """
    if not in_ddp_forward():
        return loss
    return _Reaches.apply(loss, *parameters)


def freeze_idle_parameters(model: nn.Module, loss: Tensor) -> None:
    """Freeze the parameters that `loss` does not depend on, so that DDP leaves them alone too."""
    loss.backward()
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.grad is not None)
    model.zero_grad()


class _Reaches(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, *parameters: Tensor) -> Tensor:
        ctx.count = len(parameters)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        return d_loss, *[None] * ctx.count
