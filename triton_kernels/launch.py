"""The host side that all launchers share."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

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
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            kernel[(programs,)](*args, **settings)
    else:
        kernel[(programs,)](*args, **settings)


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
