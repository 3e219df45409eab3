"""What each slot of the belt is given by its place alone."""

import torch
from torch import Tensor

from slotfuse.models.conveyer.config import ConveyerConfig

_FRONT_PRIOR = 6.0
_PLANNING_PRIORS = (-0.3, -1.5)  # from the first planning slot to the tail


def slot_schedules(cfg: ConveyerConfig) -> dict[str, Tensor]:
    """The model's buffers, each ``[S]`` on the CPU.

    They are a slot's temperature, the share of its thought in its input, how far ahead its token
    lies, and the logit that it shifts.
    """
    front = min(cfg.front_conveyer_slots, cfg.belt_size)
    stride = max(1, cfg.plan_horizon_stride) if cfg.use_elastic_planning else 1
    slot = torch.arange(cfg.belt_size, device="cpu")
    distance = slot.float() / max(cfg.belt_size - 1, 1)
    priors = torch.linspace(*_PLANNING_PRIORS, cfg.belt_size - front, device="cpu")
    return {
        "tau_schedule": cfg.tau_min + (cfg.tau_max - cfg.tau_min) * distance**cfg.tau_gamma,
        "alpha_schedule": distance,
        "target_offsets": slot + (stride - 1) * (slot - front).clamp_min(0),
        "shift_prior": torch.nn.functional.pad(priors, (front, 0), value=_FRONT_PRIOR),
    }
