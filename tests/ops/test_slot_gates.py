import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from slotfuse import slot_gates
from slotfuse.testing import randn
from slotfuse.testing.gates import GATES, RATED_GATES


def one_winner(margin, eta, device):
    route = randn(2, 4, 5)
    route[..., 1] += margin
    return GATES.cast({"route_logits": route, "eta_logits": randn(2, 4, 1) + eta}, device)


@pytest.mark.parametrize(("margin", "eta"), [(7, 6), (14, 14), (0, -15), (0, 18)])
def test_extreme_gates_keep_their_relative_accuracy(margin, eta, backend, device):
    GATES.check(one_winner(margin, eta, device))


@pytest.mark.parametrize(("margin", "rate"), [(3, -20), (7, 3), (14, 12)])
def test_extreme_rates_keep_their_relative_accuracy(margin, rate, backend, device):
    rates = {"rate_logits": (randn(5) + rate).to(device, torch.float32)}
    RATED_GATES.check(one_winner(margin, 14, device) | rates)


def test_a_saturated_gate_is_floored_and_has_finite_gradients(backend, device):
    found = GATES.run(one_winner(120, 40, device))
    assert all(x.isfinite().all() for x in found.values())
    assert found["output 1"][..., 1].tolist() == [pytest.approx([-30 * math.log(2)] * 4)] * 2


def test_a_slot_masked_with_minus_infinity_is_never_written(backend, device):
    inputs = GATES.inputs(device)
    inputs["route_logits"][..., 0] = -torch.inf
    found = GATES.check(inputs)
    assert not found["output 0"][..., 0].any()
    assert not found["output 1"][..., 0].any()


@given(
    shape=st.lists(st.integers(1, 4), max_size=3), slots=st.integers(1, 20), spread=st.floats(0, 30)
)
def test_what_is_written_and_what_is_kept_add_up_to_one(shape, slots, spread, backend, device):
    route, eta = (spread * torch.randn(*shape, n, device=device) for n in (slots, 1))
    write, log_keep = slot_gates(route, eta)
    torch.testing.assert_close(write + log_keep.exp(), torch.ones_like(write))
    torch.testing.assert_close(write.sum(-1, keepdim=True), eta.sigmoid())


def test_eta_needs_its_trailing_dimension():
    with pytest.raises(ValueError, match=r"eta_logits must have shape .*1\], got \[2, 3\]"):
        slot_gates(torch.zeros(2, 3, 4), torch.zeros(2, 3))
