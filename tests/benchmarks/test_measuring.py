"""How one contender is checked and measured. The GPU's code runs here over stand-ins."""

import ctypes
from collections import Counter
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch

from bench import measure
from bench.rows import CAPTURED, PRODUCTS, SELECTIONS, tiny
from bench.trial import Standard, Trial
from bench.workloads import WORKLOADS, rows_of


@pytest.mark.parametrize("wrong", [torch.ones(4) * 1.1, torch.ones(4) * torch.nan, torch.ones(1)])
def test_a_wrong_result_is_refused(wrong):
    with pytest.raises(AssertionError, match="y "):
        Standard({"y": torch.ones(4)}, 1e-2).error_of({"y": wrong})


def test_peak_memory_is_the_most_held_at_once():
    def run():
        for _ in range(3):
            torch.empty(2**20, dtype=torch.uint8, device=measure.DEVICE)

    assert measure.peak_bytes(run) == 2**20


@pytest.mark.parametrize("selection", ["full", "tiny"])
@pytest.mark.parametrize("kind", ["cuda", "cpu"])
def test_every_workload_is_measured(selection, kind):
    assert {row.workload for row in rows_of(SELECTIONS[selection], kind)} == set(WORKLOADS)


def test_every_target_names_contenders_that_its_row_has():
    for row in [row for rows in SELECTIONS["full"].rows.values() for row in rows()]:
        names = [x for x in WORKLOADS[row.workload].contenders if not x.startswith(row.without)]
        for target in row.targets:
            assert target.contender in names
            versus = (target.versus or "").replace("original", "plain")
            assert any(name.startswith(versus) for name in names), (row, target)


def test_the_floor_of_a_block_repeats_its_products_and_nothing_else():
    row = next(row for row in tiny() if row.workload == "CDM block" and row.targets)
    calls = []
    for contender in "slotfuse", PRODUCTS:
        trial = WORKLOADS[row.workload].trial(contender, row, measure.DEVICE)
        with torch.autograd.profiler.profile() as profile:
            trial.run()
        calls.append(Counter(event.name for event in profile.function_events))
    products = sum(calls[0][f"aten::{name}"] for name in ("mm", "addmm", "addmm_"))
    assert calls[1]["aten::mm"] == products > 0
    assert not calls[1]["aten::mul"]


def test_the_captured_contender_trains_as_the_reference_does(monkeypatch):
    monkeypatch.setattr("bench.workloads.model.need_gpu", lambda: None)
    row = next(row for row in tiny() if row.workload == "CDM training")
    workload = WORKLOADS[row.workload]
    standard = workload.standard(row, measure.DEVICE)
    result = workload.trial(CAPTURED, row, measure.DEVICE).result()
    assert standard.error_of(result) < standard.tolerance


class PretendGpu:
    """Has a clock that only its kernels advance, and that `measure` reads as the wall's too."""

    KERNEL_S, HOST_S = 4e-6, 30e-6

    def __init__(self):
        self.now, self.capturing, self.sync_mode = 0.0, None, "default"

    def launch(self):
        if self.capturing is None:
            self.now += self.HOST_S
        else:
            self.capturing.nodes += 1

    def read_on_host(self):
        assert self.capturing is None, "this would break the capture"
        if self.sync_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        self.now += self.HOST_S

    def CUDAGraph(self, keep_graph):
        def replay():
            self.now += graph.nodes * self.KERNEL_S

        self.graph_made = graph = SimpleNamespace(nodes=0, replay=replay, raw_cuda_graph=lambda: 1)
        return graph

    @contextmanager
    def graph(self, cuda_graph, stream):
        self.capturing = cuda_graph
        yield
        self.capturing = None

    def Event(self, enable_timing):
        event = SimpleNamespace(record=lambda: setattr(event, "at", self.now))
        event.elapsed_time = lambda end: 1e3 * (end.at - event.at)
        return event

    def set_sync_debug_mode(self, mode):
        self.sync_mode = mode

    def cuGraphGetNodes(self, graph, nodes, count):
        ctypes.cast(count, ctypes.POINTER(ctypes.c_size_t))[0] = self.graph_made.nodes
        return 0


@pytest.fixture
def gpu(monkeypatch):
    gpu = PretendGpu()
    for name in ("CUDAGraph", "graph", "Event", "set_sync_debug_mode"):
        monkeypatch.setattr(torch.cuda, name, getattr(gpu, name))
    monkeypatch.setattr(torch.cuda, "Stream", object)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "synchronize", gpu.read_on_host)
    monkeypatch.setattr(ctypes, "CDLL", lambda name: gpu)
    monkeypatch.setattr(measure, "time", SimpleNamespace(perf_counter=lambda: gpu.now))
    monkeypatch.setattr(measure, "ON_GPU", True)
    return gpu


def times_of(run):
    return measure.times(Trial(run, None, replayable=True), 0.3)


def test_kernel_time_and_launches_are_those_of_one_call(gpu):
    figures = times_of(lambda: [gpu.launch() for _ in range(3)])
    assert figures.keys() == {"wall_s", "wall_spread_s", "kernel_s", "launches"}
    assert figures["launches"] == 3
    assert figures["kernel_s"] == pytest.approx(3 * gpu.KERNEL_S)
    assert figures["wall_s"] == pytest.approx(3 * gpu.HOST_S, rel=0.01)


def test_a_call_that_waits_for_the_device_has_only_a_wall_time(gpu):
    figures = times_of(gpu.read_on_host)
    assert figures.keys() == {"wall_s", "wall_spread_s", "not_replayed"}
    assert gpu.sync_mode == "default"


def test_an_empty_graph_gives_no_kernel_time(gpu):
    assert "launched nothing" in times_of(lambda: None)["not_replayed"]


def test_a_timing_on_a_gpu_that_stays_busy_is_marked(gpu):
    gpu.HOST_S = 2e-3
    assert times_of(gpu.launch)["disturbed"]
