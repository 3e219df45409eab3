"""`add_rms_norm` with dropout."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from slotfuse import add_rms_norm
from slotfuse.testing import assert_close
from slotfuse.testing.norm import ADD_NORM, added_and_normalised

pytestmark = pytest.mark.usefixtures("nan_filled_allocations", "backend")


def seeded(x, residual, weight=None, eps=None):
    torch.manual_seed(3)
    return add_rms_norm(x, residual, weight, eps, dropout=0.75)


def factors(like):
    """What `seeded` multiplies each element of x by."""
    ones = torch.ones(like.shape, dtype=like.dtype, device=like.device)
    return (seeded(ones, 0 * ones)[1] != 0).cpu().double() * 4


@pytest.mark.parametrize("sizes", [{"D": 1}, {"D": 384, "T": 9}, {"D": 16400, "T": 1}], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("unused", [None, 0, 1])
def test_both_passes_match_the_definition_for_one_mask(sizes, dtype, unused, device):
    inputs = ADD_NORM.inputs(device, dtype, **sizes)
    mask = factors(inputs["x"])

    def cotangents(outputs):
        return [None if i == unused else torch.ones_like(x) for i, x in enumerate(outputs)]

    def definition(x, **rest):
        return added_and_normalised(x * mask, **rest)

    expected = ADD_NORM.run(ADD_NORM.cast(inputs, "cpu", torch.float64), definition, cotangents)
    ADD_NORM.judge(inputs, ADD_NORM.run(inputs, seeded, cotangents), expected)


@pytest.mark.parametrize("rate", [0.1, 0.7])
def test_elements_are_dropped_independently_at_the_rate(rate, device):
    x = torch.ones(128, 256, device=device)
    first, second = ((add_rms_norm(x, 0 * x, dropout=rate)[1] == 0).float() for _ in range(2))
    assert first.mean().item() == pytest.approx(rate, abs=0.01)
    for other in second, first.roll(1, 0), *(first.roll(shift, 1) for shift in (1, 2, 3, 4)):
        assert (first * other).mean().item() == pytest.approx(rate**2, abs=0.015)


def test_a_rate_of_one_drops_everything(device):
    x, residual = torch.randn(2, 3, 8, device=device)
    assert torch.equal(add_rms_norm(x, residual, dropout=1)[1], residual)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_drops_the_same_elements_again(reentrant, device):
    def twice(x, residual):
        return add_rms_norm(*add_rms_norm(x, residual, dropout=0.5), dropout=0.5)[0]

    found, inputs = [], torch.randn(2, 4, 24, device=device)
    for run in twice, lambda *args: checkpoint(twice, *args, use_reentrant=reentrant):
        leaf = inputs.clone().requires_grad_()
        torch.manual_seed(1)
        run(*leaf).sum().backward()
        found.append(leaf.grad)
    assert_close(*found, 0)


def test_compiles_whole(device):
    torch.compiler.reset()
    x = torch.ones(4, 24, device=device, requires_grad=True)
    compiled = torch.compile(add_rms_norm, fullgraph=True, backend="aot_eager")
    total = compiled(x, torch.zeros_like(x), dropout=0.5)[1]
    assert total.unique().tolist() == [0, 2]
    assert torch.equal(torch.autograd.grad(total.sum(), x)[0], total)


@pytest.mark.gpu
def test_each_replay_of_a_graph_drops_other_elements():
    from slotfuse.cuda_graph import CapturedStep

    def step(x):
        x = x.detach().requires_grad_()
        total = add_rms_norm(x, torch.zeros_like(x), dropout=0.5)[1]
        return torch.stack([total.detach(), *torch.autograd.grad(total.sum(), x)])

    captured = CapturedStep(step, torch.device("cuda"), warmup=2)
    *_, first, second = (captured(torch.ones(8, 64, device="cuda")).clone() for _ in range(5))
    assert torch.equal(*second)
    assert not torch.equal(first, second)


@pytest.mark.parametrize(
    ("rate", "error"), [(1.5, ValueError), (torch.nan, ValueError), ("0", TypeError)]
)
def test_a_bad_rate_is_refused(rate, error):
    with pytest.raises(error, match="add_rms_norm: dropout must be"):
        add_rms_norm(torch.ones(2), torch.ones(2), dropout=rate)
