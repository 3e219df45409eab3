"""`slotfuse.testing`, the table of ops: nothing is missing from it, and it judges fairly."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import slotfuse
from slotfuse.testing import all_cases, case_named

# These only keep the compiler from unrolling a loop of a fallback.
WITHOUT_A_KERNEL = {"chunk_recurrence", "linear_cross_entropy_fallback"}


class CalledOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "slotfuse":
            self.names.add(op.overloadpacket.__name__)
        return op(*args, **kwargs or {})


def test_the_cases_reach_every_registered_op(device):
    with slotfuse.use_backend("kernel"), CalledOps() as called:
        for case in all_cases():
            case.run(case.inputs(device, **case.tiny))
    assert called.names == set(torch.ops.slotfuse) - WITHOUT_A_KERNEL - {"name"}


def test_inputs_are_made_on_the_default_device_alone():
    """The benchmarks make them on a GPU, where a tensor moved to the CPU would meet the others."""

    class StaysPut(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            assert func not in (torch.Tensor.cpu, torch.Tensor.numpy)
            return func(*args, **kwargs or {})

    for case in all_cases():
        with StaysPut():
            case.make(**case.tiny)


def test_every_public_op_has_a_case_of_its_name():
    names = [case.name for case in all_cases()]
    assert len(set(names)) == len(names)
    modules = {
        name: getattr(getattr(slotfuse, name), "__module__", "") for name in slotfuse.__all__
    }
    ops = {name for name, module in modules.items() if module.startswith("slotfuse.ops.")}
    assert ops - set(names) == {"Graph"}


@pytest.mark.parametrize(("name", "length"), [("gated_scan", 257), ("gated_slot_attention", 601)])
def test_the_probes_of_the_scans_include_long_and_packed_sequences(name, length):
    probes = case_named(name).probes
    assert any(sizes.get("T", 0) >= length for sizes in probes)
    assert any("offsets" in sizes for sizes in probes)


def test_an_unknown_name_is_refused_with_the_known_ones():
    with pytest.raises(ValueError, match=r"one of .*rms_norm.*got 'norm'"):
        case_named("norm")


@pytest.mark.parametrize("name", ["slot_attention", "gated_slot_attention"])
def test_a_gradient_that_cancels_may_hold_rounding_and_no_more(name):
    case = case_named(name)
    inputs = case.inputs("cpu", M=1, Dk=1, Dv=24)
    expected = case.expected(inputs)
    assert not expected["d_q"].any()
    case.judge(inputs, expected | {"d_q": expected["d_q"] + 3e-7}, expected)
    with pytest.raises(AssertionError, match="d_q"):
        case.judge(inputs, expected | {"d_q": expected["d_q"] + 2e-3}, expected)

    inputs = case.inputs("cpu", M=2, Dk=1, Dv=24)
    assert case.scales(inputs, case.expected(inputs)).keys() <= {"d_log_keep"}
