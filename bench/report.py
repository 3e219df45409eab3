"""From a results file to its Markdown page and the README's headline table.

`python -m bench.report` draws those again for the files in bench/results/. Given a results file
from another folder or machine, it publishes that one there first.
"""

import argparse
import re
import shutil
import tempfile
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

from bench import PUBLISHED, ROOT, SCRATCH, counts, progress, sweep
from bench.figures import (
    METRICS,
    counterpart,
    figure,
    measured_rows,
    rivals,
    show,
    show_ratio,
    speed_up,
    table,
    time_metric,
    verdict,
)
from bench.plan import CHECK, sizes_of, title
from bench.results import Results
from bench.rows import CAPTURED, COMPILED, COMPILED_FALLBACK, COMPILER, CURVES, HOST, MAIN, UNTUNED


def file_name(identity):
    words = [identity["device"], identity["selection"].replace("full", "")]
    words.append("sweep" if identity["sweep"] else "")
    return "-".join(re.findall(r"[a-z0-9]+", " ".join(words).lower())) + ".jsonl"


def set_aside(path, reason):
    """Move a results file out of the way, if there is one. Nothing measured is ever deleted."""
    if path.exists():
        SCRATCH.mkdir(parents=True, exist_ok=True)
        folder = tempfile.mkdtemp(prefix="earlier-", dir=SCRATCH)
        print(f"Moved {path} to {shutil.move(path, folder)}, because {reason}.")


def publish(path, published=PUBLISHED):
    identity = Results(path).identity
    if identity["sweep"] or identity["selection"] != "full":
        raise ValueError(f"{path} is not from the full selection, so it cannot be published")
    target = published / file_name(identity)
    if target.exists() and target.samefile(path):
        return
    if target.exists() and not path.read_bytes().startswith(target.read_bytes()):
        set_aside(target, f"{path} replaces it")
    shutil.copyfile(path, target)


def update_readme(readme=ROOT / "README.md", published=PUBLISHED):
    """The headline is that of the latest GPU run, or of the latest run if none had a GPU."""
    everything = [Results(path) for path in sorted(published.glob("*.jsonl"))]
    results = max(everything, key=lambda each: (each.header["gpu"], each.runs[-1]["date"]))
    link = results.path.with_suffix(".md").relative_to(readme.parent).as_posix()
    sentences = [f"Measured on {results.identity['device']}.", _what_ran(results)]
    note = " ".join(filter(None, [*sentences, progress.status(results), f"[Full report]({link})."]))
    text = readme.read_text(encoding="utf-8")
    text = _with_block(readme, text, "headline", headline(results), note)
    if counted := counts.headline(published, "docs/counting.md"):
        text = _with_block(readme, text, "counts", *counted)
    readme.write_text(text, encoding="utf-8")


def _with_block(readme, text, name, *paragraphs):
    """`text`, with `paragraphs` between the two markers of this name."""
    start, end = f"<!-- {name}:start -->", f"<!-- {name}:end -->"
    block = "\n".join([start, "\n\n".join(paragraphs), end])
    text, found = re.subn(f"{start}.*?{end}", lambda _: block, text, flags=re.DOTALL)
    if not found:
        raise ValueError(f"{readme} lacks {start} and {end}")
    return text


def summary(results):
    """What a run prints last."""
    parts = [*progress.failure_table(results), progress.stages(results)]
    parts.append(sweep.best(results) if results.identity["sweep"] else headline(results))
    if progress.open_jobs(results):
        parts.append("The next run continues this one. Elsewhere, pass it the file with --resume.")
    return "\n\n".join(filter(None, [*parts, progress.status(results)]))


def headline(results):
    rows = measured_rows(results)
    header = ["Work", "slotfuse", "Fastest other", "Speed-up", "Peak memory"]
    return table(header, map(_headline_cells, [row for row in rows if row["headline"]] or rows))


def _headline_cells(row):
    """Our fastest variant beside the fastest other. The memory is that of eager mode."""
    variants = [name for name in ("slotfuse", CAPTURED, COMPILED) if figure(row, name, "wall_s")]
    if not variants:
        failed = figure(row, "slotfuse", "failed")
        return [title(row), "**failed**" if failed else "not reached", "", "", ""]
    ours = min(variants, key=lambda name: figure(row, name, "wall_s"))
    others = [name for name in rivals(row) if name != COMPILED_FALLBACK]  # that is our own code
    others = [name for name in others if counterpart(row, name) == "slotfuse"]
    rival = min(others, key=lambda name: speed_up(row, name, ours), default=None)
    metric = time_metric(row, ours, rival or ours)
    clock = " wall" if metric != time_metric(row, ours) else ""
    peaks = [show("peak_bytes", figure(row, name, "peak_bytes")) for name in ("slotfuse", rival)]
    other = f"{show(metric, figure(row, rival, metric))}{clock} ({rival})" if rival else "none ran"
    if any(not has for name, has in row["contenders"].items() if not name.startswith("slotfuse")):
        other += "; some not reached"
    return [
        title(row),
        show(metric, figure(row, ours, metric)) + clock + ours.removeprefix("slotfuse"),
        other,
        show_ratio(speed_up(row, rival, ours)),
        " against ".join(peaks) if all(peaks) else peaks[0],
    ]


def write_page(results):
    parts = [
        f"# {'Tile sweep' if results.identity['sweep'] else 'Report'} on "
        + results.identity["device"],
        progress.status(results),
        _provenance(results),
        progress.stages(results),
        *_section("Failures", progress.failure_table(results)),
    ]
    if results.identity["sweep"]:
        parts += _section("Best settings", [sweep.best(results)])
        parts += _section("Every candidate", sweep.every_candidate(results))
    else:
        parts += _section("Absent", progress.absences(results))
        parts += _benchmarks(results)
        parts += _section(f"`{CHECK}`", progress.check_output(results))
    page = results.path.with_suffix(".md")
    page.write_text("\n\n".join(filter(None, parts)) + "\n", encoding="utf-8")
    return page


def _provenance(results):
    identity, last, name = results.identity, results.runs[-1], results.path.name
    versions = ", ".join(f"{package} {number}" for package, number in results.versions.items())
    runs = f"{len(results.runs)} runs, the last on " if len(results.runs) > 1 else ""
    return (
        f"Generated from [{name}]({name}): selection `{identity['selection']}`, backend "
        f"`{identity['backend']}`, code `{identity['code']}`, commit `{last['commit']}`, "
        f"{runs}{last['date']}; {versions}. "
        f"A copy moved {last['copy_bytes_per_s'] / 1e9:,.0f} GB/s."
    )


def _what_ran(results):
    if results.header["gpu"]:
        return "Ops are compared by kernel time unless marked wall, and models by wall time."
    return (
        "These are wall times on a CPU, where the graph ops run their CPU kernels and all other "
        "ops their PyTorch fallbacks. No GPU kernel ran."
    )


def _section(heading, parts):
    return [f"## {heading}", *parts] if parts else []


def _benchmarks(results):
    rows = measured_rows(results)
    reached = [row for row in rows if any(row["contenders"].values())]
    method = (
        f"{_what_ran(results)} A speed-up is a contender's time divided by slotfuse's, and a loss "
        "is in bold. [The method](../../docs/benchmarks.md) explains the rest."
    )
    parts = _section("Headline", [method, headline(results)])
    parts += _section("Counts", counts.everything(PUBLISHED, "../../docs/counting.md"))
    parts += _section("Targets", _targets(rows, results.header["gpu"]))
    parts += _section("Losses", _losses(rows, results.header["gpu"]))
    for section in (MAIN, HOST, UNTUNED):
        parts += _section(section, [x for group in _groups(reached, section) for x in _rows(group)])
    return parts + _section(CURVES, _curves(_groups(reached, CURVES), results.path))


def _groups(rows, section):
    rows = [row for row in rows if row["section"] == section]
    return [list(group) for _, group in groupby(rows, lambda row: (row["workload"], row["axis"]))]


def _targets(rows, gpu):
    lines = [
        [title(row), target["contender"], *verdict(row, **target)]
        for row in rows
        for target in row["targets"]
    ]
    note = f"The targets were set for {'an H100' if gpu else 'two CPU cores'}."
    header = ["Work", "Contender", "Target", "Measured", "Met"]
    return [note, table(header, lines)] if lines else []


def _losses(rows, gpu):
    """On a CPU, eager code is set against compiled code in a table of its own."""
    alike, unlike = [], []
    for row in (row for row in rows if row["section"] != CURVES):
        for name in rivals(row):
            is_unlike = name.startswith(COMPILER) and not gpu
            for ours in dict.fromkeys([counterpart(row, name), "slotfuse"]):
                if (speed_up(row, name, ours) or 1) < 1:
                    lines = unlike if is_unlike and ours == "slotfuse" else alike
                    lines.append([title(row), name, _comparison(row, name, ours)])
    header = ["Work", "Faster contender", "Speed-up"]
    parts = [table(header, alike) if alike else "None."]
    if unlike:
        parts += ["Eager slotfuse also loses to this compiled code:", table(header, unlike)]
    return parts


def _rows(rows, suffix=""):
    """A workload's heading and figures. A contender that was absent from all its rows has none."""
    everyone = [figures for row in rows for figures in row["contenders"].values()]
    metrics = [metric for metric in METRICS if any(metric in figures for figures in everyone)]
    present = {name for row in rows for name, x in row["contenders"].items() if "missing" not in x}
    lines = []
    for row in rows:
        label = f"{sizes_of(row)}, {row['passes']}"
        for name, figures in row["contenders"].items():
            if name in present:
                cells = [show(metric, figures.get(metric)) for metric in metrics]
                remarks = filter(
                    None, [_comparison(row, name, counterpart(row, name)), _trouble(figures)]
                )
                lines.append([label, name, *cells, "; ".join(remarks)])
                label = ""
    header = ["Sizes and pass", "Contender", *map(METRICS.get, metrics), "Speed-up"]
    return [f"### {rows[0]['workload']}{suffix}", table(header, lines)]


def _trouble(figures):
    if not figures:
        return "not reached"
    if "disturbed" in figures:
        return "timed while the GPU was busy"
    kinds = [kind for kind in ("missing", "failed", "not_replayed") if kind in figures]
    return "".join(f"{kind.replace('_', ' ')}: {figures[kind]}" for kind in kinds)


def _comparison(row, name, ours):
    ratio = "" if name == "slotfuse" else show_ratio(speed_up(row, name, ours))
    if ratio and time_metric(row, name, ours) != time_metric(row, ours):
        ratio += " wall"
    if ratio and ours != "slotfuse":
        ratio += ", both compiled"
    return ratio.replace("*", "") if name.startswith("slotfuse") else ratio  # no loss to ourselves


def _curves(curves, path):
    if not curves:
        return []
    if find_spec("matplotlib") is None:
        parts = ["There is no picture, because matplotlib is not installed."]
    else:
        from bench.plots import plot_curves

        plot_curves(curves, path.with_suffix(".png"))
        parts = [f"![Time and memory against each size]({path.with_suffix('.png').name})"]
    for rows in curves:
        parts += [*_rows(rows, f" against {rows[0]['axis']}"), *_growth(rows)]
    return parts


def _growth(rows):
    """What ten times the curve's first size costs."""
    first, axis = rows[0], rows[0]["axis"]
    metrics = time_metric(first, "slotfuse"), "peak_bytes"
    for row in rows:
        pairs = [(figure(row, "slotfuse", x), figure(first, "slotfuse", x)) for x in metrics]
        if row["sizes"][axis] == 10 * first["sizes"][axis] and all(map(all, pairs)):
            time, memory = (large / small for large, small in pairs)
            yield f"At 10x {axis}, slotfuse takes {time:.1f}x the time, {memory:.1f}x the memory."


def draw_published():
    for published in PUBLISHED.glob("*.jsonl"):
        print(write_page(Results(published)))
    update_readme()


def main():
    parser = argparse.ArgumentParser("python -m bench.report", description=__doc__)
    parser.add_argument("file", type=Path, nargs="?", help="a results file to publish")
    path = parser.parse_args().file
    try:
        if path:
            publish(path)
        draw_published()
    except (OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")


if __name__ == "__main__":
    main()
