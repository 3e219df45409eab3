"""Running a step from a CUDA graph, for generation and for training."""

from collections.abc import Callable
from functools import cache
from typing import Generic, TypeVar

import torch
from torch import Tensor

R = TypeVar("R")


class CapturedStep(Generic[R]):
    """Calls ``step(*inputs)``: as it is for the first `warmup` calls, then from a CUDA graph.

    Every call takes exactly one step, so warming up neither wastes work nor needs undoing. On any
    device but a CUDA one, each call is a plain call.

    A replay runs no Python. `step` must therefore keep its state in tensors that it updates in
    place, and read no device value on the host. Inputs are copied into the graph's buffers, and
    the result is overwritten by the next call. The default generator draws anew on each replay.
    """

    def __init__(self, step: Callable[..., R], device: torch.device, *, warmup: int = 3) -> None:
        self._step = step
        self._device = device
        self._warmup = warmup
        self._captured: tuple[torch.cuda.CUDAGraph, list[Tensor], R] | None = None

    def __call__(self, *inputs: Tensor) -> R:
        if self._device.type != "cuda":
            return self._step(*inputs)
        with torch.cuda.device(self._device):
            if self._warmup > 0:
                self._warmup -= 1
                return self._warm_up(inputs)
            if self._captured is None:
                self._captured = self._capture(inputs)
            graph, buffers, result = self._captured
            for buffer, given in zip(buffers, inputs, strict=True):
                if (given.shape, given.dtype) != (buffer.shape, buffer.dtype):
                    raise ValueError(
                        f"the step was captured for {buffer.dtype} {list(buffer.shape)}, "
                        f"got {given.dtype} {list(given.shape)}"
                    )
                buffer.copy_(given, non_blocking=True)
            graph.replay()
            return result

    def _warm_up(self, inputs: tuple[Tensor, ...]) -> R:
        """Compile kernels and make lazy allocations, on the stream that will be captured."""
        current, side = torch.cuda.current_stream(), _side_stream(torch.cuda.current_device())
        side.wait_stream(current)
        with torch.cuda.stream(side):
            result = self._step(*inputs)
        current.wait_stream(side)
        return result

    def _capture(self, inputs: tuple[Tensor, ...]) -> tuple[torch.cuda.CUDAGraph, list[Tensor], R]:
        graph, buffers = torch.cuda.CUDAGraph(), [given.clone() for given in inputs]
        side = _side_stream(torch.cuda.current_device())
        # Other threads, such as NCCL's watchdog or a data loader's, may use CUDA meanwhile.
        with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
            result = self._step(*buffers)
        return graph, buffers, result


@cache
def _side_stream(device_index: int) -> torch.cuda.Stream:
    """One per device, because cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device_index)
