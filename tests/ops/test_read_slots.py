"""What is particular to `read_slots`."""

import pytest
import torch

from slotfuse import use_backend
from slotfuse.ops import arguments
from slotfuse.ops.read_slots import read_slots
from slotfuse.testing import assert_close, case_named, seeded_cotangents

CASE = case_named("read_slots")
pytestmark = pytest.mark.usefixtures("nan_filled_allocations")


def test_a_token_at_minus_infinity_might_as_well_not_exist(device, backend):
    inputs = CASE.inputs(device)
    inputs["targets"] %= 40
    fewer = inputs | {name: inputs[name][..., :40].clone() for name in ("logits", "earlier")}
    fewer["embedding"] = inputs["embedding"][:40]
    inputs["logits"][..., 40:] = inputs["earlier"][..., 40:] = -torch.inf

    def cotangents(outputs):  # as large as under a loss scale, and none for the probabilities
        return [None, *(2**16 * x for x in seeded_cotangents(outputs[1:]))]

    actual, expected = CASE.run(inputs, cotangents=cotangents), CASE.expected(fewer, cotangents)
    assert not actual["d_logits"][..., 40:].any()
    assert_close(actual["d_logits"][..., :40], expected["d_logits"])
    for name in "output 1", "output 2", "output 3", "output 4":
        assert_close(actual[name], expected[name], name=name)


@pytest.mark.parametrize("offset", [-1e4, 1e4])
def test_an_offset_of_all_logits_costs_no_accuracy(device, offset):
    inputs = CASE.inputs(device)
    with use_backend("kernel"):
        CASE.check(inputs | {name: inputs[name] + offset for name in ("logits", "earlier")})


def test_a_loss_scale_is_applied_before_float16_rounds(device, backend):
    def cotangents(outputs):
        return [None, None, *(torch.full_like(x, 2.0**12) for x in outputs[2:])]

    inputs = CASE.inputs(device, torch.float16, V=500)
    inputs["logits"][..., 0], inputs["targets"][:] = 18, 0
    inputs["earlier"] = inputs["logits"][:, :3].clone()
    # Most of these are below float16's smallest normal number until they are scaled.
    actual, expected = (run(inputs, cotangents=cotangents) for run in (CASE.run, CASE.expected))
    assert_close(actual["d_logits"][:, 0, 1:], expected["d_logits"][:, 0, 1:], 2e-3)


@pytest.mark.parametrize("target", [-100, 50, 2**40])
def test_a_target_out_of_range_raises_or_gives_nan(device, monkeypatch, target):
    inputs = CASE.inputs("cpu")
    inputs["targets"][1, 2] = target
    with pytest.raises(ValueError, match=f"targets must be from 0 to 49, got {target}"):
        read_slots(**inputs)
    monkeypatch.setattr(arguments, "can_read", lambda _: False)
    with use_backend("kernel"):
        cross_entropy = CASE.op(**CASE.cast(inputs, device))[2]
    assert cross_entropy.isnan().nonzero().tolist() == [[1, 2]]


def test_probabilities_can_be_wider_than_the_embedding(device, backend):
    inputs = CASE.inputs(device, torch.bfloat16)
    actual = CASE.check(inputs, lambda **leaves: CASE.op(**leaves, probs_dtype=torch.float32))
    assert_close(actual["output 0"], CASE.expected(inputs)["output 0"], 1e-5)


def test_bad_arguments_are_refused():
    inputs = CASE.inputs("cpu")
    changes = {
        "targets is None": {"targets": None},
        "at most S=5 slots, got 6": {"earlier": inputs["earlier"].repeat(1, 2, 1)},
        "temperatures must be": {"temperatures": inputs["temperatures"] * 0},
    }
    for message, change in changes.items():
        with pytest.raises(ValueError, match=message):
            read_slots(**inputs | change)
