"""Steps of the graph references for tensors that Python `can_read`.

NumPy packs bits and sorts faster than PyTorch, and a call to it costs a third as much, which
decides the time on small graphs. Its matrix products are avoided: their threads fight PyTorch's.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from slotfuse.torch_internals import float32_matmul_precision

ROUNDED_PRODUCTS = ("tf32", "bf16")
NUMPY_DTYPES = {torch.float32: np.float32, torch.float64: np.float64}
_MODERATE_EXPONENT = 35
_FEW_WORDS = 2**11  # up to here, PyTorch's threads cost more than they save
_SHIFTS = np.arange(32, dtype=np.int32)
_BITS_OF_ONE = 0x3F800000  # in float32


def array_of(tensor: Tensor) -> np.ndarray:
    return tensor.numpy(force=True)


def unpack_flags(bits: np.ndarray, nodes: int) -> np.ndarray:
    """int32 ``[..., W]`` to boolean ``[..., J]``."""
    octets = np.ascontiguousarray(bits, "<i4").view(np.uint8)
    return np.unpackbits(octets, -1, nodes, "little").view(bool)


def unpack_numbers(bits: np.ndarray, nodes: int, dtype: torch.dtype) -> Tensor:
    """int32 ``[..., W]`` to zeros and ones ``[..., J]``. Rows may have gaps between them."""
    if bits.size <= _FEW_WORDS and dtype in NUMPY_DTYPES:
        return torch.from_numpy(unpack_flags(bits, nodes).astype(NUMPY_DTYPES[dtype]))
    flags = (torch.from_numpy(bits[..., None]) >> torch.from_numpy(_SHIFTS)).bitwise_and_(1)
    if dtype == torch.float32:  # in place, so that a tile stays in the cache
        flags = flags.mul_(_BITS_OF_ONE).view(dtype)
    return flags.flatten(-2)[..., :nodes].to(dtype)


def pack_flags(flags: np.ndarray) -> np.ndarray:
    """Zeros and ones ``[..., 32 W]`` to int32 ``[..., W]``."""
    return np.packbits(flags, -1, "little").view("<i4").astype(np.int32, copy=False)


def product(a: Tensor, b: Tensor) -> Tensor:
    """`exact_matmul` for two batches of matrices."""
    if torch.is_autocast_enabled("cpu"):
        with torch.autocast("cpu", enabled=False):
            return product(a, b)
    if float32_matmul_precision("mkldnn") in ROUNDED_PRODUCTS:
        return torch.bmm(a.double(), b.double()).to(a.dtype)
    return torch.bmm(a, b)


def distances(a: Tensor, b: Tensor) -> Tensor:
    """From differences, since a matrix product would cancel far from the origin."""
    return torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist")


def are_moderate(x: Tensor) -> list[bool]:
    """For each graph, whether differences of finite entries square without over- or underflow."""
    exponents = np.abs(np.frexp(array_of(x))[1])
    return [each <= _MODERATE_EXPONENT for each in np.maximum.reduce(exponents, (1, 2)).tolist()]


def by_choice(takes_quick: list[bool], quick: Tensor, careful: Callable[[], Tensor]) -> Tensor:
    """Each graph's part of `quick` or of ``careful()``, so that no graph affects another's bits."""
    if all(takes_quick):
        return quick
    flags = torch.tensor(takes_quick, device=quick.device)
    return quick.where(flags.view(-1, *[1] * (quick.ndim - 1)), careful())
