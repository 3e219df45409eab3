"""The tables of a sweep over tile settings."""

from bench import plan
from bench.figures import show, show_ratio, table


def _rules(results):
    """Each row and rule, with the settings and outcome of its candidates, the rule's own first."""
    for row in plan.tiled_rows(results.header["rows"]):
        for rule, candidates in plan.tile_candidates(results, row).items():
            outcomes = {
                plan.settings_text(values): results.outcomes.get(name, {})
                for name, values in candidates.items()
            }
            yield plan.title(row), rule, outcomes


def _times(outcomes):
    """By kernel time on a GPU. A candidate without one must not win by another measure."""
    metric = "kernel_s" if any("kernel_s" in found for found in outcomes.values()) else "wall_s"
    return {settings: found[metric] for settings, found in outcomes.items() if metric in found}


def best(results):
    lines = []
    for work, rule, outcomes in _rules(results):
        if times := _times(outcomes):
            own, fastest = next(iter(outcomes)), min(times, key=times.get)
            gain = show_ratio(times[own] / times[fastest]) if own in times else ""
            cells = [f"{name}: {show('wall_s', times.get(name))}" for name in (own, fastest)]
            lines.append([work, rule, *cells, gain, f"{len(times)} of {len(outcomes)}"])
    if not lines:
        return "No tile setting was timed. The rules apply only where the Triton kernels run."
    return table(["Work", "Rule", "Its choice", "Best", "Gain", "Timed"], lines)


def every_candidate(results):
    parts = []
    for work, rule, outcomes in _rules(results):
        times = _times(outcomes)
        lines = [[name, show("wall_s", times[name])] for name in sorted(times, key=times.get)]
        lines += [[name, f"failed: {x['failed']}"] for name, x in outcomes.items() if "failed" in x]
        if lines:
            parts += [f"### {work}: {rule}", table(["Settings", "Time"], lines)]
    return parts
