"""Checks that a model's training loss works with the rest of PyTorch."""

import sys
from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from parity import assert_all_close, gradients
from replaying import ReplayedStep
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore


def outcome(model, compute, seed=5):
    """The gradients of ``compute()`` under `seed`, with its value under "loss"."""
    torch.manual_seed(seed)
    loss = compute()
    return gradients(model, loss) | {"loss": loss.detach()}


def check_compiles_once(model, batches, backend="aot_eager", **options):
    """One graph gives eager's loss and gradients for every batch, each ``[B, T + 1]``."""
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for index, batch in enumerate(batches):
        inputs = {"targets": batch[:, 1:].clone(), **options}
        with (
            torch.compiler.set_stance("fail_on_recompile" if index else "default"),
            torch._inductor.config.patch(fallback_random=True),
        ):
            actual = outcome(model, partial(compiled, batch[:, :-1].clone(), **inputs))
        assert_all_close(actual, outcome(model, partial(model, batch[:, :-1], **inputs)))


def check_replays(step, *inputs):
    """A replay of ``step()`` follows the seed, and `inputs` as they change in place."""
    results = []
    replayed = ReplayedStep(lambda: results.append(step()), None, warmup=0)
    replayed()
    for tensor in inputs:
        tensor.copy_(tensor.flip(0))
    torch.manual_seed(2)
    with torch.no_grad():
        replayed()
    torch.manual_seed(2)
    # Called by itself, the step could read CPU tensors to skip work, and so round differently.
    ReplayedStep(lambda: results.append(step()), None, warmup=0)()
    torch.manual_seed(2)
    for actual, recorded, eager in zip(*results, step(), strict=True):
        assert torch.equal(actual, recorded)
        torch.testing.assert_close(actual, eager)


def check_trains_under_ddp(model, tokens, **options):
    """DDP raises on the second step if the first left a parameter out."""
    with world_of_one():
        wrapped = DistributedDataParallel(model)
        wrapped.register_comm_hook(None, noop_hook)
        for _ in range(2):
            actual = outcome(model, lambda: wrapped(tokens, targets=tokens, **options))
    assert len(actual) == 1 + len(list(model.parameters()))
    return actual


def fully_sharded(model, parts, param_dtype=None):
    """`model` under FSDP2, with each of `parts` sharded by itself. Call it in `world_of_one`."""
    # From torch 2.15, gradients are summed in float32 unless the policy says otherwise.
    policy = MixedPrecisionPolicy(param_dtype, reduce_dtype=param_dtype)
    mesh = init_device_mesh("cpu", (1,))
    for module in *parts, model:
        fully_shard(module, mesh=mesh, mp_policy=policy)
    return model


def data_parallel_replica(model):
    """What `DataParallel` runs on each GPU, made by PyTorch's own code without the broadcast."""
    with mock.patch.multiple(
        sys.modules["torch.nn.parallel.replicate"],
        _broadcast_coalesced_reshape=lambda tensors, *_, **__: [[x.clone() for x in tensors]],
        _get_device_index=lambda *_: 0,
    ):
        return torch.nn.parallel.replicate(model, [0])[0]


@contextmanager
def world_of_one():
    # Destroying a gloo group right after use can deadlock, and one rank has nothing to send.
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()
