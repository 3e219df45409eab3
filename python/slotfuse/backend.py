"""The choice between an op's kernel and its PyTorch reference."""

import os
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Literal, get_args

import torch
from torch import Tensor

Backend = Literal["auto", "kernel", "reference"]

Toolkit = Callable[[torch.device], str | None]
"""Says why a family of kernels cannot run on a device, or returns None if it can."""

_HAS_TRITON = find_spec("triton") is not None
_INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
_NO_BACKWARD = -1  # the graph task id outside a backward pass


def _checked(name: str, source: str) -> str:
    if name not in get_args(Backend):
        raise ValueError(f"{source} must be 'auto', 'kernel' or 'reference', got {name!r}")
    return name


# Module globals, because torch.compile traces and guards those and cannot trace a ContextVar.
_backend = _checked(os.environ.get("SLOTFUSE_BACKEND") or "auto", "SLOTFUSE_BACKEND")
_chosen_in_task = _NO_BACKWARD
# (autograd sequence number, the backend in force until then), oldest first.
_switches: deque[tuple[int, str]] = deque(maxlen=4096)
_warned: set[tuple[str, str]] = set()


@contextmanager
def use_backend(name: Backend) -> Iterator[None]:
    """Select the backend of every op called inside the block, in all threads.

    ``"auto"`` takes a kernel wherever one applies, ``"kernel"`` raises where none does, and
    ``"reference"`` always runs plain PyTorch. ``SLOTFUSE_BACKEND`` sets the default.
    """
    global _chosen_in_task
    outer_backend, outer_task = _backend, _chosen_in_task
    _switch(_checked(name, "use_backend: name"))
    if not torch.compiler.is_compiling():
        _chosen_in_task = torch._C._current_graph_task_id()
    try:
        yield
    finally:
        _switch(outer_backend)
        _chosen_in_task = outer_task


def _switch(name: str) -> None:
    global _backend
    if not torch.compiler.is_compiling() and not _inside_checkpoint():
        _switches.append((torch.autograd._get_sequence_nr(), _backend))
    _backend = name


def _inside_checkpoint() -> bool:
    """Whether this code belongs to a checkpoint, which makes its switches again by itself."""
    if torch._C._current_graph_task_id() != _NO_BACKWARD:
        return True
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def current_backend() -> str:
    """The backend in force.

    An op called during a backward pass is a checkpoint recomputing its forward. It has to save the
    same tensors as the first time, so it gets the backend under which the running node was made.
    """
    if torch.compiler.is_compiling():
        return _backend
    if torch._C._current_graph_task_id() in (_NO_BACKWARD, _chosen_in_task):
        return _backend
    node = torch._C._current_autograd_node()
    if node is None:
        return _backend
    made_at = node._sequence_nr()
    return next((backend for until, backend in _switches if made_at < until), _backend)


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
    if reason is None and torch._C._are_functorch_transforms_active():
        reason = "the kernels do not run under torch.func transforms"
    if reason is None:
        return True
    if backend == "kernel":
        raise RuntimeError(f"{op}: the backend is 'kernel', but {reason}")
    if not torch.compiler.is_compiling() and (op, reason) not in _warned:
        _warned.add((op, reason))
        warnings.warn(f"slotfuse.{op} falls back to PyTorch: {reason}", stacklevel=3)
    return False
