"""The choice between an op's kernel and its PyTorch reference."""

import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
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


@dataclass(frozen=True, eq=False)
class _Block:
    """A `use_backend` block that has not ended."""

    backend: str
    thread: int
    checkpoint: object  # the one, if any, whose own code opened the block


_DEFAULT = _checked(os.environ.get("SLOTFUSE_BACKEND") or "auto", "SLOTFUSE_BACKEND")

_open_blocks: tuple[_Block, ...] = ()  # of all threads, the newest first
_blocks_lock = threading.RLock()
# That of the newest block. torch.compile traces and guards a global, but no thread's own state.
_compiled_backend = _DEFAULT
_backend_around: WeakKeyDictionary[object, str] = WeakKeyDictionary()  # each checkpoint's forward
_warned: set[tuple[str, str]] = set()


@contextmanager
def use_backend(name: Backend) -> Iterator[None]:
    """Select the backend of every op called inside the block.

    ``"auto"`` takes a kernel wherever one applies, ``"kernel"`` raises where none does, and
    ``"reference"`` always runs plain PyTorch. ``SLOTFUSE_BACKEND`` sets the default.

    The choice also holds in other threads, unless they are inside a block of their own.
    """
    global _compiled_backend
    _checked(name, "use_backend: name")
    if torch.compiler.is_compiling():
        outer, _compiled_backend = _compiled_backend, name
        try:
            yield
        finally:
            _compiled_backend = outer
        return

    current_backend()  # lets a checkpoint around this block note its own backend first
    running = torch_internals.running_checkpoint()
    block = _Block(name, threading.get_ident(), running and running.checkpoint)
    _change_blocks(lambda blocks: (block, *blocks))
    try:
        yield
    finally:  # blocks of different threads can end in any order
        _change_blocks(lambda blocks: tuple(other for other in blocks if other is not block))


def _change_blocks(change: Callable[[tuple[_Block, ...]], tuple[_Block, ...]]) -> None:
    global _open_blocks, _compiled_backend
    with _blocks_lock:
        _open_blocks = change(_open_blocks)
        _compiled_backend = _open_blocks[0].backend if _open_blocks else _DEFAULT


def current_backend() -> str:
    """The backend in force.

    A checkpoint's recomputation must save the same tensors as its forward did. So it gets the
    backend of that forward, whichever block it runs in.
    """
    if torch.compiler.is_compiling():
        return _compiled_backend
    blocks = _open_blocks
    if not blocks and not _backend_around:
        return _DEFAULT

    thread = threading.get_ident()
    block = next((own for own in blocks if own.thread == thread), blocks[0] if blocks else None)
    backend = block.backend if block else _DEFAULT
    running = torch_internals.running_checkpoint()
    if running is None or (block and block.checkpoint is running.checkpoint):
        return backend
    if running.is_recomputation:  # a forward that noted nothing left by the shortcut above
        return _backend_around.get(running.checkpoint, _DEFAULT)
    return _backend_around.setdefault(running.checkpoint, backend)


def can_read(tensor: Tensor) -> bool:
    """Whether Python can look at the values of `tensor` without stalling a GPU or a tracer."""
    return (
        tensor.is_cpu
        and not torch.compiler.is_compiling()
        and type(tensor) in (Tensor, torch.nn.Parameter)
        and not torch_internals.in_function_transform()
        and not torch_internals.in_dispatch_mode()
        and not torch.jit.is_tracing()
    )


def can_branch_on(tensor: Tensor) -> bool:
    """Whether the values of `tensor` may decide what autograd keeps for the backward pass.

    A checkpoint's two runs must keep the same tensors, even if only one of them `can_read`.
    """
    return can_read(tensor) and torch_internals.running_checkpoint() is None


def is_transformed() -> bool:
    """Whether a tracer or a transform is running, which can follow only plain PyTorch."""
    return (
        torch.compiler.is_compiling()
        or torch_internals.in_function_transform()
        or torch_internals.in_forward_mode()
        or torch.jit.is_tracing()
    )


def needs_plain_backward(gradient: Tensor) -> bool:
    """Whether this backward pass is itself differentiated or batched, which no kernel serves."""
    return (
        torch.is_grad_enabled()
        or torch_internals.in_forward_mode()
        or torch_internals.is_batched_gradient(gradient)
    )


@torch_internals.constant_under_compile
def gpu_obstacle(device: torch.device) -> str | None:
    """Why `device` is not a GPU that the kernels are built for."""
    return _gpu_obstacle(device)


@cache
def _gpu_obstacle(device: torch.device) -> str | None:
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
    if backend == "reference" or tensor.is_meta:
        return False
    if backend == "auto" and toolkit is triton_toolkit and not tensor.is_cuda:
        return False  # Triton's interpreter is for tests, and runs only when it is asked for
    reason = toolkit(tensor.device) or limit
    if torch_internals.in_function_transform() or torch_internals.in_forward_mode():
        reason = reason or "the kernels serve neither torch.func nor forward-mode differentiation"
    if torch.jit.is_tracing():
        reason = reason or "torch.jit.trace cannot record the kernels"
    if reason is None:
        return True
    if backend == "kernel":
        raise RuntimeError(f"{op}: the backend is 'kernel', but {reason}")
    if tensor.is_cuda and not torch.compiler.is_compiling() and (op, reason) not in _warned:
        _warned.add((op, reason))
        warnings.warn(f"slotfuse.{op} falls back to PyTorch: {reason}", stacklevel=3)
    return False
