"""The faults that only a GPU can show, for every case."""

import pytest
import torch

from slotfuse import use_backend
from slotfuse.testing import (
    all_cases,
    as_tuple,
    assert_identical,
    map_tensors,
    results,
    seeded_cotangents,
)

CASES = all_cases()
pytestmark = pytest.mark.gpu


@pytest.fixture(params=CASES, ids=lambda case: case.name)
def case(request):
    return request.param


@pytest.fixture(autouse=True)
def _kernels():
    with use_backend("kernel"):
        yield


def usual_inputs(case, device="cuda"):
    return case.inputs(device, torch.bfloat16, **case.tiles[0])


@pytest.mark.usefixtures("nan_filled_allocations")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("case", "sizes"),
    [pytest.param(c, sizes, id=f"{c.name}-{sizes}") for c in CASES for sizes in c.tiles],
)
def test_every_tile_setting(case, sizes, dtype):
    def cotangents(outputs):
        # Without a loss scale, the gradient of a mean over a large graph underflows in float16.
        return [1024 * x if x.ndim == 1 else x for x in seeded_cotangents(outputs)]

    case.check(case.inputs("cuda", dtype, **sizes), cotangents=cotangents)


def test_twenty_reruns_are_identical(case):
    inputs = usual_inputs(case)
    first = case.run(inputs)
    for _ in range(20):
        assert_identical(case.run(inputs), first)


def test_a_captured_graph_follows_its_inputs(case):
    static = usual_inputs(case)
    cotangents = seeded_cotangents(as_tuple(case.op(**static)))

    def step():
        leaves = case.leaves(static)
        return results(leaves, as_tuple(case.op(**leaves)), cotangents)

    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    fresh = usual_inputs(case)
    map_tensors(lambda name, tensor: tensor.copy_(fresh[name]), static)
    graph.replay()
    assert_identical(replayed, step())


def test_a_side_stream_behind_a_slow_producer(case):
    inputs = usual_inputs(case)
    expected, late = case.run(inputs), map_tensors(lambda _, x: torch.zeros_like(x), inputs)
    cotangents = seeded_cotangents(as_tuple(case.op(**inputs)))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        map_tensors(lambda name, tensor: tensor.copy_(inputs[name]), late)
        actual = case.run(late, cotangents=lambda outputs: cotangents)
    torch.cuda.synchronize()
    assert_identical(actual, expected)


def test_a_device_that_is_not_the_current_one(case):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    case.check(usual_inputs(case, "cuda:1"))
