"""A model with idle parameters trains under DDP, in a group of one process."""

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from slotfuse.models.idle import freeze_idle_parameters, with_idle_parameters


class HalfIdle(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.idle = (
            nn.Parameter(torch.ones(2)),
            nn.Parameter(torch.full((2,), torch.nan)),
        )

    def forward(self, x):
        return with_idle_parameters((self.used * x).sum(), self.parameters())


@pytest.mark.usefixtures("group_of_one")
@pytest.mark.parametrize("compiled", [None, "inside", "outside"])
@pytest.mark.parametrize(
    "options", [{}, {"static_graph": True}, {"gradient_as_bucket_view": True}], ids=str
)
def test_ddp_finishes_every_step(compiled, options):
    torch.compiler.reset()
    model, x = HalfIdle(), torch.tensor([2.0, 3.0])
    wrapped = torch.compile(model, backend="aot_eager") if compiled == "inside" else model
    wrapped = DistributedDataParallel(wrapped, **options)
    if compiled == "outside":
        wrapped = torch.compile(wrapped, backend="aot_eager")
    for _ in range(3):
        model.zero_grad()
        wrapped(x).backward()
        assert model.used.grad.tolist() == [2, 3]
        assert model.idle.grad is None or model.idle.grad.tolist() == [0, 0]


def test_one_process_gives_no_gradient_and_freezing_finds_the_same_parameters():
    model = HalfIdle()
    model(1).backward()
    assert model.idle.grad is None
    freeze_idle_parameters(model, model(1))
    assert (model.used.requires_grad, model.idle.requires_grad) == (True, False)
    assert model.used.grad is None
