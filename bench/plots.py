"""The curves as one picture. Only this file needs matplotlib."""

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullLocator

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
