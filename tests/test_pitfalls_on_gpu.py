"""The faults that only a GPU can show, for every case."""

import gc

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
    case.check(case.inputs("cuda", dtype, **sizes))


def check_last_sample_of(case, inputs, copies):
    """Repeats the batch, and holds its last copy to the result of the batch alone."""
    if case.is_loss:  # a mean would shrink each sample's gradient
        inputs = inputs | {"reduction": "sum"}
    alone = case.run(inputs)

    def repeat(tensor):
        return tensor.repeat(copies, *[1] * (tensor.ndim - 1))

    def cotangents(outputs):
        if case.is_loss:
            return seeded_cotangents(outputs)
        return list(map(repeat, seeded_cotangents([x[: len(x) // copies] for x in outputs])))

    many = map_tensors(
        lambda name, x: repeat(x) if name in case.batched and len(x) == 2 else x, inputs
    )
    together = case.run(many, cotangents=cotangents)
    names = [name for name in alone if together[name].shape != alone[name].shape]
    last = {name: together[name][-len(alone[name]) :] for name in names}
    case.judge(inputs, last, {name: alone[name].cpu() for name in names})


def test_more_samples_than_a_grid_axis_holds(case):
    check_last_sample_of(case, case.inputs("cuda", **case.tiny), 32_769)


@pytest.mark.slow
def test_more_than_two_billion_elements(case):
    gc.collect()
    torch.cuda.empty_cache()  # the driver counts what the allocator has cached as used
    if torch.cuda.mem_get_info()[0] < 70 * 2**30:
        pytest.skip("needs 70 GiB of GPU memory")
    inputs = usual_inputs(case)
    if case.is_loss:  # with the usual vocabulary, that many tokens would take minutes
        inputs = case.inputs("cuda", torch.bfloat16, D=512, V=64)
    tensors = [*case.run(inputs).values(), *(inputs[k] for k in case.batched if k in inputs)]
    largest = max(x.numel() for x in tensors if x is not None and x.shape[:1] == (2,))
    check_last_sample_of(case, inputs, 2**31 // largest + 2)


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
