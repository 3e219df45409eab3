"""`slotfuse check`: what runs on this machine, and whether the kernels agree with the fallbacks."""

import platform
from argparse import Namespace
from importlib import import_module

import torch
from torch import Tensor

from slotfuse import __version__
from slotfuse.backend import triton_toolkit
from slotfuse.cli.environment import chosen_backend, describe_device
from slotfuse.cli.probes import PROBES, Probe
from slotfuse.training.world import pick_device

_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 1e-2, torch.float16: 1e-2}
_NAME_WIDTH = max(len(probe.op) for probe in PROBES)


def run(options: Namespace) -> int:
    device = pick_device(options.device)
    for label, line in _environment(device).items():
        print(f"{label:<9} {line}")

    print("\nThe backend that each op takes:")
    for probe in PROBES:
        backend, reason = chosen_backend(probe.toolkit, device)
        print(f"  {probe.op:<{_NAME_WIDTH}}  {backend}: {reason}")

    # Triton's interpreter does not round to 16 bits as a GPU does.
    dtypes = list(_TOLERANCES) if device.type == "cuda" else [torch.float32]
    print("\nEach kernel against its fallback, by the worst error in an output or gradient:")
    verdicts = []
    for probe in PROBES:
        if obstacle := probe.toolkit(device):
            verdict, detail = "not run", obstacle
        else:
            verdict, detail = _compare(probe, device, dtypes)
        verdicts.append(verdict)
        print(f"  {probe.op:<{_NAME_WIDTH}}  {verdict}: {detail}", flush=True)

    passed, failed, skipped = (verdicts.count(kind) for kind in ("ok", "FAILED", "not run"))
    print(f"\n{passed} ok, {failed} failed, {skipped} not run.")
    if device.type == "cpu" and triton_toolkit(device) is None:
        print("Triton's interpreter ran on the CPU: that proves logic, not a GPU's results.")
    elif device.type == "cpu" and _version("triton") is not None:
        print("TRITON_INTERPRET=1 slotfuse check runs the Triton kernels on the CPU.")
    return 1 if failed else 0


def _environment(device: torch.device) -> dict[str, str]:
    cuda = f"CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
    return {
        "slotfuse": __version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": f"{torch.__version__}, {cuda}",
        "triton": _version("triton") or "not installed",
        "numpy": _version("numpy") or "not installed",
        "extension": _extension(),
        "device": describe_device(device),
    }


def _extension() -> str:
    try:
        import_module("slotfuse._cuda")
    except ModuleNotFoundError:
        return "not built"
    except ImportError as error:
        return f"built, but cannot be loaded: {error}"
    return "built"


def _version(package: str) -> str | None:
    try:
        return str(import_module(package).__version__)
    except ImportError:
        return None


def _compare(probe: Probe, device: torch.device, dtypes: list[torch.dtype]) -> tuple[str, str]:
    details = []
    for dtype in dtypes:
        precision, tolerance = str(dtype).removeprefix("torch."), _TOLERANCES[dtype]
        try:
            actual = probe.results("kernel", device, dtype)
            expected = probe.results("reference", device, dtype)
        except Exception as error:  # one broken kernel must not hide the others
            return "FAILED", f"{precision}: {type(error).__name__}: {' '.join(str(error).split())}"
        errors = {name: _error(actual.get(name), value) for name, value in expected.items()}
        for name, size in errors.items():
            if not size <= tolerance:
                return "FAILED", f"{precision}: {name} is off by {size:.1e}, over {tolerance:.0e}"
        details.append(f"{precision} {max(errors.values()):.0e}")
    return "ok", ", ".join(details)


def _error(actual: Tensor | None, expected: Tensor) -> float:
    """Relative RMS error. Indices and edges must be equal."""
    if actual is None or actual.shape != expected.shape:
        return torch.inf
    if not expected.is_floating_point():
        return 0.0 if torch.equal(actual, expected) else torch.inf
    return float((actual.double() - expected).norm() / expected.norm())
