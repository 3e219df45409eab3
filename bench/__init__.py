"""The report and its benchmarks. `python -m bench` runs them, as docs/benchmarks.md describes.

The supervising process imports no torch, so that no fault of a device can reach it. It reads the
`plan`, hands jobs to `processes` from the `supervisor`, appends to `results` and writes the
`report`. Each of those processes runs `worker`, which does `tasks` or, through `testing`, tests.
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PUBLISHED, SCRATCH = ROOT / "bench" / "results", ROOT / "build" / "bench"
