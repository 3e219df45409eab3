"""The curves and the counts as pictures. Only this file needs matplotlib."""

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullLocator

from bench.counts import FIGURES
from bench.figures import METRICS, figure, time_metric


def plot_curves(curves, path):
    """A line of two log-log panels, time and memory, for each list of rows in `curves`."""
    picture = Figure(figsize=(10, 3 * len(curves)), layout="constrained")
    for rows, panels in zip(curves, picture.subplots(len(curves), 2, squeeze=False), strict=True):
        metrics = time_metric(rows[0], "slotfuse"), "peak_bytes"
        for panel, metric in zip(panels, metrics, strict=True):
            _draw(panel, rows, metric)
        if panels[0].lines:
            panels[0].legend(frameon=False)
    picture.savefig(path, dpi=80)


def _draw(panel, rows, metric):
    axis = rows[0]["axis"]
    sizes = [row["sizes"][axis] for row in rows]
    for index, name in enumerate(rows[0]["contenders"]):
        values = [figure(row, name, metric) for row in rows]
        points = [(size, value) for size, value in zip(sizes, values, strict=True) if value]
        if points:
            panel.loglog(*zip(*points, strict=True), "o-", color=f"C{index}", label=name)
    panel.set(xlabel=axis, title=f"{rows[0]['workload']}: {METRICS[metric].lower()}")
    panel.set_xticks(sizes, map(str, sizes))
    panel.xaxis.set_minor_locator(NullLocator())
    panel.yaxis.set_major_formatter(EngFormatter("B" if metric == "peak_bytes" else "s"))
    panel.grid(alpha=0.3)


def plot_counts(counts, path):
    """A panel for each figure. A bar is slotfuse's share of the other model's, in one row."""
    other = counts["other"]
    rows = [row for row in counts["rows"] if row["headline"] and other in row["counts"]]
    names = [row["title"].partition(", B=")[0].replace("`", "") for row in rows]
    picture = Figure(figsize=(10, 3), layout="constrained")
    panels = picture.subplots(1, len(FIGURES), sharey=True)
    for panel, (key, label) in zip(panels, FIGURES.items(), strict=True):
        shares = [100 * row["counts"]["ours"][key] / row["counts"][other][key] for row in rows]
        bars = panel.barh(names, shares, color=["C0" if share <= 100 else "C3" for share in shares])
        panel.bar_label(bars, [f"{share:.{int(share < 10)}f}%" for share in shares], padding=3)
        panel.axvline(100, color="grey", linewidth=1, zorder=0)
        panel.set(title=label, xlim=(0, 1.25 * max(*shares, 100)), xticks=[100])
        panel.set_xticklabels([other])
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    picture.suptitle(f"slotfuse as a share of the {other} model: counted, not timed")
    picture.savefig(path, dpi=90)
