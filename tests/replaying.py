"""A CUDA graph's rules on the CPU, to show that a step can be captured."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from slotfuse.models.decoding import workspace

aten = torch.ops.aten
HOST_TRANSFERS = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal)


class ReplayedStep(TorchDispatchMode):
    """Stands in for `CapturedStep`. After the warm-up it records the operators of one call, and
    from then on runs just those, on the same memory and with the same scalars."""

    replays = captures = 0

    def __init__(self, step, device, *, warmup):
        super().__init__()
        self.step, self.warmup, self.recording = step, warmup, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op.overloadpacket not in HOST_TRANSFERS, f"{op} reads the device on the host"
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            # Like an address, an alias does not follow an assignment to `.data`.
            aliases = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}))
            self.recording.append((op, *aliases, result))
        return result

    def __call__(self):
        if self.warmup:
            self.warmup -= 1
            return self.step()
        if not self.recording:
            ReplayedStep.captures += 1
            with self:
                self.result = self.step()
        else:
            ReplayedStep.replays += 1
            for op, args, kwargs, result in self.recording:
                pairs = zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True)
                for recorded, fresh in pairs:
                    if isinstance(fresh, torch.Tensor):
                        recorded.copy_(fresh)
        return self.result


@contextmanager
def replaying():
    """Generation captures into a `ReplayedStep`, whose counts start at 0."""
    ReplayedStep.replays = ReplayedStep.captures = 0
    with patch.multiple(workspace, CapturedStep=ReplayedStep, GRAPH_DEVICES=("cpu",)):
        yield ReplayedStep
