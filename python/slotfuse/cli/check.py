"""`slotfuse check`: what runs on this machine, and whether the kernels give the right values."""

import multiprocessing
import os
import platform
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from importlib import import_module
from itertools import islice
from textwrap import fill
from typing import NamedTuple

import torch

from slotfuse import __version__
from slotfuse.backend import Toolkit, triton_toolkit, use_backend
from slotfuse.cli.environment import chosen_backend, describe_device
from slotfuse.extension import extension_toolkit, load_cpu_kernels
from slotfuse.testing import Case, all_cases, case_named
from slotfuse.training.world import pick_device

TOOLKITS: dict[str, Toolkit] = {"triton": triton_toolkit, "extension": extension_toolkit}
_MOST_WORKERS = 8
_GPU_BYTES_PER_WORKER = 2**30


class Probe(NamedTuple):
    """One call of a case, at one of its `probes` sizes."""

    case: str
    sizes: dict[str, object]
    device: torch.device
    dtype: torch.dtype

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix("torch.")


def run(options: Namespace) -> int:
    device, cases = pick_device(options.device), all_cases()
    for label, line in _environment(device).items():
        print(f"{label:<9} {line}")

    print("\nThe backend that the ops take:")
    choices = {
        case.name: ": ".join(chosen_backend(TOOLKITS[case.toolkit], device)) for case in cases
    }
    _print_grouped(choices)

    print("\nEach kernel against its definition, by the worst error in an output or gradient:")
    obstacles = {case.name: why for case in cases if (why := TOOLKITS[case.toolkit](device))}
    runnable = [case for case in cases if case.name not in obstacles]
    failed = _check_kernels(runnable, device)
    _print_grouped({name: f"not run: {why}" for name, why in obstacles.items()})

    print(f"\n{len(runnable) - failed} ok, {failed} failed, {len(obstacles)} not run.")
    if device.type == "cpu" and triton_toolkit(device) is None:
        print("Triton's interpreter ran on the CPU: that proves logic, not a GPU's results.")
    elif device.type == "cpu" and _version("triton") is not None:
        print("TRITON_INTERPRET=1 slotfuse check runs the Triton kernels on the CPU.")
    return 1 if failed else 0


def _print_grouped(lines: dict[str, str]) -> None:
    """Print each different line once, above the names of the ops that it is about."""
    names = defaultdict(list)
    for name, line in lines.items():
        names[line].append(name)
    for line, ops in names.items():
        print(f"  {line}")
        print(fill(", ".join(ops), 100, initial_indent="    ", subsequent_indent="    "))


def _check_kernels(cases: list[Case], device: torch.device) -> int:
    """Print a verdict on each case, and return how many failed."""
    probes = {case.name: probes_of(case, device) for case in cases}
    outcomes = _outcomes([probe for some in probes.values() for probe in some], _workers(device))
    failed, width = 0, max(map(len, probes), default=0)
    for name, some in probes.items():
        faults, errors = [], defaultdict[str, float](float)
        for probe, outcome in zip(some, islice(outcomes, len(some)), strict=True):
            if isinstance(outcome, str):
                sizes = "".join(f", {size}={value}" for size, value in probe.sizes.items())
                faults.append(f"FAILED: {probe.precision}{sizes}: {outcome}")
            else:
                errors[probe.precision] = max(errors[probe.precision], outcome)
        passed = "ok: " + ", ".join(f"{dtype} {error:.0e}" for dtype, error in errors.items())
        print(f"  {name:<{width}}  {faults[0] if faults else passed}", flush=True)
        failed += bool(faults)
    return failed


def probes_of(case: Case, device: torch.device) -> list[Probe]:
    """The first sizes in every dtype and the others in one, since each dtype compiles anew."""
    # Triton's interpreter does not round to 16 bits as a GPU does.
    on_gpu = device.type == "cuda"
    dtypes = [torch.bfloat16, torch.float16, torch.float32] if on_gpu else [torch.float32]
    first, *others = case.probes
    calls = [(first, dtype) for dtype in dtypes] + [(sizes, dtypes[0]) for sizes in others]
    return [Probe(case.name, sizes, device, dtype) for sizes, dtype in calls]


def _workers(device: torch.device) -> int:
    """On a GPU nearly all the time goes to compiling, which several processes do side by side."""
    if device.type != "cuda":
        return 1
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return min(os.cpu_count() or 1, free_bytes // _GPU_BYTES_PER_WORKER, _MOST_WORKERS)


def _outcomes(probes: list[Probe], workers: int) -> Iterator[float | str]:
    if workers < 2:
        yield from map(_outcome, probes)
        return
    pool = ProcessPoolExecutor(
        workers, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)
    )
    try:
        for future in [pool.submit(_outcome, probe) for probe in probes]:
            try:
                yield future.result()
            except BrokenProcessPool:
                yield "a process that was checking the kernels died"
    finally:
        pool.shutdown(cancel_futures=True)


def _outcome(probe: Probe) -> float | str:
    """The worst relative error, or what is wrong."""
    case = case_named(probe.case)
    torch.manual_seed(0)
    try:
        inputs = case.inputs(probe.device, probe.dtype, **probe.sizes)
        with use_backend("kernel"):
            actual = case.run(inputs)
        return case.judge(inputs, actual, case.expected(inputs))
    except Exception as error:  # one broken kernel must not hide the others
        kind = "" if isinstance(error, AssertionError) else f"{type(error).__name__}: "
        return kind + " ".join(str(error).split())


def _environment(device: torch.device) -> dict[str, str]:
    cuda = f"CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
    return {
        "slotfuse": __version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": f"{torch.__version__}, {cuda}",
        "triton": _version("triton") or "not installed",
        "numpy": _version("numpy") or "not installed",
        "extension": f"for GPUs: {_cuda_extension()}; for CPUs: {_cpu_extension()}",
        "device": describe_device(device),
    }


def _cuda_extension() -> str:
    return _why_not(lambda: import_module("slotfuse._cuda")) or "built"


def _cpu_extension() -> str:
    if reason := _why_not(load_cpu_kernels):
        return reason
    return f"built, using {load_cpu_kernels().__name__.rpartition('_')[2]} instructions"


def _why_not(load: Callable[[], object]) -> str | None:
    try:
        load()
    except ModuleNotFoundError:
        return "not built"
    except ImportError as error:
        return f"built, but cannot be loaded: {error}"
    return None


def _version(package: str) -> str | None:
    try:
        return str(import_module(package).__version__)
    except ImportError:
        return None
