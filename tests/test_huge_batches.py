"""Batches beyond a grid's axes and beyond 32-bit offsets, with a rehearsal on the CPU."""

import gc
from contextlib import suppress

import pytest
import torch

from slotfuse import use_backend
from slotfuse.testing import all_cases, map_tensors, seeded_cotangents

PAIR = {"B": 2}
pytestmark = pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.name)


def has_two_samples(tensor):
    return tensor is not None and tensor.shape[:1] == (2,)


def tiny_pair(case, device):
    return case.inputs(device, **case.tiny | PAIR)


def usual_pair(case, device):
    # With the usual vocabulary, a loss over that many tokens would take minutes.
    sizes = case.tiles[0] | ({"V": 64} if case.is_loss else {})
    sizes |= {"D": 512} if case.name == "linear_cross_entropy" else {}
    return case.inputs(device, torch.bfloat16, **sizes | PAIR)


def largest_tensor(case, inputs):
    tensors = [*case.run(inputs).values(), *map(inputs.get, case.batched)]
    return max(x.numel() for x in tensors if has_two_samples(x))


def check_last_sample_of(case, inputs, copies):
    """Repeats a batch of two, and holds its last copy to the result of the batch alone."""
    if case.is_loss:  # a mean would shrink each sample's gradient
        inputs = inputs | {"reduction": "sum"}
    alone = case.run(inputs)

    def repeat(tensor):
        return tensor.repeat(copies, *[1] * (tensor.ndim - 1))

    def cotangents(outputs):
        if case.is_loss:
            return seeded_cotangents(outputs)
        return list(map(repeat, seeded_cotangents([x[:2] for x in outputs])))

    many = map_tensors(
        lambda name, x: repeat(x) if name in case.batched and has_two_samples(x) else x, inputs
    )
    together = case.run(many, cotangents=cotangents)
    names = [name for name in alone if together[name].shape != alone[name].shape]
    last = {name: together[name][-2:] for name in names}
    case.judge(inputs, last, {name: alone[name].cpu() for name in names})


@pytest.mark.gpu
def test_more_samples_than_a_grid_axis_holds(case):
    with use_backend("kernel"):
        check_last_sample_of(case, tiny_pair(case, "cuda"), 32_769)


@pytest.mark.gpu
@pytest.mark.slow
def test_more_than_two_billion_elements(case):
    gc.collect()
    inputs = usual_pair(case, "cuda")
    with use_backend("kernel"), suppress(torch.OutOfMemoryError):
        check_last_sample_of(case, inputs, 2**31 // largest_tensor(case, inputs) + 2)
        return
    pytest.skip("2^31 elements need more memory than this GPU has free")


@pytest.mark.parametrize("pair", [tiny_pair, usual_pair])
def test_every_case_can_be_repeated(case, pair):
    inputs = pair(case, "cpu")
    with use_backend("reference"):
        assert largest_tensor(case, inputs) > 0
        check_last_sample_of(case, inputs, 2)
