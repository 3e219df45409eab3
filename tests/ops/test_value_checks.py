"""Values that are out of range are refused where the host can read them for free."""

import pytest
import torch

from slotfuse import use_backend
from slotfuse.fla import chunk_gsa
from slotfuse.testing import case_named

OUT_OF_RANGE = [
    ("gated_slot_attention", "log_keep", 0.5, "at most 0"),
    ("gated_slot_attention", "log_keep", torch.inf, "at most 0"),
    ("gated_scan", "gates", 1.5, "from 0 to 1"),
    ("gated_scan", "gates", -0.25, "from 0 to 1"),
    ("belt_shift", "shift_prob", 1.5, "from 0 to 1"),
    ("belt_shift", "shift_prob", -0.25, "from 0 to 1"),
    ("rope", "positions", 8, "from 0 to 7"),
    ("rms_norm_rope", "positions", -1, "from 0 to 7"),
]


def ending_in(name, argument, value, **sizes):
    case = case_named(name)
    inputs = case.inputs("cpu", **sizes)
    inputs[argument].view(-1)[-1] = value
    return case, inputs


@pytest.mark.parametrize(("name", "argument", "value", "expected"), OUT_OF_RANGE)
def test_a_value_out_of_range_is_named(name, argument, value, expected):
    case, inputs = ending_in(name, argument, value)
    with pytest.raises(ValueError, match=f"{name}: {argument} must be {expected}, got {value}"):
        case.op(**inputs)


def test_chunk_gsa_names_its_own_argument():
    x = torch.ones(1, 2, 1, 4)
    with pytest.raises(ValueError, match=r"chunk_gsa: g must be at most 0, got 1\.0"):
        chunk_gsa(x, x, x, x, x)


@pytest.mark.parametrize(
    ("name", "argument", "value"),
    [("gated_slot_attention", "log_keep", x) for x in (0, -torch.inf)]
    + [("gated_scan", "gates", x) for x in (0, 1)]
    + [("belt_shift", "shift_prob", x) for x in (0, 1)]
    + [("rope", "positions", x) for x in (0, 7)],
)
def test_the_ends_of_a_range_are_in_it(name, argument, value):
    case, inputs = ending_in(name, argument, value)
    assert case.op(**inputs)[0].isfinite().all()


def test_nan_passes_and_hides_no_other_value():
    case, inputs = ending_in("gated_scan", "gates", torch.nan)
    assert case.op(**inputs)[1].isnan().any()
    inputs["gates"][0, 0, 0] = 2
    with pytest.raises(ValueError, match=r"got 2\.0"):
        case.op(**inputs)


def test_values_that_are_never_read_may_be_anything():
    case, inputs = ending_in("gated_scan", "gates", 7, offsets=(0, 3, 9))
    inputs["cu_seqlens"][-1] = 8
    assert case.op(**inputs)[0].isfinite().all()
    case, inputs = ending_in("belt_shift", "shift_prob", 0.5)
    inputs["shift_prob"][:, 0] = 7
    assert case.op(**inputs)[0].isfinite().all()


# Torch 2.16 has no `torch.jit.trace`, but TensorBoard's graphs still use the tracer behind it.
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit.trace`")
@pytest.mark.parametrize("tracer", ["vmap", "jit", "make_fx"])
def test_tracers_are_not_asked_for_values(tracer):
    from torch.fx.experimental.proxy_tensor import make_fx

    from slotfuse import gated_scan, rms_norm

    def function(gates):
        return gated_scan(gates, rms_norm(gates, eps=0))[1]

    ordinary, tiny = torch.rand(1, 3, 2), torch.rand(1, 3, 2) * 1e-25
    traced = {
        "vmap": lambda: lambda x: torch.vmap(function)(x[None])[0],
        "jit": lambda: torch.jit._trace.trace(function, ordinary),
        "make_fx": lambda: make_fx(function)(ordinary),
    }
    with use_backend("reference"):
        torch.testing.assert_close(traced[tracer]()(tiny), function(tiny), atol=0, rtol=1e-5)
