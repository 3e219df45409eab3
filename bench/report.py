"""From a run's JSON file to its Markdown page and the README's headline table.

`python -m bench.report` does that again for the files in bench/results/.
"""

import json
import re
from itertools import groupby
from pathlib import Path

from bench.plots import plot_sweep
from bench.rows import CAPTURED, COMPILED, HOST, MAIN, SWEEP, UNTUNED

ROOT = Path(__file__).resolve().parent.parent
RESULTS, SCRATCH = ROOT / "bench" / "results", ROOT / "build" / "bench"
_HEADLINE = re.compile(r"(<!-- headline:start -->).*?(<!-- headline:end -->)", re.DOTALL)

METRICS = {
    "kernel_s": "Kernel time",
    "wall_s": "Wall time",
    "launches": "Launches",
    "peak_bytes": "Peak memory",
    "copy_share": "Share of copy rate",
    "tokens_per_s": "Tokens/s",
}
_HIGHER_IS_BETTER = ("copy_share", "tokens_per_s")
_UNITS = {
    "kernel_s": {"s": 1, "ms": 1e-3, "µs": 1e-6},
    "wall_s": {"s": 1, "ms": 1e-3, "µs": 1e-6},
    "peak_bytes": {"GB": 1e9, "MB": 1e6, "kB": 1e3},
}


def save(run, publish):
    """Write the run and its page, and return the page's path. Only `publish` touches results/."""
    name = re.sub(r"[^a-z0-9]+", "-", run["device"].lower()).strip("-")
    path = RESULTS / f"{name}.json" if publish else SCRATCH / f"{name}-{run['selection']}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(run, indent=1) + "\n", encoding="utf-8")
    write_page(path)
    if publish:
        update_readme(ROOT / "README.md", RESULTS)
    return path.with_suffix(".md")


def load(path):
    return json.loads(path.read_text(encoding="utf-8"))


def update_readme(readme, results):
    """The headline is that of the latest GPU run, or of the latest run if none had a GPU."""
    runs = {path: load(path) for path in sorted(results.glob("*.json"))}
    path = max(runs, key=lambda path: (runs[path]["gpu"], runs[path]["date"]))
    link = path.with_suffix(".md").relative_to(readme.parent).as_posix()
    note = f"Measured on {runs[path]['device']}. {_what_ran(runs[path])} [Full report]({link})."
    block = f"\n{headline(runs[path])}\n\n{note}\n"
    text, found = _HEADLINE.subn(lambda m: m[1] + block + m[2], readme.read_text(encoding="utf-8"))
    if not found:
        raise ValueError(f"{readme} lacks <!-- headline:start --> and <!-- headline:end -->")
    readme.write_text(text, encoding="utf-8")


def headline(run):
    rows = [row for row in run["rows"] if row["headline"]] or run["rows"]
    header = ["Work", "slotfuse", "Fastest other", "Speed-up", "Peak memory"]
    return _table(header, map(_headline_cells, rows))


def _headline_cells(row):
    """Our fastest variant beside the fastest other. The memory is that of eager mode."""
    metric = _time_metric(row)
    ours = min(
        (name for name in ("slotfuse", CAPTURED, COMPILED) if _get(row, name, metric)),
        key=lambda name: _get(row, name, metric),
        default="slotfuse",
    )
    rival = _best(_others(row, metric), metric)
    our_time, their_time = _get(row, ours, metric), _get(row, rival, metric)
    peaks = [show("peak_bytes", _get(row, name, "peak_bytes")) for name in ("slotfuse", rival)]
    return [
        title(row),
        show(metric, our_time) + ours.removeprefix("slotfuse"),
        f"{show(metric, their_time)} ({rival})" if rival else "none ran",
        _ratio(their_time, our_time),
        " against ".join(peaks) if all(peaks) else peaks[0],
    ]


def write_page(path):
    run = load(path)
    versions = ", ".join(f"{name} {number}" for name, number in run["versions"].items())
    parts = [
        f"# Benchmarks on {run['device']}",
        f"Generated from [{path.name}]({path.name}): selection `{run['selection']}`, "
        f"backend `{run['backend']}`, commit `{run['commit']}`, {run['date']}; {versions}. "
        f"A copy moved {run['copy_bytes_per_s'] / 1e9:,.0f} GB/s.",
        f"{_what_ran(run)} A speed-up is a contender's time divided by slotfuse's, and a loss is "
        "in bold. [The method](../../docs/benchmarks.md) explains the rest.",
        *_section("Targets", _targets(run)),
        *_section("Losses", _losses(run)),
    ]
    for section in (MAIN, HOST, UNTUNED):
        rows = [row for row in run["rows"] if row["section"] == section]
        parts += _section(section, [part for group in _groups(rows) for part in _workload(group)])
    sweeps = _groups([row for row in run["rows"] if row["section"] == SWEEP])
    parts += _section(SWEEP, [part for rows in sweeps for part in _sweep(rows, path)])
    path.with_suffix(".md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def _what_ran(run):
    if run["gpu"]:
        return "Ops are compared by kernel time, and models by wall time."
    return "These are wall times of the PyTorch fallbacks on a CPU: no GPU kernel ran."


def _section(heading, parts):
    return [f"## {heading}", *parts] if parts else []


def _groups(rows):
    return [list(group) for _, group in groupby(rows, lambda row: (row["workload"], row["axis"]))]


def _targets(run):
    lines = [
        [title(row), target["contender"], *verdict(row, **target)]
        for row in run["rows"]
        for target in row["targets"]
    ]
    if not lines:
        return []
    note = ["The targets were set for an H100."] if run["gpu"] else []
    return [*note, _table(["Work", "Contender", "Target", "Measured", "Met"], lines)]


def verdict(row, metric, value, versus, contender):
    """A target in words, what was measured, and whether that meets it."""
    measured, name = _get(row, contender, metric), METRICS[metric]
    if versus:
        rivals = {k: v for k, v in _others(row, metric).items() if k.startswith(versus)}
        rival = _best(rivals, metric)
        measured = rivals[rival][metric] / measured if rival and measured else None
        goal, shown = f"{name} {value:g}x less than {rival or versus}", f"{measured or 0:.2f}x"
    else:
        bound = "at least" if metric in _HIGHER_IS_BETTER else "at most"
        goal, shown = f"{name} {bound} {show(metric, value)}", show(metric, measured)
    if measured is None:
        return goal, "", "not measured"
    met = measured >= value if versus or metric in _HIGHER_IS_BETTER else measured <= value
    return goal, shown, "yes" if met else "**no**"


def _losses(run):
    lines = [
        [title(row), name, _speed_up(row, name)]
        for row in run["rows"]
        if row["section"] != SWEEP
        for name in _others(row, "wall_s")
        if all(times := _times(row, name)) and times[0] < times[1]
    ]
    return [_table(["Work", "Faster contender", "Speed-up"], lines) if lines else "None."]


def _workload(rows):
    """The heading, the figures, and who was missing from every row."""
    everyone = [figures for row in rows for figures in row["contenders"].values()]
    metrics = [metric for metric in METRICS if any(metric in figures for figures in everyone)]
    absent = {
        name: figures["missing"]
        for name, figures in rows[0]["contenders"].items()
        if "missing" in figures and all(row["contenders"].get(name) == figures for row in rows)
    }
    lines = []
    for row in rows:
        label = f"{_sizes(row)}, {row['passes']}"
        for name, figures in row["contenders"].items():
            if name not in absent:
                cells = [show(metric, figures.get(metric)) for metric in metrics]
                lines.append([label, name, *cells, _trouble(figures) or _speed_up(row, name)])
                label = ""
    header = ["Sizes and pass", "Contender", *map(METRICS.get, metrics), "Speed-up"]
    parts = [f"### {rows[0]['workload']}", _table(header, lines)]
    if absent:
        parts.append("Missing: " + "; ".join(f"{k} ({why})" for k, why in absent.items()) + ".")
    return parts


def _trouble(figures):
    return "".join(f"{kind}: {figures[kind]}" for kind in ("missing", "failed") if kind in figures)


def _sweep(rows, path):
    axis, metric = rows[0]["axis"], _time_metric(rows[0])
    stem = re.sub(r"\W+", "-", f"{rows[0]['workload']} {axis}")
    image = path.with_suffix("") / f"{stem}.png"
    plot_sweep(rows, {key: METRICS[key] for key in (metric, "peak_bytes")}, image)
    heading, *tables = _workload(rows)
    picture = f"![Time and memory against {axis}]({image.parent.name}/{image.name})"
    return [f"{heading} against {axis}", picture, *_growth(rows, metric), *tables]


def _growth(rows, metric):
    """What ten times the sweep's first size costs."""
    axis, first = rows[0]["axis"], rows[0]["contenders"].get("slotfuse", {})
    for row in rows:
        ours = row["contenders"].get("slotfuse", {})
        if row["sizes"][axis] == 10 * rows[0]["sizes"][axis] and metric in ours and metric in first:
            time, memory = (ours[key] / first[key] for key in (metric, "peak_bytes"))
            yield f"At 10x {axis}, slotfuse takes {time:.1f}x the time, {memory:.1f}x the memory."


def _time_metric(row):
    """Kernel time for an op on a GPU. A model's user waits for the host too."""
    ours = row["contenders"].get("slotfuse", {})
    is_op = "copy_share" in ours
    return "kernel_s" if is_op and "kernel_s" in ours and row["section"] != HOST else "wall_s"


def _others(row, metric):
    contenders = row["contenders"].items()
    return {k: v for k, v in contenders if metric in v and not k.startswith("slotfuse")}


def _best(contenders, metric):
    measured = {name: figures[metric] for name, figures in contenders.items() if metric in figures}
    return min(measured, key=measured.get, default=None)


def _get(row, contender, metric):
    return row["contenders"].get(contender, {}).get(metric)


def _times(row, name):
    """The time of a contender, and that of slotfuse."""
    return [_get(row, contender, _time_metric(row)) for contender in (name, "slotfuse")]


def _speed_up(row, name):
    if name == "slotfuse":
        return ""
    ratio = _ratio(*_times(row, name))
    return ratio.strip("*") if name.startswith("slotfuse") else ratio  # no loss against ourselves


def _ratio(theirs, ours):
    if not theirs or not ours:
        return ""
    text = f"{_figure(theirs / ours)}x"
    return f"**{text}**" if theirs < ours else text


def _figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def show(metric, value):
    if value is None:
        return ""
    if metric in _UNITS:
        units = _UNITS[metric]
        unit = next(
            (unit for unit, size in units.items() if value >= size), min(units, key=units.get)
        )
        return f"{_figure(value / units[unit])} {unit}"
    return f"{value:.0%}" if metric == "copy_share" else f"{value:,.0f}"


def _sizes(row):
    return " ".join(f"{name}={size}" for name, size in row["sizes"].items())


def title(row):
    return f"{row['workload']}, {_sizes(row)}" + (
        "" if "new" in row["sizes"] else f", {row['passes']}"
    )


def _table(header, lines):
    lines = [header, ["---"] * len(header), *lines]
    return "\n".join(
        "| " + " | ".join(c.replace("|", r"\|") for c in line) + " |" for line in lines
    )


if __name__ == "__main__":
    for file in RESULTS.glob("*.json"):
        write_page(file)
    update_readme(ROOT / "README.md", RESULTS)
