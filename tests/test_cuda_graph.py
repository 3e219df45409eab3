"""Graphs that live and die side by side: on a GPU, and over a model of PyTorch's bookkeeping."""

import gc
import threading
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from slotfuse import cuda_graph
from slotfuse.cuda_graph import CapturedStep

GPU = torch.device("cuda", 0)


@dataclass
class Workspace:
    pool: object  # that of the graph being captured when it was allocated, or None
    freed: bool = False


class Graph:
    def __init__(self, cuda):
        self.cuda, self.pool, self.stream, self.workspaces = cuda, object(), None, []

    def replay(self):
        for workspace in self.workspaces:
            assert workspace.pool is self.pool or not workspace.freed, "uses freed memory"

    def reset(self):
        self.cuda.destroyed_in_a_capture |= self.cuda.capture is not None
        if self.cuda.frees_workspaces and self.stream in self.cuda.workspaces:
            self.cuda.workspaces.pop(self.stream).freed = True
        self.stream = None

    __del__ = reset


class Stream:
    waited_for = None

    def wait_stream(self, other):
        self.waited_for = other


class Cuda:
    """Stands in for `torch.cuda`. A stream's first product allocates its workspace, and with
    `frees_workspaces` destroying a graph frees that of its stream, as in `CUDAGraph::reset`."""

    def __init__(self, frees_workspaces):
        self.frees_workspaces, self.destroyed_in_a_capture = frees_workspaces, False
        self.workspaces, self.capture, self.current = {}, None, Stream()
        self.CUDAGraph = partial(Graph, self)
        self.device, self.current_device = nullcontext, lambda: "cpu"
        self.current_stream = lambda: self.current

    @contextmanager
    def stream(self, stream):
        previous, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = previous

    @contextmanager
    def graph(self, graph, stream, capture_error_mode):
        self.capture, graph.stream = graph, stream
        try:
            with self.stream(stream):
                yield
        finally:
            self.capture = None

    def product(self):
        fresh = Workspace(self.capture and self.capture.pool)
        workspace = self.workspaces.setdefault(self.current, fresh)
        if self.capture:
            self.capture.workspaces.append(workspace)
        return workspace


def modelled_cuda(monkeypatch, frees_workspaces=True):
    cuda, side = Cuda(frees_workspaces), Stream()
    monkeypatch.setattr(cuda_graph, "torch", SimpleNamespace(cuda=cuda, empty=torch.empty))
    monkeypatch.setattr(cuda_graph, "_side_stream", lambda index: side)
    return cuda


@pytest.mark.parametrize("frees_workspaces", [True, False])
@given(events=st.lists(st.tuples(st.sampled_from(["call", "call", "drop"]), st.integers(0, 2))))
@example(events=[("call", 0), ("call", 0), ("call", 1), ("call", 1), ("drop", 1), ("call", 0)])
@example(events=[("call", 0), ("call", 1), ("call", 0), ("call", 1), ("drop", 0), ("call", 1)])
def test_no_order_of_captures_and_deaths_frees_a_live_workspace(
    frees_workspaces, events, monkeypatch
):
    cuda, steps = modelled_cuda(monkeypatch, frees_workspaces), {}
    elsewhere = cuda.product()
    for event, index in events:
        if event == "drop":
            steps.pop(index, None)
        else:
            steps.setdefault(index, CapturedStep(cuda.product, GPU, warmup=1))()
    assert not elsewhere.freed
    assert all(workspace.pool is None for workspace in cuda.workspaces.values())


def test_the_collector_destroys_no_graph_during_a_capture(monkeypatch):
    cuda = modelled_cuda(monkeypatch)
    gc.collect()  # so that what follows is young, and the next collection looks at it
    old = [CapturedStep(cuda.product, GPU, warmup=0)]
    old[0]()

    def make_garbage():
        cycle = [old.pop()]
        cycle.append(cycle)
        del cycle
        return [[] for _ in range(20 * gc.get_threshold()[0])]

    CapturedStep(make_garbage, GPU, warmup=0)()
    assert not cuda.destroyed_in_a_capture
    assert gc.isenabled()


@pytest.mark.parametrize("collecting", [True, False])
def test_a_failed_capture_restores_the_stream_and_the_collector(collecting, monkeypatch):
    cuda = modelled_cuda(monkeypatch)
    stream = cuda.current
    (gc.enable if collecting else gc.disable)()
    try:
        with pytest.raises(ZeroDivisionError):
            CapturedStep(lambda: 1 / 0, GPU, warmup=0)()
        assert gc.isenabled() == collecting
    finally:
        gc.enable()
    assert cuda.current is stream


def test_the_callers_stream_waits_for_a_step_that_failed_halfway(monkeypatch):
    cuda = modelled_cuda(monkeypatch)
    with pytest.raises(ZeroDivisionError):
        CapturedStep(lambda: 1 / 0, GPU, warmup=1)()
    assert cuda.current.waited_for is cuda_graph._side_stream(0)


def test_another_threads_warm_up_stays_out_of_a_capture(monkeypatch):
    cuda, captured_by = modelled_cuda(monkeypatch), []
    other = threading.Thread(target=CapturedStep(lambda: captured_by.append(cuda.capture), GPU))
    CapturedStep(lambda: (other.start(), other.join(0.05)), GPU, warmup=0)()
    other.join()
    assert captured_by == [None]


@pytest.mark.gpu
def test_a_graph_outlives_more_graphs_than_there_are_streams():
    # A long inner dimension makes cuBLAS split the sum, and keep the parts in its workspace.
    x = torch.randn(32768, 640, device=GPU, dtype=torch.bfloat16)
    survivor = CapturedStep(lambda: x.T @ x, GPU, warmup=1)
    expected = survivor().clone()
    survivor()
    for _ in range(40):
        passing = CapturedStep(lambda: x.T @ x, GPU, warmup=1)
        passing(), passing()
        del passing
        torch.cuda.empty_cache()
        bystanders = [torch.zeros(2**23, device=GPU) for _ in range(4)]
        torch.testing.assert_close(survivor(), expected)
        assert not any(bystander.any() for bystander in bystanders)


@pytest.mark.gpu
def test_dead_graphs_leave_no_memory_behind():
    x, reserved = torch.randn(512, 512, device=GPU), []
    for _ in range(5):
        step = CapturedStep(lambda: x @ x, GPU, warmup=1)
        step(), step()
        del step
        torch.cuda.empty_cache()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] <= reserved[1]
