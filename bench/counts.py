"""The published counts of launches, bytes and memory, as Markdown. This imports no torch.

They do not depend on the machine, so one file serves the README and every device's page.
`bench.counting.publish` writes it.
"""

import json

from bench.figures import show, table

FILE_NAME = "counts.json"
FIGURES = {"launches": "Launches", "moved_bytes": "Bytes moved", "peak_bytes": "Peak memory"}


def headline(folder, link):
    """slotfuse beside the original on the main rows. `link` leads to the page on the method."""
    counts, lines = _read(folder), []
    for row in counts["rows"] if counts else ():
        if row["headline"]:
            compared = [x for name, x in row["counts"].items() if name in ("ours", counts["other"])]
            cells = [" against ".join(_show(key, x[key]) for x in compared) for key in FIGURES]
            lines.append([row["title"], *cells])
    if not lines:
        return []
    other = "the original" if counts["other"] == "original" else "the model in plain PyTorch"
    pairs = f"A pair of figures is slotfuse against {other}."
    return [table(["Work", *FIGURES.values()], lines), f"{_note(counts, link)} {pairs}"]


def everything(folder, link):
    """Every row, with a line for each model that was counted."""
    counts = _read(folder)
    if counts is None:
        return []
    lines = [
        [row["title"] if name == "ours" else "", name, *[_show(key, x[key]) for key in FIGURES]]
        for row in counts["rows"]
        for name, x in row["counts"].items()
    ]
    return [_note(counts, link), table(["Work", "Model", *FIGURES.values()], lines)]


def _read(folder):
    path = folder / FILE_NAME
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else None


def _note(counts, link):
    return (
        f"These figures are [counted, not timed]({link}): they are what each full-size step would "
        f"ask of a GPU. `make counts` counted them on {counts['date']}, with torch "
        f"{counts['torch']}. The original N-Transformer's eigensolver counts as only one launch."
    )


def _show(key, value):
    return show("launches" if key == "launches" else "peak_bytes", value)
