"""The numerical corners of `gated_slot_attention`, and the checks on both attentions."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

import slotfuse
from slotfuse.precision import log_keep_floor
from slotfuse.testing import assert_close, randn
from slotfuse.testing.gates import definition as gates_definition
from slotfuse.testing.slots import ATTENTION, GSA, STEP, gsa, gsa_definition

pytestmark = pytest.mark.usefixtures("nan_filled_allocations", "scans_in_chunks")
both_orders = pytest.mark.parametrize("before", [True, False], ids=["before", "after"])
ONE_HEAD = {"B": 1, "H": 1, "M": 3}


@both_orders
@pytest.mark.parametrize(("log_keep", "length"), [(-2, 130), (-26, 34), (-1e4, 34)])
def test_strong_decay_does_not_overflow(log_keep, length, before, backend, device):
    inputs = GSA.inputs(device, T=length, before=before, **ONE_HEAD)
    inputs["log_keep"].fill_(log_keep)
    actual, expected = GSA.run(inputs), GSA.expected(inputs)
    if not before and log_keep < log_keep_floor(torch.float32):
        # The initial state is wiped before its first read, down to the floor of 2^-30.
        for name in ("d_keys", "d_values"):
            assert (actual.pop(name).cpu() - expected.pop(name)).abs().max() < 2**-30
    GSA.judge(inputs, actual, expected)


@pytest.mark.parametrize("token", [0, 31, 32, 64])
def test_a_slot_wiped_by_minus_infinity(token, backend, device):
    inputs = GSA.inputs(device, T=66, before=token % 64 == 0, **ONE_HEAD)
    inputs["log_keep"][:, token, 1] = -torch.inf
    assert not GSA.check(inputs)["d_log_keep"][:, token, 1].any()


def test_tiny_gradients_survive_strong_decay(backend, device):
    inputs = GSA.inputs(device, T=32, **ONE_HEAD)
    inputs["log_keep"].fill_(-6)
    GSA.check(inputs, cotangents=lambda outputs: [torch.full_like(outputs[0], 2**-60), None, None])


def from_logits(attend, gates):
    def op(route_logits, eta_logits, **inputs):
        write, log_keep = gates(route_logits, eta_logits)
        return attend(write=write, log_keep=log_keep, **inputs)

    return op


FROM_LOGITS = replace(
    GSA,
    op=from_logits(gsa, slotfuse.slot_gates),
    definition=from_logits(gsa_definition, gates_definition),
    scales=lambda inputs, expected: {},
)


def with_winners(winner, margin, eta, before):
    """CDM's head size and slots, with one slot taking each token's write."""
    inputs = GSA.make(B=1, T=len(winner), M=16, Dk=48, Dv=48, before=before)
    route = 0.1 * randn(*inputs.pop("write").shape) + margin * torch.eye(16)[winner]
    del inputs["log_keep"]
    return inputs | {"route_logits": route, "eta_logits": 0.1 * randn(1, len(winner), 1) + eta}


@both_orders
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("winners", [1, 16])
def test_gate_logits_with_one_slot_at_099(winners, dtype, before, backend, device):
    inputs = with_winners(torch.randint(winners, (64,)), 8, 5.3, before)
    write, _ = gates_definition(inputs["route_logits"], inputs["eta_logits"])
    assert write.amax(-1).mean().item() == pytest.approx(0.99, abs=1e-3)
    FROM_LOGITS.check(GSA.cast(inputs, device, dtype))


def test_saturated_gates_give_the_right_outputs_and_finite_gradients(backend, device):
    inputs = GSA.cast(with_winners(torch.randint(2, (34,)), 120, 20, True), device)
    actual, expected = FROM_LOGITS.run(inputs), FROM_LOGITS.expected(inputs)
    for name in actual:
        assert actual[name].isfinite().all(), name
        if "logits" not in name:  # whose true gradients vanish
            assert_close(actual[name], expected[name], name=name)


@pytest.mark.parametrize("case", [GSA, STEP, ATTENTION], ids=lambda case: case.name)
def test_padded_slots_get_no_attention_when_all_logits_are_very_negative(case, backend, device):
    inputs = case.make(M=3)
    inputs["q"][..., 0] = -40
    for name in {"k", "keys"} & inputs.keys():
        inputs[name][..., 0] = 10
    if "write" in inputs:
        inputs["log_keep"] = (-inputs["write"]).log1p()
    inputs = case.cast(inputs, device)
    assert_close(case.run(inputs)["output 0"], case.expected(inputs)["output 0"])


@pytest.mark.parametrize("case", [GSA, STEP, ATTENTION], ids=lambda case: case.name)
def test_float32_is_not_rounded_to_tf32(case, backend, device):
    inputs = case.inputs(device, M=1)
    for name in {"v", "values"} & inputs.keys():
        inputs[name].fill_(1 + 2**-12)
    assert_close(case.run(inputs)["output 0"], case.expected(inputs)["output 0"], 2e-6)


def test_tf32_is_used_where_the_user_allows_it(device, request):
    inputs = ATTENTION.inputs(device, M=1)
    inputs["v"].fill_(1 + 2**-12)
    torch.set_float32_matmul_precision("high")
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    with slotfuse.use_backend("kernel"):
        assert (ATTENTION.op(**inputs) == 1).all()


def test_gates_and_state_in_bfloat16(backend, device):
    inputs = GSA.inputs(device, torch.bfloat16)
    inputs |= {name: inputs[name].bfloat16() for name in ("write", "log_keep", "keys", "values")}
    assert GSA.check(inputs)["output 1"].dtype == torch.float32


def test_a_step_is_one_launch(device, monkeypatch):
    from triton.runtime.jit import KernelInterface

    launches = []
    monkeypatch.setattr(
        KernelInterface, "__getitem__", lambda kernel, _: launches.append(kernel) or Mock()
    )
    with slotfuse.use_backend("kernel"):
        STEP.op(**STEP.inputs(device))
    assert len(launches) == 1


@pytest.mark.parametrize("leading", [(), (2, 3), (1, 2, 2)])
def test_slot_attention_takes_any_leading_dimensions(leading, backend, device):
    inputs = {
        "q": randn(*leading, 2, 4),
        "k": randn(*leading, 3, 1, 4),
        "v": randn(*leading, 3, 1, 5),
    }
    ATTENTION.check(ATTENTION.cast(inputs, device))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": torch.zeros(2, 4, 3, 6)}, ValueError, "got H = 3 and G = 2"),
        ({"k": torch.zeros(2, 4, 2, 5)}, ValueError, r"k must have shape \[B=2, T=4, G, Dk=6\]"),
        ({"v": torch.zeros(2, 4, 2, 7).half()}, TypeError, "v must have dtype torch.float32"),
        ({"write": torch.zeros(2, 4, 4, 5)}, ValueError, r"write must .* or \[B=2, T=4, G=2, M\]"),
        ({"log_keep": torch.zeros(2, 4, 2, 5)}, ValueError, "log_keep must have shape"),
        ({"initial_state": torch.zeros(2, 5, 2, 6)}, TypeError, r"pair \(keys, values\)"),
        ({"initial_state": (torch.zeros(2, 2, 5, 6),) * 2}, ValueError, r"initial_state\[0\]"),
        ({"read_before_write": "after"}, TypeError, "must be a bool, got 'after'"),
        ({"scale": torch.ones(())}, TypeError, "scale must be a number"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    inputs = GSA.inputs("cpu", T=4, H=4, G=2, state=None)
    with pytest.raises(error, match=message):
        slotfuse.gated_slot_attention(**inputs | change)


def test_beyond_the_kernels_limits_the_reference_runs(device):
    inputs = GSA.inputs(device, T=3, M=129)
    with slotfuse.use_backend("kernel"), pytest.raises(RuntimeError, match="at most 128 slots"):
        GSA.op(**inputs)
    GSA.check(inputs)
