"""Whole runs of the report on the CPU, with the mishaps that a first run on a GPU may have."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from bench import ROOT, plan, progress, sweep
from bench import __main__ as command
from bench.figures import measured_rows, rivals
from bench.install import install
from bench.results import Results

SUITE = """
import os, pytest

@pytest.fixture
def device(): ...
def test_passes(device): ...
def test_fails(device): assert 1 + 1 == 3
def test_crashes(device): os.abort()
def test_skips(device): pytest.skip("needs two GPUs")
def test_never_uses_the_device(): ...
def test_overruns(device, capfd):
    if "SANITIZED" in os.environ:
        with capfd.disabled():
            print("========= Invalid __global__ write of size 4 bytes")
"""
SANITIZER = '#!/bin/sh\nwhile [ "${1#--}" != "$1" ]; do shift 2; done\nSANITIZED=1 exec "$@"\n'


def environment(folder, **more):
    variables = {"REHEARSAL_FOLDER": str(folder), "CUDA_VISIBLE_DEVICES": "", **more}
    paths = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
    return variables | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(paths)}


def arguments(folder, selection, *more):
    chosen = ["--plugin", "mishaps", "--selection", selection, "--out", folder / "out", *more]
    return list(map(str, chosen))


def start(folder, selection, *more, **variables):
    return subprocess.Popen(
        [sys.executable, "-m", "bench", *arguments(folder, selection, *more)],
        cwd=ROOT,
        env=os.environ | environment(folder, **variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, status=0):
    output, _ = process.communicate()
    assert process.returncode == status, output
    return output


def results_in(folder):
    (path,) = folder.glob("out/*.jsonl")
    return Results(path)


def page_of(results):
    return results.path.with_suffix(".md").read_text(encoding="utf-8")


def timed(results):
    (row,) = measured_rows(results)
    return [name for name, figures in row["contenders"].items() if "wall_s" in figures]


def wait_until(condition):
    deadline = time.monotonic() + 300  # only so that a failure ends
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def test_every_workload_runs_and_has_a_plain_contender(tmp_path):
    finish(start(tmp_path, "checked"))
    results = results_in(tmp_path)
    assert [name for name, outcome in results.outcomes.items() if "failed" in outcome] == []
    assert progress.status(results) == ""
    rows = measured_rows(results)
    assert all("wall_s" in row["contenders"]["slotfuse"] for row in rows)
    lacking = [row["workload"] for row in rows if not set(rivals(row)) - {"original"}]
    # Qwen3's original comes with transformers, so it needs no plain stand-in.
    assert lacking == ["N-Transformer training", "Qwen3 training"]
    assert "0 failed" in page_of(results).partition("## `slotfuse check`")[2]
    assert sorted(path.suffix for path in results.path.parent.iterdir()) == [
        *(".jsonl", ".log", ".md", ".png")
    ]


def test_a_mishap_costs_only_its_own_job(tmp_path):
    (tmp_path / "suite").mkdir()
    (tmp_path / "suite" / "test_it.py").write_text(SUITE)
    (tmp_path / "suite" / "test_peer.py").write_text("import a_package_that_is_absent")
    (tmp_path / "compute-sanitizer").write_text(SANITIZER)
    (tmp_path / "compute-sanitizer").chmod(0o755)
    options, path = ("--workers", 2, "--hang-after", 10), f"{tmp_path}:{os.environ['PATH']}"
    output = finish(start(tmp_path, "eventful", *options, PATH=path), status=1)

    results = results_in(tmp_path)
    # slotfuse's timing ends only if its neighbour is paused, and the neighbour only if it resumes.
    assert timed(results) == ["neighbour", "slotfuse", "lacks memory", "comes last"]
    trouble = {
        name.removeprefix("eventful, N=1, forward, "): found.get("failed") or found.get("missing")
        for name, found in results.outcomes.items()
        if "wall_s" not in found and not name.endswith("collection")
    }
    assert trouble == {
        "hangs": "hung: cut off after 10 s",
        "raises": "RuntimeError: no good",
        "is wrong": "AssertionError: y is wrong, with a relative error of 1",
        "is absent": "not installed",
        "crashes": "its process died: Aborted",
        "poisons": "RuntimeError: CUDA error: an illegal memory access was encountered",
        "GPU tests: test_it.py::test_passes": None,
        "GPU tests: test_it.py::test_overruns": None,
        "GPU tests: test_it.py::test_fails": "assert (1 + 1) == 3",
        "GPU tests: test_it.py::test_crashes": "its process died: Aborted",
        "GPU tests: test_it.py::test_skips": "needs two GPUs",
        "GPU tests: test_peer.py": "a_package_that_is_absent is not installed",
        "compute-sanitizer: test_peer.py": "a_package_that_is_absent is not installed",
        "compute-sanitizer: test_it.py::test_passes": None,
        "compute-sanitizer: test_it.py::test_overruns": "Invalid __global__ write of size 4 bytes",
    }
    assert "**3 of slotfuse's checks, tests and rows failed.**" in output
    assert "partial" not in page_of(results)
    assert "in raises" in results.path.with_suffix(".log").read_text()


def killed_run(folder, number):
    """Stops a run in its second timing, and waits for its worker to end."""
    process = start(folder, "stalling", REHEARSAL_STALL="1")
    wait_until((folder / "stalled").exists)
    process.send_signal(number)
    finish(process, status=-number if number == signal.SIGKILL else 128 + number)
    wait_until(lambda: has_ended((folder / "stalled").read_text()))
    return results_in(folder)


def test_sigterm_leaves_a_partial_report(tmp_path):
    results = killed_run(tmp_path, signal.SIGTERM)
    assert timed(results) == ["slotfuse"]
    assert "**This report is partial.**" in page_of(results)


def test_a_run_ended_by_sigkill_continues_elsewhere_but_not_on_other_code(tmp_path):
    carried = Path(shutil.copy(killed_run(tmp_path, signal.SIGKILL).path, tmp_path))
    before, elsewhere = carried.read_bytes(), tmp_path / "elsewhere"
    assert timed(Results(carried)) == ["slotfuse"]

    output = finish(start(elsewhere, "stalling", "--resume", carried))
    results = results_in(elsewhere)
    assert timed(results) == ["slotfuse", "stalls", "comes last"]
    assert "forward, slotfuse" not in output
    assert results.path.read_bytes().startswith(before)
    assert "partial" not in page_of(results)

    header, rest = before.split(b"\n", 1)
    header = json.loads(header)
    header["identity"]["code"] = "other"
    carried.write_bytes(json.dumps(header).encode() + b"\n" + rest)
    whole = results.path.read_bytes()
    assert "code other there" in finish(start(elsewhere, "stalling", "--resume", carried), 2)
    assert results.path.read_bytes() == whole


def test_the_budget_ends_a_run(tmp_path, monkeypatch, capsys):
    """Its clock stands still, then passes the budget once the second timing has begun."""
    for name, value in environment(tmp_path, REHEARSAL_STALL="1").items():
        monkeypatch.setenv(name, value)
    clock = SimpleNamespace(monotonic=lambda: 61 * (tmp_path / "stalled").exists())
    monkeypatch.setattr(command, "time", clock)
    monkeypatch.setattr(command, "_SIGNALS", ())
    assert command.main(arguments(tmp_path, "stalling", "--budget", 60)) == 0
    assert timed(results_in(tmp_path)) == ["slotfuse"]
    assert "**This report is partial.**" in capsys.readouterr().out
    assert has_ended((tmp_path / "stalled").read_text())


def test_a_sweep_times_only_the_candidates_that_are_right(tmp_path):
    only = ("--only", "tiled: |slot_gates: elements=256")
    kernels = {"TRITON_INTERPRET": "1", "SLOTFUSE_BACKEND": "kernel"}
    output = finish(start(tmp_path, "tiled", "--sweep", *only, **kernels))
    results = results_in(tmp_path)
    tiled, gates = plan.tiled_rows(results.header["rows"])
    names = plan.tile_candidates(results, tiled)["tiled"]
    right = [found["outcome"] for x, found in names.items() if "wall_s" in results.outcomes[x]]
    assert right == ["slow", "fast"]
    assert "outcome=unwritten | failed: AssertionError: output 0 is wrong" in page_of(results)
    assert sweep.best(results) in output
    _, _, ours, real = (line.split(" | ") for line in sweep.best(results).splitlines())
    assert (ours[2].split(":")[0], ours[5]) == ("outcome=slow", "2 of 6 |")
    assert (real[0], real[5]) == (f"| {plan.title(gates)}", "4 of 16 |")


@pytest.mark.parametrize("bad", [["--budget", "0"], ["--workers", "1.5"], ["--only", "("]])
def test_a_bad_option_is_refused_by_name(bad, capsys):
    with pytest.raises(SystemExit):
        command.parse(bad)
    assert f"argument {bad[0]}" in capsys.readouterr().err


def test_the_tree_is_installed_once_and_without_a_network(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("bench.install._present_architecture", lambda: "")
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    for _ in range(2):
        install(tmp_path / "site", should_stop=lambda: False)
    assert capsys.readouterr().out.count("Building") == 1
    assert (tmp_path / "site" / "slotfuse" / "triton_kernels" / "tuning.py").exists()
    data = [path.relative_to(ROOT / "python") for path in ROOT.glob("python/slotfuse/**/*.json")]
    assert data
    assert all((tmp_path / "site" / path).exists() for path in data)
