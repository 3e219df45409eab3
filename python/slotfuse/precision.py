"""The dtypes of arithmetic. Gates, states and sums are float32 or wider."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

# cuBLAS keeps its fastest kernels for widths that are multiples of this. A CPU gains nothing.
COLUMN_ALIGNMENT = {"cuda": 64}


def wide_dtype(*tensors: Tensor | None) -> torch.dtype:
    """float64 if any of the tensors is, otherwise float32."""
    for tensor in tensors:
        if tensor is not None and tensor.dtype == torch.float64:
            return torch.float64
    return torch.float32


def as_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    """``x.to(dtype)``, which even with nothing to do takes as long as a small op."""
    return x if x.dtype == dtype else x.to(dtype)


def operand_dtype(activations: torch.dtype, wide: torch.dtype) -> torch.dtype:
    """What a kernel multiplies and keeps for its backward. float16 lacks the range for decays."""
    return activations if activations == torch.bfloat16 and wide == torch.float32 else wide


def log_keep_floor(dtype: torch.dtype) -> float:
    """The least `log_keep` that counts: what a slot keeps below this is lost in `dtype` anyway."""
    return (-60 if dtype == torch.float64 else -30) * math.log(2)


def product_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which a matrix product takes `x`, which autocast lowers."""
    if x.is_meta or x.dtype == torch.float64 or not torch.is_autocast_enabled(x.device.type):
        return x.dtype
    return torch.get_autocast_dtype(x.device.type)


def without_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    """A context in which matrix products on the device of `tensor` keep their operands' dtype."""
    if tensor.is_meta or not torch.is_autocast_enabled(tensor.device.type):
        return nullcontext()
    return torch.autocast(tensor.device.type, enabled=False)
