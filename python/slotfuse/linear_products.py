"""The three matrix products of a linear layer, by the library that is fastest for them.

That is PyTorch's usual one, with one exception. On x86 CPUs PyTorch multiplies float32 with MKL,
which leaves AVX-512 unused on AMD's processors. oneDNN, which PyTorch also ships, uses it and takes
half the time. It has no derivative, so `slotfuse.reuse.linear` is what autograd sees.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from slotfuse.backend import can_read
from slotfuse.precision import without_autocast
from slotfuse.torch_internals import in_forward_mode, is_batched_gradient, onednn_linear

_CPU = torch.cpu.get_capabilities()
_ONEDNN_IS_FASTER = bool(
    torch.backends.mkl.is_available()
    and torch.backends.mkldnn.is_available()
    and "AMD" in _CPU.get("cpu_name", "")
    and _CPU.get("avx512_f")
)
# A call of oneDNN costs about 15 us more. A weight of this size wins that back with a single row,
# and a smaller one with so many multiplications.
_LARGE_WEIGHT, _LARGE_PRODUCT = 2**17, 2**24
# For a weight's gradient oneDNN first transposes `d_out`, which only so many inputs pay for.
_LEAST_INPUTS = 256
# It cannot add to a total either, so that is done for so many outputs at a time.
_OUTPUTS_AT_ONCE = 1024
_FEW_ROWS = 128  # covers a tick of Conveyer, for which a second product would cost a tenth more


def suits_onednn(x: Tensor, weight: Tensor) -> bool:
    """Whether ``F.linear(x, weight)`` is faster by oneDNN. This reads no value."""
    return (
        _ONEDNN_IS_FASTER
        and x.is_cpu
        and not torch.compiler.is_compiling()
        and (weight.numel() >= _LARGE_WEIGHT or x.numel() * len(weight) >= _LARGE_PRODUCT)
        and x.dtype == weight.dtype == torch.float32
        and x.shape[-1] == weight.shape[1]
        and x.numel() > 0
        # With gaps in the weight, oneDNN runs a loop that is a thousand times slower.
        and (weight.is_contiguous() or weight.T.is_contiguous())
        and not torch.is_autocast_enabled("cpu")
        and bool(torch.backends.mkldnn.enabled)
    )


def takes_onednn(x: Tensor, weight: Tensor, addend: Tensor | None) -> bool:
    """Whether oneDNN suits, and neither autograd nor a tracer has to see the product."""
    if not suits_onednn(x, weight) or in_forward_mode():
        return False
    if addend is not None and not (addend.dtype == x.dtype and addend.is_contiguous()):
        return False
    tracks = torch.is_grad_enabled()
    operands = (x, weight) if addend is None else (x, weight, addend)
    return all(
        can_read(each) and not (tracks and each.requires_grad) and not is_batched_gradient(each)
        for each in operands
    )


def linear_output(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``F.linear(x, weight, bias)``."""
    if not takes_onednn(x, weight, bias):
        return F.linear(x, weight, bias)
    rows = x.numel() // x.shape[-1]
    if rows == _round_rows(rows):
        return onednn_linear(x, weight, bias)
    most, rest = x.reshape(rows, -1).tensor_split([_round_rows(rows)])
    out = x.new_empty(*x.shape[:-1], len(weight))
    parts = onednn_linear(most, weight, bias), F.linear(rest, weight, bias)
    torch.cat(parts, out=out.view(rows, -1))
    return out


def input_gradient(d_out: Tensor, weight: Tensor) -> Tensor:
    """``d_out @ weight``."""
    return linear_output(d_out, weight.T) if d_out.is_cpu else d_out @ weight


def add_weight_gradient(total: Tensor | None, d_out: Tensor, x: Tensor) -> Tensor:
    """Add ``d_out.T @ x`` to `total` in place, or return it if there is no total yet."""
    if x.is_cpu and x.shape[1] >= _LEAST_INPUTS and takes_onednn(d_out.T, x.T, total):
        rows = _round_rows(len(x))
        d_most, inputs = d_out[:rows].T, x[:rows].contiguous().T
        if total is None:
            total = onednn_linear(d_most, inputs, None)
        else:
            parts = zip(total.split(_OUTPUTS_AT_ONCE), d_most.split(_OUTPUTS_AT_ONCE), strict=True)
            for part, d_part in parts:
                part.add_(onednn_linear(d_part, inputs, None))
        if rows == len(x):
            return total
        d_out, x = d_out[rows:], x[rows:]
    with without_autocast(x):
        return d_out.T @ x if total is None else total.addmm_(d_out.T, x)


def _round_rows(rows: int) -> int:
    """How many of the rows go to oneDNN: all of a few, and otherwise eight ninths or more.

    It compiles and keeps a kernel for each shape, which for batches of ever new lengths would add
    up to gigabytes. This leaves eight shapes between one power of two and the next.
    """
    dropped_bits = rows.bit_length() - 4 if rows > _FEW_ROWS else 0
    return rows >> dropped_bits << dropped_bits
