"""Counts each model beside its original, and writes the counts into the README and the reports."""

import json
import os
from contextlib import suppress
from datetime import date
from typing import NamedTuple

import torch

from bench import PUBLISHED, counts, report
from bench.counting.works import WORKS, count
from bench.plots import plot_counts
from bench.trial import Missing


class Row(NamedTuple):
    title: str
    work: str
    options: dict  # for `count`
    headline: bool = False


def _training(title, work, headline=True):
    """At the work's own batch size, at the batch of 8 that CDM's authors use, and in float32."""
    batch, length = WORKS[work].sizes["B"], WORKS[work].sizes["T"]
    return [
        Row(
            f"{title}, B={size} T={length}, {dtype}, with AdamW",
            work,
            {"B": size, "dtype": dtype, "optimizer": True},
            headline and (size, dtype) == (batch, "bfloat16"),
        )
        for size, dtype in ((batch, "bfloat16"), (8, "bfloat16"), (batch, "float32"))
    ]


ROWS = [
    *_training("CDM training step", "cdm-training"),
    Row("CDM, one greedy token, B=1, bfloat16", "cdm-token", {}, headline=True),
    *_training("Conveyer training step of 16 ticks", "conveyer-training"),
    Row("Conveyer, one greedy token, B=1, bfloat16", "conveyer-token", {}, headline=True),
    Row("N-Transformer `step`, B=32, float32", "n-transformer-step", {}, headline=True),
    *_training("N-Transformer training step", "n-transformer-training", headline=False),
    Row(
        "Qwen3-0.6B training step, B=4 T=1024, bfloat16, with AdamW",
        "qwen3-training",
        {"optimizer": True},
        headline=True,
    ),
]


def counted(rows):
    """What `bench.counts` shows. Without the originals, the plain models stand in for them."""
    others = ("patched", "original") if os.environ.get("SLOTFUSE_ORIGINALS") else ("plain",)
    return {
        "date": date.today().isoformat(),
        "torch": torch.__version__,
        "other": others[-1],
        "rows": [_counted_row(row, ("ours", *others)) for row in rows],
    }


def _counted_row(row, contenders):
    print(row.title, flush=True)
    found = {}
    for contender in contenders:
        with suppress(Missing):
            each = count(row.work, contender, **row.options)
            figures = each.total_launches, each.total_moved, each.peak_bytes
            found[contender] = dict(zip(counts.FIGURES, map(round, figures), strict=True))
    return {"title": row.title, "headline": row.headline, "counts": found}


def main():
    found = counted(ROWS)
    text = json.dumps(found, indent=1)
    PUBLISHED.mkdir(exist_ok=True)
    (PUBLISHED / counts.FILE_NAME).write_text(f"{text}\n", encoding="utf-8")
    plot_counts(found, PUBLISHED / "counts.png")
    report.draw_published()


if __name__ == "__main__":
    main()
