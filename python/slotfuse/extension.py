"""The extensions built from csrc/, one for GPUs and one for CPUs: which can run, and how."""

import ctypes
import os
from collections.abc import Callable
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from slotfuse.backend import gpu_obstacle
from slotfuse.recording import RECORDING
from slotfuse.torch_internals import (
    constant_under_compile,
    current_stream_handle,
    library_path,
)

# In the order of Dtype in csrc/api.h.
DTYPES = (
    *(torch.float32, torch.bfloat16, torch.float16, torch.float64),
    *(torch.int32, torch.int64, torch.bool, torch.uint8),
)
_DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}

# What setup.py builds the CPU kernels for. A processor that has one set also has the later ones.
INSTRUCTION_SETS = ("avx512", "avx2", "default")

_is_forked = False


@constant_under_compile
def extension_toolkit(device: torch.device) -> str | None:
    """The `Toolkit` of the graph kernels."""
    return _obstacle(device)


def takes_cpu_kernels(device: torch.device) -> bool:
    """Whether tensors on `device` go to the CPU kernels, and not to the CUDA ones."""
    return device.type == "cpu"


def launch(name: str, *arguments: Tensor | float | None) -> None:
    """Call the function `name` of csrc/api.h, on the current stream or on PyTorch's threads.

    Outputs must be contiguous; inputs are copied if they are not.
    """
    dense = [_dense(each) if isinstance(each, Tensor) else each for each in arguments]
    device = next(each.device for each in dense if isinstance(each, Tensor))
    function, on_cpu = getattr(_module_for(device), name), takes_cpu_kernels(device)

    def call(*described: Any) -> None:
        if on_cpu:
            function(torch.get_num_threads(), *described)
        else:
            _call_on(device, function, _current_stream(device), *described)

    recording = RECORDING.get()
    if recording is None:
        call(*_describe(dense, Tensor.data_ptr))
        return
    with recording.paused():
        call(*_describe(dense, Tensor.data_ptr))
        recording.add_launch(call, _describe(dense, lambda tensor: tensor), addresses=True)


def _dense(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_contiguous() else tensor.contiguous()


def _describe(arguments: list[Any], address: Callable[[Tensor], Any]) -> list[Any]:
    """The arguments as csrc/bindings.cpp takes them: a tensor is (address, dtype, *shape)."""
    return [
        (address(each), _DTYPE_CODES[each.dtype], *each.shape) if isinstance(each, Tensor) else each
        for each in arguments
    ]


def workspace_size(name: str, device: torch.device, nodes: int) -> int:
    """What the function `name` of csrc/api.h says that a graph of so many nodes needs."""
    return getattr(_module_for(device), name)(nodes)


@cache
def load_cpu_kernels() -> ModuleType:
    """The build for the best instructions that PyTorch uses here. Raises ImportError if none loads.

    So ``ATEN_CPU_CAPABILITY`` lowers the choice for both.
    """
    for instructions in usable_instruction_sets():
        try:
            module = _import_cpu_build(instructions)
            break
        except ImportError:  # an old compiler may have managed only the plainer builds
            if instructions == "default":
                raise
    module.share_threads(0 if _is_forked else _openmp_of_torch())
    return module


def usable_instruction_sets() -> tuple[str, ...]:
    """The `INSTRUCTION_SETS` that this processor has, best first."""
    best = torch.backends.cpu.get_cpu_capability().lower()
    return INSTRUCTION_SETS[INSTRUCTION_SETS.index(best) if best in INSTRUCTION_SETS else -1 :]


def _import_cpu_build(instructions: str) -> ModuleType:
    return import_module(f"slotfuse._cpu_{instructions}")


def _openmp_of_torch() -> int:
    """The address of GOMP_parallel in the runtime that PyTorch links, or 0 if it links none."""
    entry = getattr(ctypes.CDLL(library_path()), "GOMP_parallel", None)
    return 0 if entry is None else ctypes.cast(entry, ctypes.c_void_p).value or 0


def _leave_openmp() -> None:
    """A forked child has OpenMP's record of its threads but not the threads, and would hang."""
    global _is_forked
    _is_forked = True
    if load_cpu_kernels.cache_info().currsize:
        load_cpu_kernels().share_threads(0)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_openmp)


def _module_for(device: torch.device) -> ModuleType:
    return load_cpu_kernels() if takes_cpu_kernels(device) else _load()


@cache
def _obstacle(device: torch.device) -> str | None:
    return _cpu_obstacle() if takes_cpu_kernels(device) else _cuda_obstacle(device)


def _cpu_obstacle() -> str | None:
    try:
        load_cpu_kernels()
    except ModuleNotFoundError:
        return "the CPU kernels were not built; reinstall slotfuse with a C++17 compiler on PATH"
    except ImportError as error:
        return f"the CPU kernels cannot be loaded ({error}); reinstall slotfuse"
    return None


def _cuda_obstacle(device: torch.device) -> str | None:
    if reason := gpu_obstacle(device):
        return reason
    try:
        _call_on(device, _load().probe)
    except ModuleNotFoundError:
        return "the CUDA extension was not built; reinstall slotfuse with nvcc 12 or later on PATH"
    except ImportError as error:
        return f"the CUDA extension cannot be loaded ({error}); reinstall slotfuse"
    except RuntimeError as error:
        return (
            f"the CUDA extension cannot run on {device} ({error}); reinstall slotfuse with an nvcc "
            "that the driver supports, and with this GPU in TORCH_CUDA_ARCH_LIST if that is set"
        )
    return None


@cache
def _load() -> ModuleType:
    return import_module("slotfuse._cuda")


def _call_on(device: torch.device, function: Callable[..., None], *arguments: Any) -> None:
    # The extension's own copy of the CUDA runtime follows the thread's current context.
    if device.index == torch.cuda.current_device():
        function(*arguments)
        return
    with torch.cuda.device(device.index):
        function(*arguments)


def _current_stream(device: torch.device) -> int:
    return current_stream_handle(device.index)
