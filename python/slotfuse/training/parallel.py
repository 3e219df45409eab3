"""DDP, FSDP2, and the way between their state and the whole tensors of a checkpoint."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from slotfuse.training.world import World

OptimizerState = dict[str, dict[str, Tensor]]
"""AdamW's ``step``, ``exp_avg`` and ``exp_avg_sq``, by the name of the parameter."""

_MOMENTS = ("exp_avg", "exp_avg_sq")


def replicate(model: nn.Module, world: World) -> nn.Module:
    """`model`, with its gradients averaged over the ranks if there are any."""
    if not world.distributed:
        return model
    # No buffer changes during training, so none has to be sent at each step.
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    option: Any = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    return DistributedDataParallel(model, **option)


def shard(model: nn.Module, blocks: Iterable[nn.Module], world: World) -> None:
    """Split `model` over the ranks. Each block is gathered for its call, the rest for the step."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    # FSDP2 cannot split a scalar. Ours are all frozen, so their copies need no averaging either.
    scalars = {parameter for parameter in model.parameters() if parameter.dim() == 0}
    assert not any(scalar.requires_grad for scalar in scalars)
    mesh = init_device_mesh(world.device.type, (world.size,))
    for unit in (*blocks, model):
        fully_shard(unit, mesh=mesh, ignored_params=scalars)


def whole_weights(model: nn.Module) -> dict[str, Tensor]:
    """The unsharded state dict, on the CPU of every rank. Every rank must call this."""
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    weights: Any = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    return {name: weight.cpu() for name, weight in weights.items()}


def whole_optimizer_state(model: nn.Module, optimizer: Optimizer) -> OptimizerState:
    """Unsharded, on the CPU of rank 0, and empty on the others. Every rank must call this."""
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    whole: Any = get_optimizer_state_dict(model, optimizer, options=options)
    return {name: state for name, state in whole.get("state", {}).items() if state["step"] > 0}


def load_optimizer_state(
    model: nn.Module, optimizer: Optimizer, saved: Mapping[str, Mapping[str, Tensor]]
) -> None:
    """Give each rank its part of `saved`. A parameter that has never been updated starts afresh."""
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_optimizer_state_dict

    names = {parameter: name for name, parameter in model.named_parameters()}
    if unknown := saved.keys() - names.values():
        raise ValueError(f"the model has no parameter {min(unknown)}")
    states = {}
    for parameter, name in names.items():
        # PyTorch checks no shape here, and the fused update would run past a short moment.
        shapes = {"step": torch.Size(), **dict.fromkeys(_MOMENTS, parameter.shape)}
        state = saved[name] if name in saved else {key: torch.zeros(shapes[key]) for key in shapes}
        if (found := {key: value.shape for key, value in state.items()}) != shapes:
            raise ValueError(f"{name}: expected {shapes}, got {found}")
        states[name] = state
    groups = [{"params": [names[p] for p in group["params"]]} for group in optimizer.param_groups]
    whole: Any = {"state": states, "param_groups": groups}
    set_optimizer_state_dict(
        model, optimizer, whole, options=StateDictOptions(full_state_dict=True)
    )
