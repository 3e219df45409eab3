"""One optimizer step, eager or compiled, on one process or many."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from slotfuse.backend import gpu_obstacle
from slotfuse.cuda_graph import CapturedStep
from slotfuse.training.world import World

_WARMUP_STEPS = 50
_WEIGHT_DECAY = 0.1
_MAX_GRADIENT_NORM = 1.0


def learning_rate(peak: float, step: int) -> float:
    """A linear warm-up, then an inverse square root, for `step` counted from 1.

    It does not depend on the length of the run, so an extended run equals a longer one.
    """
    return peak * min(step / _WARMUP_STEPS, (_WARMUP_STEPS / step) ** 0.5)


def mixed_precision(device: torch.device) -> AbstractContextManager[Any]:
    """bf16 autocast on a GPU that has bf16; float32 anywhere else."""
    return torch.autocast(device.type, torch.bfloat16, enabled=gpu_obstacle(device) is None)


def training_loss(
    model: Callable[..., Tensor], windows: Tensor, options: Mapping[str, Any]
) -> Tensor:
    """The loss of predicting ``windows[:, 1:]`` from ``windows[:, :-1]``."""
    tokens, targets = windows[:, :-1].contiguous(), windows[:, 1:].contiguous()
    with mixed_precision(windows.device):
        return model(tokens, targets=targets, **options)


class TrainingStep:
    """Trains `model` in place with clipped AdamW. Nothing in a step waits for the device."""

    def __init__(
        self, model: nn.Module, loss_options: Mapping[str, Any], world: World, *, compiled: bool
    ) -> None:
        self.captured = compiled and not world.distributed and world.device.type == "cuda"
        forward: Callable[..., Tensor] = model
        if compiled:
            forward = torch.compile(
                forward,
                # DDP's and FSDP2's hooks run between graphs.
                fullgraph=not world.distributed,
                dynamic=False,
                # Draw the same dropout and noise as eager mode does.
                options={"fallback_random": True},
            )

        parameters = list(model.parameters())
        matrices = [p for p in parameters if p.dim() >= 2]
        others = [p for p in parameters if p.dim() < 2]
        groups: list[dict[str, Any]] = [{"params": matrices}, {"params": others, "weight_decay": 0}]
        self.optimizer = torch.optim.AdamW(
            groups,
            lr=torch.zeros((), device=world.device),  # a tensor, so that a replay sees it change
            betas=(0.9, 0.95),
            weight_decay=_WEIGHT_DECAY,
            fused=True,
            capturable=self.captured,
        )
        # Not a method: a reference back to this object would leave the graph to the collector.
        self.update: Callable[[Tensor], Tensor] = partial(
            _update, forward, loss_options, parameters, self.optimizer
        )
        if self.captured:
            # AdamW would object to the steps that warm up before the capture.
            warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
            self.update = CapturedStep(self.update, world.device)

    def __call__(self, windows: Tensor, lr: float) -> Tensor:
        """Update the weights from `windows`, and return the loss before the update."""
        for group in self.optimizer.param_groups:
            group["lr"].fill_(lr)
        return self.update(windows).clone()


def _update(
    model: Callable[..., Tensor],
    loss_options: Mapping[str, Any],
    parameters: list[nn.Parameter],
    optimizer: torch.optim.Optimizer,
    windows: Tensor,
) -> Tensor:
    loss = training_loss(model, windows, loss_options)
    loss.backward()
    nn.utils.clip_grad_norm_(parameters, _MAX_GRADIENT_NORM)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()
