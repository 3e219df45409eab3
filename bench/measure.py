"""Time, launches and memory of one call, and the machine that they were taken on."""

import gc
import platform
import subprocess
import time
from datetime import date
from importlib.metadata import PackageNotFoundError, version
from itertools import accumulate
from pathlib import Path

import cpuinfo
import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from slotfuse.backend import current_backend

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
_PACKAGES = ("slotfuse", "torch", "triton", "fla-core", "liger-kernel", "accelerated-scan")


def clock():
    """The time at which all work queued so far is done."""
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(call):
    start = clock()
    result = call()
    return clock() - start, result


def measure(benchmark, trial, seconds):
    """The figures for a trial, from about `seconds` of repeats."""
    once, _ = timed(trial.run)
    if once < seconds:  # a short call's first run says little about the rest
        once, _ = timed(trial.run)
    calls = _between(1, seconds / 10 / once, 200)
    rounds = _between(3, seconds / (calls * once), 10)
    benchmark.pedantic(trial.run, iterations=calls, rounds=rounds)
    figures = {"wall_s": benchmark.stats.stats.median, "wall_spread_s": benchmark.stats.stats.iqr}
    if ON_GPU:
        figures |= _kernel_figures(trial.run, min(calls, 20))
    if trial.held_bytes is not None:
        figures["peak_bytes"] = trial.held_bytes + peak_bytes(trial.run)
    return figures


def _between(least, value, most):
    return max(least, min(int(value), most))


def _events(call, activity, **options):
    """The profiler's raw events. Its own parsing takes seconds for the originals' long traces."""
    with profile(activities=[activity], **options) as profiler:
        call()
        clock()
    return profiler.profiler.kineto_results.events()


def _kernel_figures(run, calls):
    def repeat():
        for _ in range(calls):
            run()

    durations = [
        event.duration_ns()
        for event in _events(repeat, ProfilerActivity.CUDA)
        if event.device_type() == DeviceType.CUDA and not event.is_user_annotation()
    ]
    if not durations:  # the driver allows no profiling
        return {}
    return {"kernel_s": sum(durations) / calls / 1e9, "launches": round(len(durations) / calls)}


def peak_bytes(run):
    """The most that tensors take during a call, above what they took before it."""
    if ON_GPU:
        gc.collect()
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        run()
        return torch.cuda.max_memory_allocated() - before
    events = _events(run, ProfilerActivity.CPU, profile_memory=True)
    changes = sorted((e for e in events if e.name() == "[memory]"), key=lambda e: e.start_ns())
    return max(accumulate((change.nbytes() for change in changes), initial=0))


def copy_bytes_per_s():
    """Bytes read plus bytes written by a copy that no cache holds."""
    source = torch.ones(2**30 if ON_GPU else 2**27, dtype=torch.uint8, device=DEVICE)
    target, repeats = torch.zeros_like(source), 20 if ON_GPU else 1
    times = [timed(lambda: [target.copy_(source) for _ in range(repeats)])[0] for _ in range(5)]
    return 2 * source.nbytes * repeats / min(times)


def environment():
    if ON_GPU:
        device = torch.cuda.get_device_name()
    else:
        device = (
            f"{cpuinfo.get_cpu_info().get('brand_raw', 'CPU')}, {torch.get_num_threads()} threads"
        )
    versions = {"python": platform.python_version(), "cuda": torch.version.cuda}
    versions |= {package: _version(package) for package in _PACKAGES}
    return {
        "device": device,
        "gpu": ON_GPU,
        "backend": current_backend(),
        "date": date.today().isoformat(),
        "commit": _commit(),
        "versions": {name: number for name, number in versions.items() if number},
        "copy_bytes_per_s": copy_bytes_per_s(),
    }


def _version(package):
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _commit():
    command = "git describe --always --dirty --abbrev=12 --exclude '*'"
    done = subprocess.run(command, shell=True, cwd=Path(__file__).parent, capture_output=True)
    return done.stdout.decode().strip() or "unknown"
