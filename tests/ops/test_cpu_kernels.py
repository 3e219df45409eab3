"""What only the CPU kernels have: instruction sets, threads, and the processes around them."""

import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import slotfuse
from slotfuse import Graph, extension, use_backend
from slotfuse.testing import all_cases, assert_close, assert_identical, case_named

CASES = [case for case in all_cases() if case.toolkit == "extension"]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
    extension.load_cpu_kernels().share_threads(extension._openmp_of_torch())


@pytest.fixture(params=extension.usable_instruction_sets())
def instructions(request, monkeypatch):
    monkeypatch.setattr(
        extension, "load_cpu_kernels", lambda: extension._import_cpu_build(request.param)
    )
    with use_backend("kernel"):
        yield


def test_they_run_by_default():
    features = torch.randn(1, 9, 3)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        slotfuse.algebraic_connectivity(slotfuse.knn_graph(features, 2))
    assert {event.name for event in profile.events() if "empty" not in event.name} <= {
        "aten::detach",
        "detach",
    }


@each_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_every_instruction_set(case, dtype, instructions):
    for sizes in ({}, *case.awkward[-2:]):
        case.check(case.inputs("cpu", dtype, **sizes))


@pytest.mark.parametrize("k", [1, 16, 17, 128, 129, 599])
def test_any_number_of_neighbours_among_many_ties(k, instructions):
    points = torch.randint(9, (1, 600, 2)).float()
    distances = (points[:, :, None] - points[:, None]).square().sum(-1) + 1e3 * torch.eye(600)
    expected = distances.argsort(stable=True)[..., :k]
    assert torch.equal(slotfuse.knn(points, k, metric="euclidean"), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_float_is_read_and_rounded_as_pytorch_does(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    x = torch.stack([values, values[torch.randperm(2**16)], values.roll(1)])[None]
    graph = Graph.from_edge_index(torch.tensor([[0, 0], [1, 2]]))
    expected = slotfuse.laplacian_apply(graph, x.float()).to(dtype)
    actual = slotfuse.laplacian_apply(graph, x)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@each_case
def test_the_bits_do_not_depend_on_the_threads(case, set_threads):
    ties = {"ties": True} if case.name in ("knn", "knn_graph", "evolve_field") else {}
    inputs = case.inputs("cpu", B=3, J=300, **ties)
    set_threads(1)
    expected = case.run(inputs)
    set_threads(3)
    assert_identical(case.run(inputs), expected)
    extension.load_cpu_kernels().share_threads(0)
    assert_identical(case.run(inputs), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="PyTorch has OpenMP on Linux")
def test_they_find_the_openmp_of_pytorch():
    assert extension._openmp_of_torch() != 0


def test_python_runs_while_a_kernel_does():
    """Another thread finds the output half written, which it could not while the GIL was held."""
    features, indices = torch.randn(1, 4096, 64), torch.full((1, 4096, 4), -1)
    arguments = "knn", features, None, 0, torch.empty(1, 64, 4096), indices
    chosen, seen = indices.numpy()[0, :, 0], False
    for _ in range(50):
        chosen[:] = -1
        kernel = threading.Thread(target=extension.launch, args=arguments)
        kernel.start()
        while kernel.is_alive() and not seen:
            seen = chosen[0] >= 0 and chosen[-1] < 0
        kernel.join()
        if seen:
            break
    assert seen


def connectivity_of(points):
    return slotfuse.algebraic_connectivity(slotfuse.knn_graph(points, 8, metric="euclidean"))


def test_python_threads_call_them_at_once(set_threads):
    set_threads(2)
    clouds = torch.randn(8, 2, 200, 3)
    with ThreadPoolExecutor(4) as pool:
        found = torch.stack(list(pool.map(connectivity_of, clouds)))
    assert torch.equal(found.flatten(), connectivity_of(clouds.flatten(0, 1)))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.parametrize("threads", [1, 2])
def test_a_worker_that_is_forked_after_the_threads_have_started(threads, set_threads):
    set_threads(2)
    clouds = torch.randn(4, 400, 3)
    expected = connectivity_of(clouds)
    loader = torch.utils.data.DataLoader(
        clouds,
        batch_size=2,
        collate_fn=lambda some: connectivity_of(torch.stack(some)).tolist(),
        num_workers=1,
        worker_init_fn=lambda _: torch.set_num_threads(threads),
        multiprocessing_context="fork",
        timeout=60,
    )
    assert list(loader) == expected.view(2, 2).tolist()


@pytest.mark.parametrize(
    "name",
    ["normalized_laplacian", "laplacian_apply", "total_variation", "synchrony", "evolve_field"],
)
def test_batched_gradients_still_work_by_default(name):
    case = case_named(name)
    inputs = case.inputs("cpu", torch.float64, **case.tiny)
    (varied,) = case.activations

    def jacobian(op, **options):
        def first_output(x):
            outputs = op(**inputs | {varied: x})
            return outputs[0] if isinstance(outputs, tuple) else outputs

        return torch.autograd.functional.jacobian(first_output, inputs[varied], **options)

    assert_close(jacobian(case.op, vectorize=True), jacobian(case.definition), 1e-9)
