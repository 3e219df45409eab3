"""A sweep as a picture."""

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullLocator


def plot_sweep(rows, metrics, path):
    """A log-log panel for each of the two `metrics`, which map to their labels."""
    axis = rows[0]["axis"]
    sizes = [row["sizes"][axis] for row in rows]
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for panel, (metric, label) in zip(figure.subplots(1, 2), metrics.items(), strict=True):
        for index, name in enumerate(rows[0]["contenders"]):
            values = [row["contenders"].get(name, {}).get(metric) for row in rows]
            points = [(size, value) for size, value in zip(sizes, values, strict=True) if value]
            if points:
                panel.loglog(*zip(*points, strict=True), "o-", color=f"C{index}", label=name)
        panel.set(xlabel=axis, title=label)
        panel.set_xticks(sizes, map(str, sizes))
        panel.xaxis.set_minor_locator(NullLocator())
        panel.yaxis.set_major_formatter(EngFormatter("B" if metric == "peak_bytes" else "s"))
        panel.grid(alpha=0.3)
    if figure.axes[0].lines:
        figure.axes[0].legend(frameon=False)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=80)
