"""DDP, FSDP2, and the way between sharded tensors and the whole ones in a checkpoint."""

from collections.abc import Iterable

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from slotfuse.training.world import World


def freeze_unreached(model: nn.Module, loss: Tensor) -> None:
    """Freeze the parameters that `loss` does not depend on.

    One process leaves them alone. DDP would give them gradients of zero, and AdamW then decay them.
    """
    loss.backward()
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.grad is not None)
    model.zero_grad()


def replicate(model: nn.Module, world: World) -> nn.Module:
    """`model`, with its gradients averaged over the ranks if there are any."""
    # No buffer changes during training, so none has to be sent at each step.
    return DistributedDataParallel(model, broadcast_buffers=False) if world.distributed else model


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


def whole(tensor: Tensor) -> Tensor:
    """All of `tensor`, on the CPU. If it is sharded, every rank must call this."""
    gathered = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return gathered.detach().cpu()


def placed_like(parameter: Tensor, value: Tensor) -> Tensor:
    """`value` on the device of `parameter`, and sharded as that is."""
    if value.shape != parameter.shape:
        raise ValueError(f"expected shape {list(parameter.shape)}, got {list(value.shape)}")
    value = value.to(parameter.device, parameter.dtype)
    if not hasattr(parameter, "full_tensor"):
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, parameter.device_mesh, parameter.placements)  # type: ignore[attr-defined]
