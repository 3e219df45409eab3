"""What the pitfall suite does not cover of `decode_step`: its state, and its positions."""

import pytest
import torch

from slotfuse.ops.decode_step import decode_step
from slotfuse.testing import assert_close, case_named

CASE = case_named("decode_step")


@pytest.mark.parametrize("positions", [[0, 7, 20], [7, 7, 7]], ids=str)
def test_the_cache_is_not_read_from_the_position_on(backend, device, positions):
    inputs = CASE.inputs(device) | {"positions": torch.tensor(positions, device=device)}
    expected = CASE.op(**inputs)[0]
    for row, position in enumerate(positions):
        inputs["keys"][row, position:] = inputs["values"][row, position:] = torch.nan
    assert torch.equal(decode_step(**inputs)[0], expected)


@pytest.mark.parametrize("outside", [-1, 18, 21, 2**40])
def test_a_position_outside_the_cache_or_the_tables_stores_no_key(backend, device, outside):
    inputs = CASE.inputs(device, B=2) | {"positions": torch.tensor([outside, 3], device=device)}
    inputs |= {name: inputs[name][:18] for name in ("cos", "sin")}
    out, _, keys, values, *_ = CASE.op(**inputs)
    assert out[0, 0].isnan().all()
    assert out[1].isfinite().all()
    assert torch.equal(keys[0], inputs["keys"][0])
    assert torch.equal(values[0], inputs["values"][0])


def test_repeated_steps_change_strided_state_in_place(backend, device):
    inputs = CASE.inputs(device, position=0)
    names = "keys", "values", "slot_keys", "slot_values"
    inputs |= {name: inputs[name].mT.contiguous().mT for name in names}
    wide = CASE.cast(inputs, "cpu", torch.float64)
    for _ in range(4):  # the later ones are replayed from a plan
        expected, _, *state = CASE.definition(**wide)
        assert_close(decode_step(**inputs)[0], expected)
        wide |= dict(zip(names, state, strict=True)) | {"positions": wide["positions"] + 1}
        inputs["positions"] = inputs["positions"] + 1
    for name in names:
        assert_close(inputs[name], wide[name], name=name)


def test_bad_arguments():
    inputs = CASE.inputs("cpu")
    with pytest.raises(ValueError, match="H a multiple of G, got D=24, H=3, G=2"):
        decode_step(**inputs | {"qkv": inputs["qkv"][:, :, 1:]})
    with pytest.raises(RuntimeError, match="no derivative"):
        decode_step(**inputs | {"qkv": inputs["qkv"].requires_grad_()})
