"""One test for each row of the table and each contender: check the result, then measure."""

from functools import lru_cache

import pytest
import torch

from bench.measure import DEVICE, clock, measure, timed
from bench.trial import Missing
from bench.workloads import WORKLOADS

_SECONDS = {"full": 0.4, "quick": 0.2, "tiny": 0.01}


@lru_cache(maxsize=1)
def standard_of(row):
    return WORKLOADS[row.workload].standard(row, DEVICE)


@pytest.mark.benchmark(timer=clock)
def test_speed(benchmark, row, contender, figures, environment, pytestconfig):
    if "compile" in contender:
        torch.compiler.reset()
    try:
        trial, standard = WORKLOADS[row.workload].trial(contender, row, DEVICE), standard_of(row)
        first_call, result = timed(trial.result)
        found = {"error": standard.error_of(result), "first_call_s": first_call}
        del result
        found |= measure(benchmark, trial, _SECONDS[pytestconfig.getoption("selection")])
    except Missing as reason:
        figures["missing"] = str(reason)
    except Exception as error:
        lines = str(error).strip().splitlines() or [""]
        figures["failed"] = f"{type(error).__name__}: {lines[0][:160]}"
        if contender.startswith("slotfuse"):
            raise

    # Outside the handlers, whose tracebacks would keep the contender's tensors alive.
    if "missing" in figures:
        pytest.skip(figures["missing"])
    if "failed" in figures:
        pytest.xfail(figures["failed"])
    if standard.moved_bytes:
        rate = standard.moved_bytes / found.get("kernel_s", found["wall_s"])
        found["copy_share"] = rate / environment["copy_bytes_per_s"]
    if "new" in row.sizes:
        found["tokens_per_s"] = row.sizes["B"] * row.sizes["new"] / found["wall_s"]
    figures.update(found)
    benchmark.extra_info.update(found)
