"""The benchmark's own logic: a wrong result is refused, and a loss is reported as one."""

import json

import pytest
import torch

from bench import report
from bench.measure import DEVICE, peak_bytes
from bench.rows import MAIN, SELECTIONS
from bench.trial import Standard
from bench.workloads import WORKLOADS

ROW = {
    "section": MAIN,
    "workload": "rope",
    "sizes": {"B": 2},
    "passes": "forward",
    "targets": [],
    "axis": None,
    "headline": True,
    "contenders": {
        "slotfuse": {"kernel_s": 4e-5, "wall_s": 5e-5, "copy_share": 0.5},
        "FLA slow": {"kernel_s": 8e-4, "wall_s": 9e-4},
        "FLA fast": {"kernel_s": 2e-5, "wall_s": 9e-4},
        "Liger": {"missing": "not installed"},
        "original": {"failed": "OutOfMemoryError"},
    },
}


def saved_run(folder, device, gpu, date):
    run = {"device": device, "gpu": gpu, "date": date, "rows": [ROW], "versions": {}}
    run |= {"selection": "full", "backend": "auto", "commit": "0", "copy_bytes_per_s": 1e9}
    path = folder / f"{device}.json"
    path.write_text(json.dumps(run))
    return path


@pytest.mark.parametrize("wrong", [torch.ones(4) * 1.1, torch.ones(4) * torch.nan, torch.ones(1)])
def test_a_wrong_result_is_refused(wrong):
    with pytest.raises(AssertionError, match="y "):
        Standard({"y": torch.ones(4)}, 1e-2).error_of({"y": wrong})


def test_peak_memory_is_the_most_held_at_once():
    def run():
        for _ in range(3):
            torch.empty(2**20, dtype=torch.uint8, device=DEVICE)

    assert peak_bytes(run) == 2**20


@pytest.mark.parametrize(
    ("target", "measured", "met"),
    [
        (("kernel_s", 2, "FLA"), "0.50x", "**no**"),
        (("wall_s", 2, "FLA"), "18.00x", "yes"),
        (("kernel_s", 2, "Liger"), "", "not measured"),
        (("wall_s", 6e-5, None), "50.0 µs", "yes"),
        (("copy_share", 0.95, None), "50%", "**no**"),
    ],
)
def test_a_target_is_judged_against_the_best_peer(target, measured, met):
    assert report.verdict(ROW, *target, "slotfuse")[1:] == (measured, met)


def test_the_page_shows_losses_and_absences(tmp_path):
    report.write_page(saved_run(tmp_path, "gpu", True, "2027-01-01"))
    page = (tmp_path / "gpu.md").read_text(encoding="utf-8")
    assert "| rope, B=2, forward | FLA fast | **0.50x** |" in page
    assert "Missing: Liger (not installed)." in page
    assert "failed: OutOfMemoryError" in page


def test_the_readme_takes_a_gpu_run_over_a_later_one_without(tmp_path):
    saved_run(tmp_path, "gpu", True, "2027-01-01")
    saved_run(tmp_path, "cpu", False, "2027-02-01")
    readme = tmp_path / "README.md"
    readme.write_text("before\n<!-- headline:start -->\nstale\n<!-- headline:end -->\nafter\n")
    report.update_readme(readme, tmp_path)
    lines = readme.read_text(encoding="utf-8").splitlines()
    assert (lines[0], lines[-1]) == ("before", "after")
    assert "stale" not in lines
    assert "| rope, B=2, forward | 40.0 µs | 20.0 µs (FLA fast) | **0.50x** |  |" in lines
    assert lines[-3].endswith("(gpu.md).")


@pytest.mark.parametrize("selection", ["full", "tiny"])
@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_every_workload_is_measured(selection, device):
    assert {row.workload for row in SELECTIONS[selection][device]()} == set(WORKLOADS)
