"""The CUDA extension built from csrc/: whether it can run, and how it is called."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from slotfuse.backend import gpu_obstacle
from slotfuse.recording import RECORDING
from slotfuse.torch_internals import constant_under_compile, current_stream_handle

# In the order of Dtype in csrc/api.h.
DTYPES = (
    *(torch.float32, torch.bfloat16, torch.float16, torch.float64),
    *(torch.int32, torch.int64, torch.bool, torch.uint8),
)
_DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}


@constant_under_compile
def cuda_toolkit(device: torch.device) -> str | None:
    """The `Toolkit` of the graph kernels."""
    return _obstacle(device)


def launch(name: str, *arguments: Tensor | float) -> None:
    """Call the function `name` of csrc/api.h on the current stream of the tensors' device.

    Outputs must be contiguous; inputs are copied if they are not.
    """
    dense = [_dense(each) if isinstance(each, Tensor) else each for each in arguments]
    device = next(each.device for each in dense if isinstance(each, Tensor))
    function = getattr(_load(), name)

    def call(*described: Any) -> None:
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


def _describe(arguments: list[Tensor | float], address: Callable[[Tensor], Any]) -> list[Any]:
    """The arguments as csrc/bindings.cpp takes them: a tensor is (address, dtype, *shape)."""
    return [
        (address(each), _DTYPE_CODES[each.dtype], *each.shape) if isinstance(each, Tensor) else each
        for each in arguments
    ]


def connectivity_workspace(nodes: int) -> int:
    """Bytes of device memory that the connectivity kernel needs for each graph."""
    return _load().connectivity_workspace(nodes)


@cache
def _obstacle(device: torch.device) -> str | None:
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
