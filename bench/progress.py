"""The parts of a report that say how far a run came, what failed, and what was absent."""

from collections import Counter, defaultdict

from bench import plan
from bench.figures import table

_MOST_FAILURES_SHOWN = 40


def open_jobs(results):
    return [job for job in plan.jobs(results) if _is_open(results.outcomes.get(job.name))]


def _is_open(outcome):
    return outcome is None or "disturbed" in outcome


def failures(results):
    """slotfuse's own failures: why each job failed, by name."""
    return {
        job.name: why
        for job in plan.jobs(results)
        if job.essential and (why := results.outcomes.get(job.name, {}).get("failed"))
    }


def status(results):
    """A sentence or two if the run is partial or something failed, and otherwise nothing."""
    left, failed, sentences = open_jobs(results), len(failures(results)), []
    if left:
        stages = ", ".join(dict.fromkeys(job.stage for job in left))
        sentences.append(f"**This report is partial.** Still open: {stages}.")
    if failed:
        sentences.append(f"**{failed} of slotfuse's checks, tests and rows failed.**")
    return " ".join(sentences)


def stages(results):
    counts = defaultdict(Counter)
    for job in plan.jobs(results):
        outcome = results.outcomes.get(job.name)
        if _is_open(outcome):
            counts[job.stage].update({"open": 1, "unlisted": job.lists})
        elif trouble := outcome.keys() & {"failed", "missing"}:
            counts[job.stage].update(trouble)
        elif not job.lists:
            counts[job.stage]["done"] += 1
    lines = [
        [
            stage,
            *(str(count[kind]) for kind in ("done", "failed", "missing")),
            f"{count['open']}{' or more' if count['unlisted'] else ''}",
        ]
        for stage, count in counts.items()
    ]
    return table(["Stage", "Done", "Failed", "Absent or skipped", "Open"], lines)


def failure_table(results):
    found = list(failures(results).items())
    if not found:
        return []
    note = f"The first {min(len(found), _MOST_FAILURES_SHOWN)} of {len(found)}."
    log = f"Tracebacks are in `{results.path.with_suffix('.log').name}`, which the run wrote."
    return [table(["Job", "Failure"], found[:_MOST_FAILURES_SHOWN]), f"{note} {log}"]


def absences(results):
    """A list of what could not take part, with the reasons."""
    reasons = defaultdict(dict)
    for job in plan.jobs(results):
        if why := results.outcomes.get(job.name, {}).get("missing"):
            reasons[why][job.arguments.get("name", job.stage)] = None
    lines = [f"{', '.join(names)}: {why}" for why, names in reasons.items()]
    if not results.header["gpu"] and not results.header["tests"]:
        lines.append(f"{plan.TESTS}, {plan.SANITIZER}: needs a GPU")
    if results.header["gpu"] and not results.identity["extension"]:
        lines.append("the CUDA extension: it was not built or cannot run, so graph ops fell back")
    return ["\n".join(f"- {line}" for line in lines)] if lines else []


def check_output(results):
    output = results.outcomes.get(plan.CHECK, {}).get("output")
    return [f"```text\n{output.strip()}\n```"] if output else []
