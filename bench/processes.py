"""A worker process, as the supervisor sees it."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

from bench import ROOT

MARK = "bench message: "
"""Starts each line of a worker's output that is meant for the supervisor, in JSON."""

_OUTPUT_KEPT = 8000
# A request for an optional driver function counts as an API error, and PyTorch makes several.
_SANITIZER_OPTIONS = ("--tool", "memcheck", "--report-api-errors", "no", "--print-limit", "3")


class Worker:
    """A process group that can be paused, and that ends when this process does, even by SIGKILL."""

    def __init__(self, kind, settings):
        self.kind = kind
        self.job = None
        self.started = False  # whether it has finished its imports
        self.waiting = False  # whether it is ready to be timed
        self.running_s = self.paused_s = 0.0  # in its current step
        self.output = ""  # the end of what it printed during this job
        self._unread = b""

        command = [sys.executable, "-m", "bench.worker", kind, json.dumps(settings)]
        environment = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}  # the workers already fill the cores
        # glibc otherwise returns freed memory by chance, which can double a CPU op's time.
        environment |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**32)}
        if kind == "sanitizer":
            command = [_sanitizer(), *_SANITIZER_OPTIONS, *command]
            environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"  # each tensor gets its own bounds
        self._process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=environment | dict(os.environ),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            start_new_session=True,
        )
        self._groups = {self._process.pid}
        self._guard = guard_of(self._process)

    def fileno(self):
        return self._process.stdout.fileno()

    def send(self, message):
        with suppress(BrokenPipeError):  # the next read reports its end
            self._process.stdin.write(json.dumps(message).encode() + b"\n")

    def read(self):
        """The messages that have arrived, or None if the process has closed its output."""
        chunk = os.read(self.fileno(), 2**20)
        if not chunk:
            return None
        *lines, self._unread = (self._unread + chunk).split(b"\n")
        messages = []
        for line in (line.decode(errors="replace") for line in lines if line):
            if line.startswith(MARK):
                messages.append(json.loads(line.removeprefix(MARK)))
            else:
                self.output = f"{self.output}{line}\n"[-_OUTPUT_KEPT:]
        return messages

    def note_start(self, group):
        """A launcher such as compute-sanitizer may have given the worker a group of its own."""
        self._groups.add(group)
        self.started, self.running_s = True, 0.0

    def has_exited(self):
        return self._process.poll() is not None

    def signal(self, number):
        for group in self._groups:
            with suppress(ProcessLookupError):
                os.killpg(group, number)

    def stop(self):
        """End the process and its children. Returns its exit status, negative for a signal."""
        self.signal(signal.SIGKILL)
        self._guard.communicate()
        self._process.stdin.close()
        self._process.stdout.close()
        with suppress(subprocess.TimeoutExpired):  # a process can stick in the GPU's driver
            self._process.wait(10)
        return self._process.returncode


def guard_of(process):
    """A shell that kills the group led by `process` once the pipe from this process closes."""
    return subprocess.Popen(
        ["sh", "-c", f"read line; kill -s KILL -- -{process.pid}"],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def _sanitizer():
    beside_nvcc = os.environ.get("CUDA_HOME", "/usr/local/cuda") + "/bin/compute-sanitizer"
    if found := shutil.which("compute-sanitizer") or shutil.which(beside_nvcc):
        return found
    raise FileNotFoundError("compute-sanitizer is not installed")
