"""Running a step from a CUDA graph, for generation and for training."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

R = TypeVar("R")

# A capture records whatever is sent to its stream, so threads take turns on the side stream.
_SIDE_STREAM_LOCK = threading.RLock()


class _Capture(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    result: Any


class CapturedStep(Generic[R]):
    """Calls ``step(*inputs)``: as it is for the first `warmup` calls, then from a CUDA graph.

    Every call takes exactly one step, so warming up neither wastes work nor needs undoing. On any
    device but a CUDA one, each call is a plain call.

    A replay runs no Python. `step` must therefore keep its state in tensors that it updates in
    place, and read no device value on the host. Inputs are copied into the graph's buffers, and
    the result is overwritten by the next call. The default generator draws anew on each replay.

    `step` should not be a method of the object that keeps this one. That is a reference cycle,
    which leaves the graph to the garbage collector, perhaps in the middle of someone's capture.
    """

    def __init__(self, step: Callable[..., R], device: torch.device, *, warmup: int = 3) -> None:
        self._step = step
        self._device = device
        self._warmup = warmup
        self._recording: _Capture | None = None

    def __call__(self, *inputs: Tensor) -> R:
        if self._device.type != "cuda":
            return self._step(*inputs)
        with torch.cuda.device(self._device):
            if self._warmup > 0:
                self._warmup -= 1
                # Compile kernels and make lazy allocations, on the stream that will be captured.
                with _on_side_stream():
                    return self._step(*inputs)
            if self._recording is None:
                buffers = [given.clone() for given in inputs]
                with capturing() as graph:
                    result = self._step(*buffers)
                self._recording = _Capture(graph, buffers, result)
            for buffer, given in zip(self._recording.inputs, inputs, strict=True):
                if (given.shape, given.dtype) != (buffer.shape, buffer.dtype):
                    raise ValueError(
                        f"the step was captured for {buffer.dtype} {list(buffer.shape)}, "
                        f"got {given.dtype} {list(given.shape)}"
                    )
                buffer.copy_(given, non_blocking=True)
            self._recording.graph.replay()
            return self._recording.result


@contextmanager
def capturing() -> Iterator[torch.cuda.CUDAGraph]:
    """Capture the block on the current device, into a graph that outlives any other safely."""
    with _on_side_stream(), _collector_paused():
        _release_cublas_workspace()
        graph = torch.cuda.CUDAGraph()
        with _capture_into(graph):
            yield graph
        _release_cublas_workspace()


def no_capture_running() -> AbstractContextManager[object]:
    """A context for drawing random numbers, since another thread's capture takes the generator."""
    return _SIDE_STREAM_LOCK


def _release_cublas_workspace() -> None:
    """Make the current stream's next matrix product allocate a new workspace.

    PyTorch keeps cuBLAS's scratch memory by stream, and a graph holds only its address. Destroying
    any graph frees the workspace of its stream, even if other graphs still use it
    (https://github.com/pytorch/pytorch/issues/193402). A stream for each graph is no cure, since
    `torch.cuda.Stream` hands out the same 32 in turn.

    Called before a capture, this makes the graph allocate its workspace in its own memory pool,
    which stays reserved for as long as the graph lives. Called after, it keeps later work on the
    stream out of that memory.

    It works by destroying a trivial graph. So it does nothing in a version of PyTorch without the
    fault, and unlike PyTorch's private call it spares the workspaces of other streams.
    """
    graph, scratch = torch.cuda.CUDAGraph(), torch.empty(1, device=torch.cuda.current_device())
    with _capture_into(graph):
        scratch.zero_()  # PyTorch warns about an empty graph
    graph.reset()


def _capture_into(graph: torch.cuda.CUDAGraph) -> AbstractContextManager[None]:
    # Other threads, such as NCCL's watchdog or a data loader's, may use CUDA meanwhile.
    stream = torch.cuda.current_stream()
    return torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")


@contextmanager
def _collector_paused() -> Iterator[None]:
    """The collector could destroy an old graph, which CUDA forbids during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _on_side_stream() -> Iterator[None]:
    """Run the block on a stream that can be captured, in order with the current stream's work."""
    with _SIDE_STREAM_LOCK:
        current, side = torch.cuda.current_stream(), _side_stream(torch.cuda.current_device())
        side.wait_stream(current)
        try:
            with torch.cuda.stream(side):
                yield
        finally:  # a block that raises, as on Ctrl-C, may have queued work too
            current.wait_stream(side)


@cache
def _side_stream(device_index: int) -> torch.cuda.Stream:
    """One per device, because cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device_index)
