"""The jobs of a run, in order of value. A job is the unit that is recorded, lost or resumed."""

from dataclasses import dataclass, field
from itertools import product
from math import prod

from bench.rows import MAIN

STAGES = CHECK, HEADLINE, MODELS, TESTS, SANITIZER, OTHERS = (
    "slotfuse check",
    "headline ops",
    "model steps",
    "GPU tests",
    "compute-sanitizer",
    "other rows",
)
_BUILDS = ("compile", "FLA", "accelerated-scan")
_MOST_COMBINATIONS = 24


@dataclass(frozen=True)
class Job:
    name: str
    stage: str
    task: str  # a method in bench/tasks.py or bench/testing.py
    arguments: dict = field(default_factory=dict)
    worker: str = "tasks"  # or "tests", or "sanitizer"
    lists: bool = False  # its result names more jobs
    slow: bool = False  # it compiles much, so it gets twice as long before it counts as hung
    patient: bool = False  # it takes minutes: it gets twice that again, and few run at once
    alone: bool = False  # it needs all of the device's memory
    essential: bool = True  # its failure is slotfuse's, and fails the run


def title(row):
    passes = "" if "new" in row["sizes"] else f", {row['passes']}"
    return f"{row['workload']}, {sizes_of(row)}{passes}"


def sizes_of(row):
    return settings_text(row["sizes"])


def settings_text(values):
    return " ".join(f"{name}={value}" for name, value in values.items())


def row_job_name(row, contender):
    return f"{title(row)}, {contender}"


def jobs(results):
    """Every job that is known so far. The result of one that `lists` brings more."""
    rows = sorted(results.header["rows"], key=lambda row: not row["headline"])
    if results.identity["sweep"]:
        planned = [job for row in tiled_rows(rows) for job in _tile_jobs(results, row)]
    else:
        planned = [_row_job(results, row, name) for row in rows for name in row["contenders"]]
        if results.header["check"]:
            planned.append(Job(CHECK, CHECK, "check", slow=True))
        if results.header["tests"]:
            planned += _test_jobs(results, TESTS, "tests")
            planned += _test_jobs(results, SANITIZER, "sanitizer")
    by_name = {}
    for job in sorted(planned, key=lambda job: STAGES.index(job.stage)):
        by_name.setdefault(job.name, job)  # a point of a curve may be a main shape too
    return list(by_name.values())


def _stage(results, row):
    has_gpu_target = results.header["gpu"] and row["section"] == MAIN and row["targets"]
    if not (row["headline"] or has_gpu_target):
        return OTHERS
    return HEADLINE if row["op"] else MODELS


def _row_job(results, row, contender):
    compiles_a_model = "compile" in contender and not row["op"]
    return Job(
        row_job_name(row, contender),
        OTHERS if compiles_a_model else _stage(results, row),
        "contender",
        {"row": row, "name": contender},
        slow=any(word in contender for word in _BUILDS),
        patient=results.header["gpu"] and (compiles_a_model or contender == "FLA"),
        essential=contender.startswith("slotfuse"),
    )


def _test_jobs(results, stage, worker):
    listing = Job(f"{stage}: collection", stage, "collect", worker=worker, lists=True)
    found = results.outcomes.get(listing.name, {})
    return [listing] + [
        Job(f"{stage}: {test}", stage, "run", {"test": test}, worker, alone=kind == "alone")
        for kind in ("shared", "alone")
        for test in found.get(kind, [])
    ]


def tiled_rows(rows):
    """The rows that a sweep tries tile settings on: each op's sizes, with its fullest pass."""
    ops = [row for row in rows if row["op"] and row["axis"] is None]
    fullest = {}
    for row in ops:
        key = row["workload"], sizes_of(row)
        if key not in fullest or len(row["passes"]) > len(fullest[key]["passes"]):
            fullest[key] = row
    return list(fullest.values())


def _tile_jobs(results, row):
    stage = _stage(results, row)
    yield Job(row_job_name(row, "rules"), stage, "rules", {"row": row}, lists=True)
    for rule, candidates in tile_candidates(results, row).items():
        for name, values in candidates.items():
            arguments = {"row": row, "rule": rule, "values": values}
            yield Job(name, stage, "candidate", arguments, essential=False)


def tile_candidates(results, row):
    """For each rule that the row uses, the settings to try by job name. The rule's own is first."""
    rules = results.outcomes.get(row_job_name(row, "rules"), {}).get("rules", {})
    return {
        rule: {
            row_job_name(row, f"{rule}: {settings_text(values)}"): values
            for values in _combinations(**found)
        }
        for rule, found in rules.items()
    }


def _combinations(chosen, candidates):
    """All of them if they are few, and otherwise those that differ from `chosen` in one field."""
    if prod(map(len, candidates.values())) <= _MOST_COMBINATIONS:
        changes = [dict(zip(candidates, v, strict=True)) for v in product(*candidates.values())]
    else:
        changes = [{name: value} for name, values in candidates.items() for value in values]
    return [chosen | change for change in [{}, *changes]]
