import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from slotfuse import belt_shift
from slotfuse.nn import BeltShift
from slotfuse.testing.belt import BELT

pytestmark = pytest.mark.usefixtures("nan_filled_allocations")


@given(
    slots=st.integers(1, 12),
    front=st.integers(1, 13),
    width=st.integers(1, 150),
    clamp=st.booleans(),
)
def test_any_belt_matches_the_definition(slots, front, width, clamp, backend, device):
    BELT.check(BELT.inputs(device, B=3, S=slots, F=front, D=width, clamp=clamp))


def test_each_zone_by_hand(backend, device):
    belt = torch.tensor([0.0, 10, 20, 30, 40], device=device).view(1, 5, 1)
    shift_prob = torch.tensor([[0.9, 0.9, 0.5, 0.25, 0.75]], device=device)
    expand, spawn = torch.tensor([[[100.0]], [[80.0]]], device=device)
    e, m = belt_shift(belt, belt, shift_prob, expand, spawn, spawn, 2)
    assert e.flatten().tolist() == [10, 20, 25, 32.5, 70]
    assert m.flatten().tolist() == [10, 60, 25, 32.5, 70]


@pytest.mark.parametrize(
    ("front", "narrow", "dtypes"),
    [
        (3, "e expand", (torch.float32, torch.float32)),
        (3, "e e_spawn shift_prob clamp_values", (torch.bfloat16, torch.float32)),
        (3, "e m shift_prob expand m_spawn m_clamp_values", (torch.float32, torch.bfloat16)),
        (9, "e m e_spawn m_spawn clamp_values m_clamp_values", (torch.bfloat16, torch.bfloat16)),
    ],
)
def test_each_channel_has_the_promoted_dtype(front, narrow, dtypes, backend, device):
    inputs = BELT.inputs(device, S=9, F=front)
    inputs |= {name: inputs[name].bfloat16() for name in narrow.split()}
    actual = BELT.check(inputs)
    assert (actual["output 0"].dtype, actual["output 1"].dtype) == dtypes


def test_the_plain_shift_leaves_the_elastic_inputs_without_a_gradient(backend, device):
    leaves = BELT.leaves(BELT.inputs(device, S=4, F=4))
    sum(x.sum() for x in belt_shift(**leaves)).backward()
    assert leaves["shift_prob"].grad is None
    assert leaves["expand"].grad is None


@pytest.mark.parametrize(("values", "mask"), [((9, 24), (9,)), ((1, 9, 24), (2, 1)), ((24,), ())])
def test_the_clamp_broadcasts(values, mask, backend, device):
    def spelt_out(clamp_values, clamp_mask, **rest):
        clamp = {
            "clamp_values": clamp_values.expand(2, 9, 24),
            "clamp_mask": clamp_mask.expand(2, 9),
        }
        return BELT.definition(**rest, **clamp)

    inputs = BELT.inputs(device, B=2, S=9, D=24)
    inputs["clamp_values"] = torch.randn(values, device=device)
    every_other = torch.arange(torch.Size(mask).numel(), device=device) % 2 == 0
    inputs["clamp_mask"] = every_other.view(mask)
    BELT.judge(inputs, BELT.run(inputs), BELT.run(inputs, spelt_out))


def test_what_is_dropped_or_unclamped_cannot_leak(backend, device):
    inputs = BELT.inputs(device, F=3)
    clean = BELT.run(inputs)
    inputs["e"][:, 0] = inputs["m"][:, 0] = inputs["shift_prob"][:, :3] = torch.nan
    inputs["clamp_values"][~inputs["clamp_mask"]] = torch.nan
    for name, value in BELT.run(inputs).items():
        assert torch.equal(value, clean[name]), name


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"front_slots": 0}, ValueError, "front_slots must be at least 1, got 0"),
        ({"front_slots": 2.0}, TypeError, "front_slots must be an int, got float"),
        ({"clamp_mask": None}, ValueError, "go together, got only clamp_values"),
        ({"clamp_values": None}, ValueError, "go together, got only clamp_mask"),
        ({"clamp_mask": torch.ones(2, 9)}, TypeError, "clamp_mask must have dtype torch.bool"),
        (
            {"clamp_values": torch.ones(8, 24)},
            ValueError,
            r"broadcast to \[2, 9, 24\], got \[8, 24",
        ),
        ({"m": torch.ones(2, 8, 24)}, ValueError, r"m must have shape \[B=2, S=9, D=24\]"),
        ({"e_spawn": torch.ones(2, 1, 24)}, ValueError, r"e_spawn must have shape \[B=2, D=24\]"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        belt_shift(**BELT.inputs("cpu") | change)


def test_the_module(device):
    def through_the_module(front_slots, **tensors):
        return BeltShift(front_slots)(**tensors)

    BELT.check(BELT.inputs(device), through_the_module)
    with pytest.raises(ValueError, match="front_slots must be at least 1"):
        BeltShift(0)
