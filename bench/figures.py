"""How the figures of a row are compared and shown. A row's `contenders` map names to figures."""

from bench.plan import row_job_name
from bench.rows import COMPILED_OP, COMPILER, HOST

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


def measured_rows(results):
    """The planned rows, with the figures so far. A contender that is still open has none."""

    def figures(row, name):
        return results.outcomes.get(row_job_name(row, name), {})

    return [
        row | {"contenders": {name: figures(row, name) for name in row["contenders"]}}
        for row in results.header["rows"]
    ]


def figure(row, contender, metric):
    return row["contenders"].get(contender, {}).get(metric)


def rivals(row, metric="wall_s"):
    """The contenders other than slotfuse's own that have this figure."""
    found = row["contenders"].items()
    return [name for name, has in found if metric in has and not name.startswith("slotfuse")]


def time_metric(row, *contenders):
    """Kernel time for an op, if all of these have one. A model's user waits for the host too."""
    replayed = all(figure(row, name, "kernel_s") for name in contenders)
    return "kernel_s" if row["op"] and row["section"] != HOST and replayed else "wall_s"


def speed_up(row, rival, ours="slotfuse"):
    """The rival's time over ours, or None."""
    metric = time_metric(row, rival, ours)
    their_time, our_time = figure(row, rival, metric), figure(row, ours, metric)
    return their_time / our_time if their_time and our_time else None


def counterpart(row, rival):
    """Our contender that is like `rival`: compiled beside compiled, and eager beside eager."""
    return COMPILED_OP if rival == COMPILER and figure(row, COMPILED_OP, "wall_s") else "slotfuse"


def verdict(row, metric, value, versus, contender):
    """A target in words, what was measured, and whether that meets it."""
    measured, name = figure(row, contender, metric), METRICS[metric]
    if versus:
        named = [x for x in row["contenders"] if x.startswith(versus) and figure(row, x, metric)]
        if not named and versus == "original" and figure(row, "plain", metric):
            named = ["plain"]
        rival = min(named, key=lambda rival: figure(row, rival, metric), default=None)
        measured = figure(row, rival, metric) / measured if rival and measured else None
        goal, shown = f"{name} {value:g}x less than {rival or versus}", f"{measured or 0:.2f}x"
        if value < 1:  # `versus` is a floor, which cannot be beaten
            goal = f"{name} at most {1 / value:g}x that of {versus}"
            shown = f"{1 / (measured or 1):.2f}x"
    else:
        bound = "at least" if metric in _HIGHER_IS_BETTER else "at most"
        goal, shown = f"{name} {bound} {show(metric, value)}", show(metric, measured)
    if measured is None:
        return goal, "", "not measured"
    met = measured >= value if versus or metric in _HIGHER_IS_BETTER else measured <= value
    return goal, shown, "yes" if met else "**no**"


def show_ratio(ratio):
    """A loss is in bold."""
    if ratio is None:
        return ""
    return f"**{_digits(ratio)}x**" if ratio < 1 else f"{_digits(ratio)}x"


def show(metric, value):
    if value is None:
        return ""
    if metric in _UNITS:
        units = _UNITS[metric]
        smallest = min(units, key=units.get)
        unit = next((unit for unit, size in units.items() if value >= size), smallest)
        return f"{_digits(value / units[unit])} {unit}"
    return f"{value:.0%}" if metric == "copy_share" else f"{value:,.0f}"


def _digits(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def table(header, lines):
    lines = [header, ["---"] * len(header), *lines]
    return "\n".join(
        "| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines
    )
