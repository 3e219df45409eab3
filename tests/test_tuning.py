"""Every tile setting that a sweep may try gives a right result."""

import pytest

from slotfuse import use_backend
from slotfuse.testing import all_cases
from slotfuse.triton_kernels import tuning

CASES = [case for case in all_cases() if case.toolkit == "triton"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
@pytest.mark.parametrize("extreme", [min, max])
@pytest.mark.usefixtures("nan_filled_allocations")
def test_the_extreme_candidates_are_right(case, extreme, device):
    inputs = case.inputs(device, **case.tiny)
    with use_backend("kernel"):
        with tuning.recording() as usual:
            case.run(inputs)
        for name in usual:
            rule = tuning.RULES[name]
            values = {field: extreme(options) for field, options in rule.candidates.items()}
            with rule.forcing(**values), tuning.recording() as chosen:
                case.check(inputs)
            assert chosen[name]._asdict().items() >= values.items()
