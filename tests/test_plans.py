"""A replayed call does what the function would have done, and serves no other signature."""

import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from slotfuse import plans, rms_norm, use_backend
from slotfuse.plans import planned
from slotfuse.recording import RECORDING, record
from slotfuse.testing import all_cases, assert_identical, map_tensors

RUNS_BEFORE_A_REPLAY = 2


def launch(kernel, *args):
    """What a launcher does, for a `kernel` in plain PyTorch."""
    recording = RECORDING.get()
    if recording is None:
        return kernel(*args)
    with recording.paused():
        kernel(*args)
        return recording.add_launch(kernel, args)


@pytest.fixture
def counted():
    """A planned function that has a plan for ``(torch.zeros(4, 4), 1)``, and its list of runs."""
    runs = []
    function = planned(lambda x, option: runs.append(None) or x.new_empty(x.shape))
    for _ in range(RUNS_BEFORE_A_REPLAY):
        function(torch.zeros(4, 4), 1)
    runs.clear()
    return function, runs


def test_a_repeated_call_is_replayed_into_new_memory(counted):
    function, runs = counted
    first, second = (function(torch.ones(4, 4), 1) for _ in range(2))
    assert not runs
    assert first.shape == (4, 4)
    assert first.data_ptr() != second.data_ptr()


OTHER_CALLS = {
    "shape": (torch.zeros(3, 4), 1),
    "strides": (torch.zeros(4, 4).T, 1),
    "broadcast": (torch.zeros(4).expand(4, 4), 1),
    "alignment of 4": (torch.zeros(17)[1:].view(4, 4), 1),
    "alignment of 8": (torch.zeros(18)[2:].view(4, 4), 1),
    "dtype": (torch.zeros(4, 4, dtype=torch.int32), 1),
    "device": (torch.zeros(4, 4, device="meta"), 1),
    **{f"option {x!r}": (torch.zeros(4, 4), x) for x in (2, 1.0, True, None, torch.float32)},
    "a tensor for an option": (torch.zeros(4, 4), torch.tensor(1)),
}


@pytest.mark.parametrize("args", OTHER_CALLS.values(), ids=OTHER_CALLS)
def test_a_plan_serves_no_other_call(args, counted):
    function, runs = counted
    function(*args)
    assert len(runs) == 1


def test_a_plan_serves_no_other_tf32_setting(counted, matmul_settings):
    function, runs = counted
    matmul_settings.fp32_precision = "tf32"
    function(torch.zeros(4, 4), 1)
    assert len(runs) == 1


def test_forcing_a_tile_setting_drops_the_plans_at_both_ends(counted):
    from slotfuse.triton_kernels import launch, tuning  # noqa: F401

    function, runs = counted
    with tuning.TileRule("a rule", tuple, {"warps": [1]}).forcing(warps=1):
        for _ in range(RUNS_BEFORE_A_REPLAY + 1):
            function(torch.zeros(4, 4), 1)
    function(torch.zeros(4, 4), 1)
    assert len(runs) == RUNS_BEFORE_A_REPLAY + 1


def test_the_number_of_plans_is_bounded(counted):
    function, _ = counted
    for option in range(3 * plans.MAX_PLANS):
        function(torch.zeros(1), option)
        assert len(plans._tables[-1]) <= plans.MAX_PLANS


def test_a_plan_keeps_no_tensor_alive(device):
    x = torch.ones(2, 8, device=device)
    with use_backend("kernel"):
        tensors = [x, *(rms_norm(x) for _ in range(RUNS_BEFORE_A_REPLAY + 1))]
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
    del x, tensors
    gc.collect()  # Triton's interpreter leaves cycles
    with use_backend("kernel"):
        rms_norm(torch.ones(1, device=device))  # and the tests' checks hold its last launch
    assert [storage() for storage in storages] == [None] * 4


def test_a_recording_needs_no_collector_to_free_its_tensors():
    gc.disable()
    try:
        storage = weakref.ref(record(torch.empty_like, [torch.ones(3)]).result.untyped_storage())
        assert storage() is None
    finally:
        gc.enable()


def test_one_tensor_passed_twice_is_two_arguments():
    x = torch.ones(2)
    replay = record(lambda a, b: torch.add(a, b, alpha=10), [x, x]).replay
    assert replay(x, 2 * x).tolist() == [21, 21]


def test_writes_into_views_are_repeated():
    def function(x):
        out = x.new_zeros(3)
        out[0] = x[1]
        torch.add(out[0], x[0], out=out[1])
        return out

    assert record(function, [torch.ones(2)]).replay(torch.tensor([2.0, 3])).tolist() == [3, 5, 0]


VIEWS = [
    lambda x: x[1:],
    lambda x: x.transpose(0, -1),
    lambda x: x.reshape(-1),
    lambda x: x.contiguous(),
    lambda x: x[None].expand(2, *x.shape),
    lambda x: x[None].unbind()[0],
    lambda x: x.chunk(2)[-1],
    lambda x: x.to(torch.float64),
    lambda x: torch.empty_like(x).copy_(x),
]


@given(steps=st.lists(st.sampled_from(VIEWS), max_size=3))
def test_a_kernel_finds_the_same_values_behind_any_views_and_copies(steps):
    def kernel(source, shape, strides, out):
        out.copy_(source.as_strided(shape, strides))

    def function(x):
        for step in steps:
            x = step(x)
        out = x.new_empty(x.shape)
        launch(kernel, x, x.shape, x.stride(), out)
        return out

    replay = record(function, [torch.randn(6, 5)]).replay
    x = torch.randn(7, 6, 5)[4]
    assert torch.equal(replay(x), function(x))


class Pair(NamedTuple):
    first: object
    second: object


def test_the_result_keeps_its_structure():
    def function(x):
        return [Pair(x.new_empty(()), (x.new_empty(3, 1).T, None))]

    (result,) = record(function, [torch.ones(1)]).replay(torch.ones(1))
    assert (result.first.shape, result.second[0].shape, result.second[1]) == ((), (1, 3), None)


ELSEWHERE = torch.ones(2)
UNREPEATABLE = {
    "reads a value": lambda x: x.new_empty(int(x[0])),
    "branches on a value": lambda x: x.new_empty(1 if x[0] else 2),
    "slices by a value": lambda x: x[: x[0].to(torch.int64)],
    "allocates by a value": lambda x: x.new_empty(x[0].to(torch.int64)),
    "takes an address": lambda x: launch(id, x.data_ptr()),
    "takes an offset": lambda x: launch(id, x.storage_offset()),
    "follows autocast": lambda x: x @ x,
    "uses a tensor from elsewhere": lambda x: launch(id, ELSEWHERE),
    "hides a tensor in an object": lambda x: launch(id, SimpleNamespace(base=x)),
    "calls a planned function": planned(torch.empty_like),
}


@pytest.mark.parametrize("function", UNREPEATABLE.values(), ids=UNREPEATABLE)
def test_what_cannot_be_repeated_is_not_replayed(function):
    assert record(function, [torch.ones(2)]).replay is None


def test_a_function_without_a_plan_keeps_running():
    function = planned(lambda x: x.new_zeros(int(x)))
    assert [len(function(torch.tensor(size))) for size in range(5)] == [0, 1, 2, 3, 4]


def test_an_error_ends_the_recording():
    with pytest.raises(ZeroDivisionError):
        record(lambda: 1 / 0, [])
    assert RECORDING.get() is None


def test_another_threads_launches_are_not_recorded():
    launched = []

    def function():
        ThreadPoolExecutor().submit(launch, launched.append, "elsewhere").result()
        launch(launched.append, "here")

    record(function, []).replay()
    assert launched == ["elsewhere", "here", "here"]


def off_alignment(tensor):
    return torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view(tensor.shape)


def transposed(tensor):
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


@pytest.mark.usefixtures("nan_filled_allocations")
@pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.name)
def test_every_op_is_replayed_exactly_on_new_values_in_each_layout(case, device, monkeypatch):
    def run(layout, inputs):
        return case.run(map_tensors(lambda _, tensor: layout(tensor), inputs))

    def must_give_a_replay(function, args):
        recorded = record(function, args)
        assert recorded.replay, f"{function.__qualname__} does what a recording cannot repeat"
        return recorded

    layouts = [torch.clone, off_alignment, transposed]
    checked, recorded = (case.inputs(device, **case.tiny) for _ in range(2))
    with use_backend("kernel"):
        expected = []
        for layout in layouts:
            plans.forget_plans()
            expected.append(run(layout, checked))
        monkeypatch.setattr(plans, "record", must_give_a_replay)
        plans.forget_plans()
        for layout in layouts * RUNS_BEFORE_A_REPLAY:
            run(layout, recorded)
        monkeypatch.setattr(plans, "record", None)
        for layout, results in zip(layouts, expected, strict=True):
            assert_identical(run(layout, checked), results)


def test_direct_launches_of_compiled_kernels():
    """In a process of its own, because this one may have Triton's interpreter on."""
    script = Path(__file__).with_name("direct_launches.py")
    subprocess.run([sys.executable, "-m", "pytest", "-q", "--noconftest", script], check=True)
