"""The host side that all launchers share."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.compiler import CompiledKernel

from slotfuse.plans import forget_plans
from slotfuse.recording import RECORDING
from slotfuse.triton_kernels.tuning import FORGET_PLANS

FORGET_PLANS.append(forget_plans)

# The versions of Triton whose `JITFunction.run` does nothing that `_repeater` leaves out.
_KNOWN_TRITON = triton.__version__.startswith(("3.6.", "3.7.", "3.8.", "3.9."))

INTERPRETING = tl.constexpr(triton.knobs.runtime.interpret)

View = tuple[Any, ...]
"""A tensor followed by its strides: how kernels take strided arguments."""


class Constants:
    """Base of the dataclasses that a kernel takes as one compile-time argument.

    Each field reaches device code as a `tl.constexpr`. Instances hash by identity, which keeps
    launches cheap, so make them in a cached function.
    """

    def __post_init__(self) -> None:
        if not INTERPRETING:  # the interpreter runs device code as Python, on plain values
            vars(self).update({name: tl.constexpr(value) for name, value in vars(self).items()})


def launch(kernel: Any, programs: int, device: torch.device, *args: Any, **settings: Any) -> None:
    """Run `programs` instances of `kernel` on the current stream of `device`.

    Grids have one axis, since the other two end at 65,535.
    """
    if programs == 0:
        return
    settings["enable_fp_fusion"] = True  # Triton's default changes in 3.10, and rounding with it
    recording = RECORDING.get()
    if recording is None:
        _through_triton(kernel, programs, device, args, settings)
        return
    with recording.paused():
        compiled = _through_triton(kernel, programs, device, args, settings)
        named = kernel.arg_names[len(args) :]
        defaults = inspect.signature(kernel.fn).parameters
        args += tuple(settings.pop(name, defaults[name].default) for name in named)
        recording.add_launch(_repeater(kernel, compiled, programs, device, settings), args)


def _through_triton(
    kernel: Any,
    programs: int,
    device: torch.device,
    args: tuple[Any, ...],
    settings: dict[str, Any],
) -> Any:
    """Triton's own launch, which finds or compiles the code for these arguments and returns it."""
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return kernel[(programs,)](*args, **settings)
    return kernel[(programs,)](*args, **settings)


def _repeater(
    kernel: Any, compiled: Any, programs: int, device: torch.device, options: dict[str, Any]
) -> Callable[..., None]:
    """A function that repeats a launch on other tensors, given all of the kernel's arguments.

    It starts the code that Triton chose, without having Triton choose again. It leaves the launch
    to Triton under the interpreter, on an unknown version, and while a tool is watching.
    """

    def through_triton(*args: Any) -> None:
        _through_triton(kernel, programs, device, args, options)

    if not _KNOWN_TRITON or not isinstance(compiled, CompiledKernel) or _is_watched(kernel):
        return through_triton
    drivers, driver = triton.runtime.driver, triton.runtime.driver.active
    index = driver.get_current_device() if device.index is None else device.index
    run, code, metadata = compiled.run, compiled.function, compiled.packed_metadata

    def directly(*args: Any) -> None:
        elsewhere = drivers.active is not driver or driver.get_current_device() != index
        if elsewhere or _is_watched(kernel):
            through_triton(*args)
        else:  # the three Nones are the two launch hooks, and the description that they would get
            stream = driver.get_current_stream(index)
            run(programs, 1, 1, stream, code, metadata, None, None, None, *args)

    return directly


def _is_watched(kernel: Any) -> bool:
    """Whether a profiler's hook, or a mode that compiles other code, is on in Triton."""
    runtime = triton.knobs.runtime
    enter, leave = runtime.launch_enter_hook, runtime.launch_exit_hook
    return bool(
        getattr(enter, "calls", enter)  # a chain of hooks, unless a tool has put a function there
        or getattr(leave, "calls", leave)
        or kernel.pre_run_hooks
        or runtime.debug
        or runtime.add_stages_inspection_hook
        or triton.knobs.compilation.instrumentation_mode
    )


def view(tensor: Tensor | None) -> View | None:
    return None if tensor is None else (tensor, *tensor.stride())


def row_view(tensor: Tensor | None) -> View | None:
    """`tensor` as a matrix over its last dimension, copied only if its strides rule that out."""
    return None if tensor is None else view(tensor.reshape(-1, tensor.shape[-1]))


def gates_view(gates: Tensor) -> View:
    """[B, T, G, M] gates, or [B, T, M] ones as the same set for every head."""
    *leading, last = gates.stride()
    return (gates, *leading, last) if gates.ndim == 4 else (gates, *leading, 0, last)


def triton_dtype(dtype: torch.dtype) -> tl.dtype:
    return _TRITON_DTYPES[dtype]


# Triton's own cdiv and next_power_of_2 also serve device code, and cost microseconds on the host.
def ceil_div(size: int, block: int) -> int:
    return -(-size // block)


def padded(size: int, minimum: int = 1) -> int:
    """The power of two that a tile needs to cover `size`."""
    return max(1 << max(size - 1, 0).bit_length(), minimum)


_TRITON_DTYPES = {
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
}
