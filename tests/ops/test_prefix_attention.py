"""What is particular to `prefix_attention`."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from slotfuse import use_backend
from slotfuse.reuse import reused
from slotfuse.testing import assert_close, assert_identical, case_named

CASE = case_named("prefix_attention")
pytestmark = pytest.mark.usefixtures("nan_filled_allocations")


@given(st.integers(2, 40), st.integers(0, 70), st.sampled_from([2, 6, 32, 34]), st.booleans())
def test_any_sizes(device, tokens, room, size, mask):
    torch.manual_seed(room)
    with use_backend("kernel"):
        CASE.check(CASE.inputs(device, B=1, H=1, T=tokens, P=room, D=size, mask=mask))


def test_nothing_beyond_a_rows_length_is_read(device, backend):
    inputs = CASE.inputs(device, H=1) | {"lengths": torch.tensor([0, 17], device=device)}
    clean = CASE.check(inputs)
    for name in "keys", "values":
        inputs[name][0] = inputs[name][1, 17:] = torch.nan
    assert_identical(CASE.run(inputs), clean)


def test_lengths_are_clamped(device, backend):
    def run(*lengths):
        return CASE.run(inputs | {"lengths": torch.tensor(lengths, device=device)})

    inputs = CASE.inputs(device, H=1)
    assert_identical(run(-3, 2**40), run(0, 21))


def test_a_token_that_sees_nothing_gives_zeros(device, backend):
    inputs = CASE.inputs(device, H=1, mask=True)
    inputs["mask"][:, 4] = False
    assert not CASE.check(inputs)["output 0"][:, 4].any()


def test_logits_of_thousands(device, backend):
    inputs = CASE.inputs(device, torch.float64, H=1, P=70)
    inputs["qkv"][:, :, 0] *= 1000
    assert_close(CASE.op(**inputs), CASE.expected(inputs)["output 0"], 1e-9)


@pytest.mark.parametrize("names", [("keys", "values"), ("values",)])
def test_a_reused_prefix_gets_the_gradient_of_every_call(device, backend, names):
    def three_times(op, share=lambda x: x):
        def function(**inputs):
            inputs |= {name: share(inputs[name]) for name in names}
            return tuple(op(**inputs | {"lengths": inputs["lengths"] // n}) for n in (1, 2, 3))

        return function

    inputs = CASE.inputs(device, H=1, T=3)
    expected = CASE.run(CASE.cast(inputs, "cpu", torch.float64), three_times(CASE.definition))
    CASE.judge(inputs, CASE.run(inputs, three_times(CASE.op, reused)), expected)


def test_a_prefix_that_needs_no_gradient(device, backend):
    inputs = CASE.inputs(device, H=1)
    prefix = {name: inputs[name] for name in ("keys", "values")}
    actual = CASE.run(inputs, lambda **leaves: CASE.op(**leaves | prefix))
    assert_close(actual["d_qkv"], CASE.expected(inputs)["d_qkv"])


def test_bad_arguments_are_refused(device):
    inputs = CASE.inputs("cpu", mask=True)
    changes = {
        "D must be even, got 23": {"qkv": inputs["qkv"][..., 1:]},
        r"mask must have shape \[T=9, P\+T=30\]": {"mask": inputs["mask"][..., 1:]},
        "lengths must have shape": {"lengths": inputs["lengths"][:, None]},
    }
    for message, change in changes.items():
        with pytest.raises(ValueError, match=message):
            CASE.op(**inputs | change)
    with use_backend("kernel"), pytest.raises(RuntimeError, match="head sizes up to 128"):
        CASE.op(**CASE.inputs(device, D=130))
