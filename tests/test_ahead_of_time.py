"""Every Triton kernel compiles for each GPU, and fits it. None of this needs one."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from slotfuse.testing import all_cases

SHARED_KIB = {"80": 163, "86": 99, "89": 99, "90": 227, "120": 99}
NAMES = [case.name for case in all_cases() if case.toolkit == "triton"]


def compiled(*arguments):
    script = Path(__file__).with_name("ahead_of_time.py")
    done = subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return [json.loads(line) for line in done.stdout.splitlines()]


def assert_fit(kernels, names, architecture):
    assert {kernel["case"] for kernel in kernels} == set(names)
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_KIB[architecture] * 1024, kernel
        assert not kernel["atomics"], f"float atomics make reruns differ: {kernel}"
        # Triton 3.6 has miscompiled small wgmma tiles. Allow one only after it has run on a GPU.
        assert not kernel["wgmma"], kernel


@pytest.mark.parametrize("architecture", ["86", "90"])
def test_the_usual_and_the_largest_sizes_compile(architecture):
    assert_fit(compiled(architecture, "--tiles", "0", "-1"), NAMES, architecture)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("architecture", SHARED_KIB)
def test_every_tile_setting_compiles_in_every_dtype(architecture, name):
    dtypes = ["bfloat16", "float16", "float32", "float64"]
    assert_fit(compiled(architecture, name, "--dtypes", *dtypes), [name], architecture)


def test_new_lengths_and_batch_sizes_compile_next_to_nothing():
    kernels = compiled("90", "--count-variants")
    assert {kernel["case"] for kernel in kernels} == set(NAMES)
    assert [kernel for kernel in kernels if kernel["variants"] > 4] == []
