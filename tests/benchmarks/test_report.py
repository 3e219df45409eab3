"""The results file, and what a report makes of it."""

import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench import PUBLISHED, ROOT, plan, progress, report
from bench.figures import measured_rows, verdict
from bench.results import Results
from bench.rows import COMPILED_OP, COMPILER, MAIN

FIGURES = {
    "slotfuse": {"kernel_s": 4e-5, "wall_s": 5e-5, "moved_bytes": 20_000},
    "FLA slow": {"kernel_s": 8e-4, "wall_s": 9e-4},
    "FLA fast": {"kernel_s": 2e-5, "wall_s": 9e-4},
    "plain": {"wall_s": 5e-4},
    "Liger": {"missing": "not installed"},
    "original": {"failed": "OutOfMemoryError"},
}
ROW = {"section": MAIN, "workload": "rope", "sizes": {"B": 2}, "passes": "forward", "op": True}
ROW |= {"targets": [], "axis": None, "headline": True, "contenders": list(FIGURES)}
VERSIONS = {"torch": "2.11", "fla-core": "0.6"}


def saved(folder, device="gpu", date="2027-01-01", figures=FIGURES, rows=(ROW,), tests=False):
    identity = {"device": device, "code": "0", "backend": "auto", "extension": True}
    identity |= {"selection": "full", "sweep": False}
    header = {"identity": identity, "gpu": device == "gpu", "check": tests, "tests": tests}
    results = Results.create(folder / f"{device}.jsonl", header | {"rows": rows})
    run = {"date": date, "commit": "0", "versions": VERSIONS, "copy_bytes_per_s": 1e9}
    results.append({"run": run})
    for name, found in figures.items():
        results.append({"job": plan.row_job_name(ROW, name), **found})
    return results


def readme_after_update(folder):
    readme = folder / "README.md"
    readme.write_text("before\n<!-- headline:start -->\nstale\n<!-- headline:end -->\nafter\n")
    report.update_readme(readme, folder)
    return readme.read_text(encoding="utf-8").splitlines()


@pytest.mark.parametrize(
    ("target", "measured", "met"),
    [
        (("kernel_s", 2, "FLA"), "0.50x", "**no**"),
        (("wall_s", 2, "FLA"), "18.00x", "yes"),
        (("wall_s", 2, "original"), "10.00x", "yes"),
        (("kernel_s", 2, "Liger"), "", "not measured"),
        (("kernel_s", 1 / 1.3, "FLA"), "2.00x", "**no**"),
        (("kernel_s", 1 / 2.5, "FLA"), "2.00x", "yes"),
        (("wall_s", 6e-5, None), "50.0 µs", "yes"),
        (("copy_share", 0.95, None), "50%", "**no**"),
    ],
)
def test_a_target_is_judged_against_the_best_peer(tmp_path, target, measured, met):
    (row,) = measured_rows(saved(tmp_path))
    assert verdict(row, *target, "slotfuse")[1:] == (measured, met)


def test_the_page_shows_losses_and_absences(tmp_path):
    page = report.write_page(saved(tmp_path)).read_text(encoding="utf-8")
    assert "| rope, B=2, forward | FLA fast | **0.50x** |" in page
    assert "- Liger: not installed" in page
    assert "failed: OutOfMemoryError" in page
    assert "partial" not in page


@pytest.mark.parametrize(("compiled_s", "ratio"), [(1, "2.00x"), (4, "**0.50x**")])
def test_a_cpu_sets_compiled_beside_compiled_and_shows_every_loss(tmp_path, compiled_s, ratio):
    times = {"slotfuse": 8, COMPILED_OP: compiled_s, "plain": 16, COMPILER: 2}
    figures = {name: {"wall_s": seconds} for name, seconds in times.items()}
    results = saved(tmp_path, "cpu", figures=figures, rows=[ROW | {"contenders": list(times)}])
    assert "| 8.00 s | 16.0 s (plain) | 2.00x |" in report.headline(results)
    page = report.write_page(results).read_text(encoding="utf-8")
    assert f"| torch.compile | 2.00 s | {ratio}, both compiled |" in page
    alike, unlike = page.partition("## Losses")[2].partition("## Main")[0].split("Eager slotfuse")
    assert ("both compiled" in alike) == (compiled_s > 2)
    assert "| rope, B=2, forward | torch.compile | **0.25x** |" in unlike


def test_a_wall_time_is_never_set_against_a_kernel_time(tmp_path):
    results = saved(tmp_path, figures={name: FIGURES[name] for name in ("slotfuse", "plain")})
    assert "| 50.0 µs wall | 500 µs wall (plain); some not reached | 10.0x |" in report.headline(
        results
    )
    assert "| 10.0x wall |" in report.write_page(results).read_text(encoding="utf-8")


def test_the_readme_takes_a_gpu_run_over_a_later_one_without(tmp_path):
    saved(tmp_path)
    saved(tmp_path, "cpu", "2027-02-01")
    lines = readme_after_update(tmp_path)
    assert (lines[0], lines[-1]) == ("before", "after")
    assert "stale" not in lines
    assert "| rope, B=2, forward | 40.0 µs | 20.0 µs (FLA fast) | **0.50x** |  |" in lines
    assert lines[-3].endswith("(gpu.md).")


def test_a_partial_run_fills_the_readme_and_says_so(tmp_path):
    saved(tmp_path, rows=[ROW, ROW | {"sizes": {"B": 3}}])
    lines = readme_after_update(tmp_path)
    assert "| rope, B=2, forward | 40.0 µs | 20.0 µs (FLA fast) | **0.50x** |  |" in lines
    assert "| rope, B=3, forward | not reached |  |  |  |" in lines
    assert "**This report is partial.** Still open: headline ops." in lines[-3]


def test_a_timing_on_a_busy_gpu_is_marked_and_stays_open(tmp_path):
    results = saved(tmp_path, figures=FIGURES | {"plain": {"wall_s": 1, "disturbed": True}})
    assert [job.name for job in progress.open_jobs(results)] == ["rope, B=2, forward, plain"]
    assert "timed while the GPU was busy" in report.write_page(results).read_text(encoding="utf-8")


def test_jobs_come_in_order_of_value(tmp_path):
    model = ROW | {"workload": "model", "op": False, "contenders": ["torch.compile", "slotfuse"]}
    rows = [ROW | {"sizes": {"B": 9}, "headline": False}, model, ROW]
    jobs = plan.jobs(saved(tmp_path, rows=rows, tests=True))
    assert tuple(dict.fromkeys(job.stage for job in jobs)) == plan.STAGES
    stages = {job.name: job.stage for job in jobs}
    assert stages["model, B=2, forward, slotfuse"] == plan.MODELS
    assert stages["model, B=2, forward, torch.compile"] == plan.OTHERS


@given(st.integers(1, 400))
def test_a_file_cut_anywhere_keeps_its_whole_lines_and_takes_more(tmp_path, cut):
    path = saved(tmp_path).path
    kept = path.read_bytes()[:-cut]
    path.write_bytes(kept)
    Results(path).append({"job": "next"})
    assert len(Results(path).outcomes) == kept.count(b'"job"', 0, kept.rfind(b"\n")) + 1


@pytest.mark.parametrize("text", ["", "words\n", "[]\n", '{"format": 2, "identity": {}}\n'])
def test_another_kind_of_file_is_refused(tmp_path, text):
    (tmp_path / "other.jsonl").write_text(text)
    with pytest.raises(ValueError, match=r"other\.jsonl (is not a results file|has format 2)"):
        Results(tmp_path / "other.jsonl")


def test_a_peer_may_come_or_go_but_nothing_may_change(tmp_path):
    results = saved(tmp_path)
    assert results.differences(results.identity, {"torch": "2.11", "liger-kernel": "1"}) == []
    assert results.differences(results.identity | {"device": "H200"}, {"fla-core": "0.7"}) == [
        "fla-core 0.6 there and 0.7 here",
        "device gpu there and H200 here",
    ]


def test_publishing_sets_other_results_aside(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "SCRATCH", tmp_path / "scratch")
    (tmp_path / "published").mkdir()
    old, new = saved(tmp_path / "published"), saved(tmp_path, date="2027-03-01")
    before = old.path.read_bytes()
    report.publish(new.path, tmp_path / "published")
    assert old.path.read_bytes() == new.path.read_bytes()
    assert [path.read_bytes() for path in tmp_path.glob("scratch/*/*")] == [before]


def test_the_published_pages_and_the_readme_match_their_results(tmp_path, monkeypatch):
    monkeypatch.setattr("bench.plots.plot_curves", lambda curves, path: None)
    copy = shutil.copytree(PUBLISHED, tmp_path / "bench" / "results")
    readme = Path(shutil.copy(ROOT / "README.md", tmp_path))
    report.update_readme(readme, copy)
    assert readme.read_bytes() == (ROOT / "README.md").read_bytes()
    for path in copy.glob("*.jsonl"):
        page = report.write_page(Results(path))
        assert page.read_bytes() == (PUBLISHED / page.name).read_bytes()
