"""The choice between an op's kernel and its PyTorch reference."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Literal, get_args
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from slotfuse import torch_internals

Backend = Literal["auto", "kernel", "reference"]

Toolkit = Callable[[torch.device], str | None]
"""Says why a family of kernels cannot run on a device, or returns None if it can."""

_HAS_TRITON = find_spec("triton") is not None
_INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"


def _checked(name: str, source: str) -> str:
    if name not in get_args(Backend):
        raise ValueError(f"{source} must be 'auto', 'kernel' or 'reference', got {name!r}")
    return name


# Module globals, because torch.compile traces and guards those and cannot trace a ContextVar.
_backend = _checked(os.environ.get("SLOTFUSE_BACKEND") or "auto", "SLOTFUSE_BACKEND")
_chosen_inside: object = None  # the checkpoint, if any, whose own code chose `_backend`
_backend_around: WeakKeyDictionary[object, str] = WeakKeyDictionary()  # each checkpoint's forward
_warned: set[tuple[str, str]] = set()


@contextmanager
def use_backend(name: Backend) -> Iterator[None]:
    """Select the backend of every op called inside the block, in all threads.

    ``"auto"`` takes a kernel wherever one applies, ``"kernel"`` raises where none does, and
    ``"reference"`` always runs plain PyTorch. ``SLOTFUSE_BACKEND`` sets the default.
    """
    global _backend, _chosen_inside
    current_backend()  # lets a checkpoint around this block note its own backend first
    outer = _backend, _chosen_inside
    _backend, _chosen_inside = _checked(name, "use_backend: name"), _running_checkpoint()
    try:
        yield
    finally:
        _backend, _chosen_inside = outer


def current_backend() -> str:
    """The backend in force.

    A checkpoint's recomputation must save the same tensors as its forward did. So it gets the
    backend of that forward, whichever block it runs in.
    """
    checkpoint = _running_checkpoint()
    if checkpoint is None or checkpoint is _chosen_inside:
        return _backend
    return _backend_around.setdefault(checkpoint, _backend)


def _running_checkpoint() -> object:
    return None if torch.compiler.is_compiling() else torch_internals.running_checkpoint()


def gpu_obstacle(device: torch.device) -> str | None:
    """Why `device` is not a GPU that the kernels are built for."""
    if device.type != "cuda":
        return f"the tensors are on {device.type}, not on a CUDA device"
    if torch.version.hip is not None:
        return "the kernels need an NVIDIA GPU"
    if torch.cuda.get_device_properties(device).major < 8:
        return "the kernels need compute capability 8.0 or later"
    return None


def triton_toolkit(device: torch.device) -> str | None:
    """The `Toolkit` of the Triton kernels."""
    if not _HAS_TRITON:
        return "Triton is not installed"
    if _INTERPRETING and device.type == "cpu":
        return None
    return gpu_obstacle(device)


def takes_kernel(
    op: str, tensor: Tensor, *, toolkit: Toolkit = triton_toolkit, limit: str | None = None
) -> bool:
    """Whether this call of `op` runs its kernel.

    `limit` names the kernel's limit that the call exceeds, if any. Where no kernel applies, the
    `kernel` backend raises, and `auto` warns once if `tensor` is on a GPU.
    """
    backend = current_backend()
    if backend == "reference" or tensor.is_meta or (backend == "auto" and not tensor.is_cuda):
        return False
    reason = toolkit(tensor.device) or limit
    if torch_internals.in_function_transform() or torch_internals.in_forward_mode():
        reason = reason or "the kernels serve neither torch.func nor forward-mode differentiation"
    if torch.jit.is_tracing():
        reason = reason or "torch.jit.trace cannot record the kernels"
    if reason is None:
        return True
    if backend == "kernel":
        raise RuntimeError(f"{op}: the backend is 'kernel', but {reason}")
    if not torch.compiler.is_compiling() and (op, reason) not in _warned:
        _warned.add((op, reason))
        warnings.warn(f"slotfuse.{op} falls back to PyTorch: {reason}", stacklevel=3)
    return False
