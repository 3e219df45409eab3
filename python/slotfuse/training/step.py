"""One optimizer step, eager or compiled, on one process or many."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from slotfuse.backend import gpu_obstacle
from slotfuse.cuda_graph import CapturedStep
from slotfuse.training.parallel import placed_like, whole
from slotfuse.training.world import World

_WARMUP_STEPS = 50
_WEIGHT_DECAY = 0.1
_MAX_GRADIENT_NORM = 1.0

OptimizerState = Mapping[str, Mapping[str, Tensor]]
"""AdamW's ``step``, ``exp_avg`` and ``exp_avg_sq``, by the name of the parameter."""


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
    """Trains `model` in place with clipped AdamW. Nothing in a step waits for the device.

    `parameters` are those of `model`, by their names in a checkpoint.
    """

    def __init__(
        self,
        model: nn.Module,
        parameters: Mapping[str, Tensor],
        loss_options: Mapping[str, Any],
        world: World,
        *,
        compiled: bool,
    ) -> None:
        self._device, self._loss_options = world.device, loss_options
        self.captured = compiled and not world.distributed and world.device.type == "cuda"
        self._forward: Callable[..., Tensor] = model
        if compiled:
            self._forward = torch.compile(
                self._forward,
                # DDP's and FSDP2's hooks run between graphs.
                fullgraph=not world.distributed,
                dynamic=False,
                # Draw the same dropout and noise as eager mode does.
                options={"fallback_random": True},
            )

        self._parameters = parameters
        # In a tensor, so that a captured step sees it change.
        self._lr = torch.zeros((), device=world.device)
        matrices = [p for p in self._parameters.values() if p.dim() >= 2]
        others = [p for p in self._parameters.values() if p.dim() < 2]
        groups: list[dict[str, Any]] = [{"params": matrices}, {"params": others, "weight_decay": 0}]
        self._optimizer = torch.optim.AdamW(
            groups,
            lr=self._lr,
            betas=(0.9, 0.95),
            weight_decay=_WEIGHT_DECAY,
            fused=True,
            capturable=self.captured,
        )
        self._take: Callable[[Tensor], Tensor] = self._update
        if self.captured:
            # AdamW would object to the steps that warm up before the capture.
            warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
            self._take = CapturedStep(self._update, world.device)

    def __call__(self, windows: Tensor, lr: float) -> Tensor:
        """Update the weights from `windows`, and return the loss before the update."""
        self._lr.fill_(lr)
        return self._take(windows).clone()

    def _update(self, windows: Tensor) -> Tensor:
        loss = training_loss(self._forward, windows, self._loss_options)
        loss.backward()
        nn.utils.clip_grad_norm_(self._parameters.values(), _MAX_GRADIENT_NORM)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.detach()

    def optimizer_state(self) -> OptimizerState:
        """Unsharded, on the CPU. Every rank must call this."""
        state = self._optimizer.state
        return {
            name: {key: whole(value) for key, value in state[parameter].items()}
            for name, parameter in self._parameters.items()
            if parameter in state
        }

    def load_optimizer_state(self, saved: OptimizerState) -> None:
        for name, state in saved.items():
            parameter = self._parameters[name]
            moments = {key: placed_like(parameter, state[key]) for key in ("exp_avg", "exp_avg_sq")}
            self._optimizer.state[parameter] = {"step": state["step"].to(self._device), **moments}
