"""The references of the two scans take a short sequence token by token, and not in chunks."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from slotfuse import gated_scan, use_backend
from slotfuse.reference.chunks import Chunks
from slotfuse.testing import TOLERANCE
from slotfuse.testing.slots import GSA, SCAN

LENGTHS = st.integers(1, 32)


@pytest.fixture(autouse=True)
def _no_chunks(monkeypatch):
    monkeypatch.delattr(Chunks, "split")
    with use_backend("reference"):
        yield


@given(LENGTHS, st.sampled_from([None, "shared", "each"]), st.sampled_from(list(TOLERANCE)))
def test_the_scan_matches_its_definition(device, length, state, dtype):
    SCAN.check(SCAN.inputs(device, dtype, T=length, state=state))


@given(LENGTHS, st.booleans(), st.booleans(), st.sampled_from(list(TOLERANCE)))
def test_the_attention_matches_its_definition(device, length, before, per_head, dtype):
    GSA.check(GSA.inputs(device, dtype, T=length, before=before, per_head=per_head))


def test_the_slots_of_one_token_give_gradients_of_zero(device):
    gates, values = (torch.rand(2, 1, 3, device=device, requires_grad=True) for _ in range(2))
    slots, _ = gated_scan(gates, values)
    assert slots.is_contiguous()
    assert not any(x.any() for x in torch.autograd.grad(slots.sum(), [gates, values]))


def test_a_slot_wiped_by_minus_infinity(device):
    inputs = GSA.inputs(device, T=5)
    inputs["log_keep"][:, 2, 1] = -torch.inf
    assert not GSA.check(inputs)["d_log_keep"][:, 2, 1].any()


@pytest.mark.parametrize("case", [SCAN, GSA], ids=lambda case: case.name)
@pytest.mark.parametrize("sizes", [{"B": 0}, {"M": 1}])
def test_every_result_is_a_tensor_of_its_own(case, sizes, device):
    inputs = case.inputs(device, **case.tiny | sizes)
    expected = [x.clone() for x in case.op(**inputs)]
    for result in case.op(**inputs):
        assert result.is_contiguous()
        result.fill_(torch.nan)
    assert all(map(torch.equal, case.op(**inputs), expected))
