"""Checks, tests and times slotfuse on this machine within a budget, and writes a report."""

import argparse
import fcntl
import os
import re
import select
import shutil
import signal
import sys
import time
from pathlib import Path

from bench import PUBLISHED, SCRATCH, progress, report
from bench.install import install
from bench.processes import Worker
from bench.results import Results
from bench.supervisor import Supervisor

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def parse(arguments):
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    add = parser.add_argument
    seconds = {"type": _positive(float), "metavar": "SECONDS"}
    add("--budget", default=480, help="when to stop, or inf (default: 480)", **seconds)
    add("--selection", default="full", help="full (the default), quick or tiny")
    add("--sweep", action="store_true", help="time the kernels' candidate tile settings instead")
    add("--only", type=_pattern, default="", metavar="REGEX", help="run the jobs that match")
    add("--no-tests", dest="tests", action="store_false", help="skip tests and compute-sanitizer")
    add("--out", type=Path, metavar="FOLDER", help="write here, and leave the README alone")
    start = parser.add_mutually_exclusive_group().add_argument
    start("--resume", type=Path, metavar="FILE", help="continue from this results file")
    start("--fresh", action="store_true", help="set earlier results aside and start again")
    add("--retry", action="store_true", help="run the jobs that failed earlier again")
    add("--workers", type=_positive(int), help="default: one a core on a GPU, and one on a CPU")
    add("--hang-after", default=120, help="when a job counts as hung (default: 120)", **seconds)
    add("--install", action="store_true", help="build this tree first, and measure that build")
    add("--plugin", action="append", default=[], metavar="MODULE", help="import it in each worker")
    options = parser.parse_args(arguments)
    options.for_workers = {
        "selection": options.selection,
        "sweep": options.sweep,
        "plugins": options.plugin,
    }
    return options


def _positive(kind):
    def number(text):
        if not kind(text) > 0:
            raise argparse.ArgumentTypeError(f"must be positive, got {text}")
        return kind(text)

    return number


def _pattern(text):
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is no regular expression: {error}") from None


def run(options, should_stop):
    """Returns whether all of slotfuse's own jobs that have run were successful."""
    earlier = options.resume and Results(options.resume)  # a bad file should fail at once
    if options.install:
        site = SCRATCH / "site"
        install(site, should_stop)
        paths = [str(site), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))

    worker = Worker("tasks", options.for_workers)
    machine = _describe_machine(worker, should_stop)
    path = _results_path(options, machine["header"]["identity"])
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".log").open("a", buffering=1, encoding="utf-8") as log:
        try:
            fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another run is writing {path}") from None
        results = _open_results(path, machine, earlier, options)
        results.append({"run": machine["run"]})
        slots = options.workers or machine["workers"]
        print(f"Writing {path}, with {slots} worker{'s' * (slots > 1)}", flush=True)
        Supervisor(results, options, slots, worker, log).run(should_stop)

    page = report.write_page(results)
    if path.parent == PUBLISHED:
        report.update_readme()
    print(f"\n{report.summary(results)}\n\nThe whole report is in {page}")
    return not progress.failures(results)


def _describe_machine(worker, should_stop):
    worker.send({"task": "describe", "arguments": {}})
    while not should_stop():
        messages = worker.read() if select.select([worker], [], [], 0.1)[0] else []
        if messages is None:
            raise ValueError(f"a worker could not start:\n{worker.output}")
        for message in messages:
            if "started" in message:
                worker.note_start(message["started"])
            elif "failed" in message["outcome"]:
                raise ValueError(message["outcome"]["failed"].removeprefix("ValueError: "))
            else:
                return message["outcome"]
    raise InterruptedError("stopped before the first worker had started")


def _results_path(options, identity):
    """Only a run that aims at the whole report replaces the published one."""
    whole = options.selection == "full" and not (options.sweep or options.only.pattern)
    folder = options.out or (PUBLISHED if whole and not options.plugin else SCRATCH)
    return folder.resolve() / report.file_name(identity)


def _open_results(path, machine, earlier, options):
    def differences(results):
        return "; ".join(results.differences(header["identity"], machine["run"]["versions"]))

    header = machine["header"]
    if earlier:
        if why := differences(earlier):
            raise ValueError(f"--resume: {earlier.path} is from another setup: {why}")
        if not (path.exists() and path.read_bytes().startswith(earlier.path.read_bytes())):
            report.set_aside(path, f"this run continues {earlier.path}")
            shutil.copyfile(earlier.path, path)
    elif options.fresh:
        report.set_aside(path, "--fresh asks for that")
    elif path.exists() and (why := differences(Results(path))):
        if options.out:
            raise ValueError(f"{path} is from another setup: {why}. Use --fresh or another --out")
        report.set_aside(path, f"it is from another setup: {why}")
    return Results(path) if path.exists() else Results.create(path, header)


def main(arguments=None):
    options, received = parse(arguments), []
    deadline = time.monotonic() + options.budget
    for number in _SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, frame: received.append(number))
    try:
        status = 0 if run(options, lambda: received or time.monotonic() > deadline) else 1
    except (OSError, ValueError) as error:
        print(f"python -m bench: error: {error}", file=sys.stderr)
        status = 2
    return 128 + received[0] if received else status


if __name__ == "__main__":
    sys.exit(main())
