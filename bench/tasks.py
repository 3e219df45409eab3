"""What a worker does for each kind of job, tests aside. Each task returns the job's outcome."""

import os
import sys
from contextlib import contextmanager
from dataclasses import asdict
from subprocess import PIPE, STDOUT, Popen

import torch

from bench import environment, measure
from bench.measure import DEVICE
from bench.rows import COMPILED_OP, COMPILER, SELECTIONS, Row
from bench.trial import Missing
from bench.workloads import WORKLOADS, rows_of
from bench.workloads.op import Op


class Tasks:
    def __init__(self, channel, kind, settings):
        self.channel, self.settings = channel, settings
        self._standard = None, None
        if measure.ON_GPU:
            torch.set_num_threads(1)  # there is a worker for each core

    @property
    def selection(self):
        name = self.settings["selection"]
        if name not in SELECTIONS:
            raise ValueError(f"--selection must be one of {', '.join(SELECTIONS)}, got {name!r}")
        return SELECTIONS[name]

    def serve(self):
        self.channel.serve(lambda task, arguments: getattr(self, task)(**arguments))

    def describe(self):
        """The header of a results file, this run's environment, and how many workers fit."""
        selection = self.selection
        header = {
            "identity": environment.identity()
            | {name: self.settings[name] for name in ("selection", "sweep")},
            "gpu": measure.ON_GPU,
            "check": selection.check,
            "tests": bool(selection.tests[DEVICE.type]),
            "rows": [described(row) for row in rows_of(selection, DEVICE.type)],
        }
        return {"header": header, "run": environment.of_run(), "workers": environment.workers()}

    def check(self):
        command, lines = [sys.executable, "-u", "-m", "slotfuse", "check"], []
        with Popen(command, stdout=PIPE, stderr=STDOUT, text=True) as process:
            for line in process.stdout:
                lines.append(line)
                print(line, end="")  # for the log, in case it hangs
                self.channel.send(progress=True)
        verdict = {"failed": f"exit status {process.returncode}"} if process.returncode else {}
        return verdict | {"output": "".join(lines)}

    def contender(self, row, name):
        if "compile" in name:
            torch.compiler.reset()
        row = _rebuilt(row)
        trial = WORKLOADS[row.workload].trial(name, row, DEVICE)
        return self._measured(row, trial, trial.result)

    def rules(self, row):
        """The tile rules that slotfuse uses for the row, with what each chooses and offers."""
        tuning, row = _tuning(), _rebuilt(row)
        trial = WORKLOADS[row.workload].trial("slotfuse", row, DEVICE)
        with tuning.recording() as chosen:
            trial.run()
        rules = {}
        for name, tiles in chosen.items():
            candidates = {key: list(found) for key, found in tuning.RULES[name].candidates.items()}
            values = {key: getattr(tiles, key) for key in candidates}
            rules[name] = {"chosen": values, "candidates": candidates}
        return {"rules": rules}

    def candidate(self, row, rule, values):
        """slotfuse's figures with these values forced on a tile rule."""
        tuning, row = _tuning(), _rebuilt(row)
        trial = WORKLOADS[row.workload].trial("slotfuse", row, DEVICE)
        if rule not in tuning.RULES:
            trial.run()  # an op imports its kernels, and with them their rules, at its first call
        with tuning.RULES[rule].forcing(**values):
            return self._measured(row, trial, _nan_filled_allocations()(trial.result))

    def _measured(self, row, trial, first_call):
        """Compile and check beside the other workers, then time with the machine to ourselves."""
        standard, start = self._standard_of(row), _cpu_seconds()
        figures = {"error": standard.error_of(first_call())}
        figures["first_call_cpu_s"] = _cpu_seconds() - start
        if standard.moved_bytes:
            figures["moved_bytes"] = standard.moved_bytes
        if trial.held_bytes is not None:
            figures["peak_bytes"] = trial.held_bytes + measure.peak_bytes(trial.run)
        measure.release_memory()

        self.channel.wait_for_turn()
        figures |= measure.times(trial, self.selection.seconds)
        if "new" in row.sizes:
            figures["tokens_per_s"] = row.sizes["B"] * row.sizes["new"] / figures["wall_s"]
        return figures

    def _standard_of(self, row):
        key = row.workload, row.sizes, row.passes
        if self._standard[0] != key:
            self._standard = None, None  # frees the last one first
            self._standard = key, WORKLOADS[row.workload].standard(row, DEVICE)
        return self._standard[1]


def described(row):
    workload, fields = WORKLOADS[row.workload], asdict(row)
    left_out = fields.pop("without")
    contenders = [name for name in workload.contenders if not name.startswith(left_out)]
    if COMPILER not in contenders and COMPILED_OP in contenders:  # it is only there to face that
        contenders.remove(COMPILED_OP)
    return fields | {"op": isinstance(workload, Op), "contenders": contenders}


def _rebuilt(row):
    return Row(row["section"], row["workload"], row["sizes"], row["passes"])


def _tuning():
    try:
        from slotfuse.triton_kernels import tuning
    except ImportError as error:
        raise Missing(str(error)) from error
    return tuning


def _cpu_seconds():
    """Of this process and of the compilers that it ran. Pauses and neighbours do not count."""
    return sum(os.times()[:4])


@contextmanager
def _nan_filled_allocations():
    """Otherwise a candidate that writes nothing could return the last one's right result."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
