"""A CUDA graph's rules on the CPU, to show that a step can be captured."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
HOST_TRANSFERS = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal)


class ReplayedStep(TorchDispatchMode):
    """Stands in for `CapturedStep`. After the warm-up it records the operators of one call, and
    from then on runs just those, on the same memory and with the same scalars."""

    replays = 0

    def __init__(self, step, device, *, warmup):
        super().__init__()
        self.step, self.warmup, self.recording = step, warmup, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op.overloadpacket not in HOST_TRANSFERS, f"{op} reads the device on the host"
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            self.recording.append((op, args, kwargs or {}, result))
        return result

    def __call__(self):
        if self.warmup:
            self.warmup -= 1
            self.step()
        elif not self.recording:
            with self:
                self.step()
        else:
            ReplayedStep.replays += 1
            for op, args, kwargs, result in self.recording:
                pairs = zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True)
                for recorded, fresh in pairs:
                    if isinstance(fresh, torch.Tensor):
                        recorded.copy_(fresh)
