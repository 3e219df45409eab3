"""Which job runs when, on a pretended GPU machine whose workers do nothing."""

import io
from unittest.mock import Mock

import pytest

from bench import plan
from bench.__main__ import parse
from bench.results import Results
from bench.rows import SELECTIONS
from bench.supervisor import Supervisor
from bench.tasks import described
from bench.workloads import rows_of


def idle_worker(kind="tasks", settings=None):
    return Mock(kind=kind, job=None, waiting=False)


@pytest.fixture
def supervisor_of(tmp_path, monkeypatch):
    """Makes a supervisor of the full selection that has handed out its first jobs."""
    monkeypatch.setattr("bench.supervisor.Worker", idle_worker)
    rows = [described(row) for row in rows_of(SELECTIONS["full"], "cuda")]
    header = {"identity": {"sweep": False}, "gpu": True, "check": True, "tests": True, "rows": rows}

    def make(slots, *arguments, **outcomes):
        results = Results.create(tmp_path / "results.jsonl", header)
        results.outcomes |= outcomes
        supervisor = Supervisor(results, parse(arguments), slots, idle_worker(), io.StringIO())
        supervisor._hand_out_jobs()
        return supervisor

    return make


def running(supervisor):
    return [worker.job for worker in supervisor.workers if worker.job]


@pytest.mark.parametrize(("slots", "allowed"), [(16, 4), (4, 1), (2, 0)])
def test_fla_gets_at_most_a_quarter_of_the_workers(supervisor_of, slots, allowed):
    supervisor = supervisor_of(slots)
    for _ in range(20):
        for worker in supervisor.workers:
            if not worker.job.patient:
                worker.job = None
        supervisor._hand_out_jobs()
    assert len(running(supervisor)) == len(supervisor.workers) == slots
    assert sum(job.patient for job in running(supervisor)) == allowed


def test_the_last_stage_stops_pausing_a_job_of_more_value(supervisor_of):
    supervisor = supervisor_of(2, "--no-tests", "--only", "slotfuse check|^other rows: rope")
    check, row = supervisor.workers
    assert (check.job.stage, row.job.stage) == (plan.CHECK, plan.OTHERS)
    row.waiting, check.paused_s = True, 121
    supervisor._start_a_timing()
    assert supervisor.timed is None
    check.paused_s = 119
    supervisor._start_a_timing()
    assert supervisor.timed is row


def test_a_test_that_needs_the_whole_gpu_waits_and_then_has_it(supervisor_of):
    listing = {f"{plan.TESTS}: collection": {"shared": ["small"], "alone": ["large", "larger"]}}
    supervisor = supervisor_of(4, "--only", "tests: (small|large)", **listing)
    assert [job.name for job in running(supervisor) if not job.lists] == ["GPU tests: small"]
    for worker in supervisor.workers:
        worker.job = None
    supervisor._hand_out_jobs()
    assert [worker.job.name for worker in supervisor.workers] == ["GPU tests: large"]


@pytest.mark.parametrize(
    ("outcome", "options", "again"),
    [
        ({"output": ""}, ["--retry"], False),
        ({"failed": "why"}, [], False),
        ({"failed": "why"}, ["--retry"], True),
        ({"missing": "why"}, [], True),
        ({"disturbed": True}, [], True),
    ],
)
def test_what_a_later_run_repeats(supervisor_of, outcome, options, again):
    supervisor = supervisor_of(16, *options, **{plan.CHECK: outcome})
    assert any(job.name == plan.CHECK for job in running(supervisor)) == again
