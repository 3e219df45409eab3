"""The machine and the code that a run measures."""

import hashlib
import os
import platform
import re
import subprocess
from datetime import date
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

import torch

from bench import PUBLISHED, ROOT, measure
from bench.measure import DEVICE, ON_GPU
from slotfuse.backend import current_backend
from slotfuse.extension import extension_toolkit

_PACKAGES = ("slotfuse", "triton", "fla-core", "liger-kernel", "accelerated-scan", "pytest")
_SOURCE_SUFFIXES = (".py", ".json", ".cu", ".cuh", ".cpp", ".h")
_MEMORY_PER_WORKER = 4 * 2**30


def identity():
    """What must be equal for the results of two runs to belong together."""
    return {
        "device": _device_name(),
        "code": fingerprint(),
        "backend": current_backend(),
        "extension": extension_toolkit(torch.device("cuda:0" if ON_GPU else "cpu")) is None,
    }


def of_run():
    versions = {"python": platform.python_version(), "torch": torch.__version__}
    versions |= {"cuda": torch.version.cuda} | {name: _version(name) for name in _PACKAGES}
    return {
        "date": date.today().isoformat(),
        "commit": _commit(),
        "versions": {name: str(number) for name, number in versions.items() if number},
        "copy_bytes_per_s": measure.copy_bytes_per_s(),
    }


def fingerprint():
    """A hash of the slotfuse that is imported, wherever it lies, and of what measures it."""
    folders = {name: ROOT / name for name in ("bench", "csrc", "tests")}
    folders["slotfuse"] = Path(find_spec("slotfuse").origin).parent
    folders["slotfuse/triton_kernels"] = Path(find_spec("slotfuse.triton_kernels").origin).parent
    files = {
        f"{name}/{path.relative_to(folder).as_posix()}": path
        for name, folder in folders.items()
        for path in folder.rglob("*")
        if path.suffix in _SOURCE_SUFFIXES and path.parent != PUBLISHED
    }
    digest = hashlib.sha256()
    for name in sorted(files):
        digest.update(name.encode() + hashlib.sha256(files[name].read_bytes()).digest())
    return digest.hexdigest()[:12]


def workers():
    """How many workers the cores and the memory allow. On a CPU one already uses every core."""
    if not ON_GPU:
        return 1
    memory = torch.cuda.get_device_properties(DEVICE).total_memory
    return max(min(len(os.sched_getaffinity(0)), memory // _MEMORY_PER_WORKER), 1)


def _device_name():
    if ON_GPU:
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    model = info.exists() and re.search(r"model name\s*: (.*)", info.read_text(encoding="utf-8"))
    return f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads"


def _version(package):
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _commit():
    command = "git describe --always --dirty --abbrev=12 --exclude '*'"
    done = subprocess.run(command, shell=True, cwd=ROOT, capture_output=True, text=True)
    return done.stdout.strip() or "unknown"
