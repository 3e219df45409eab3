"""The matrix products of `linear_cross_entropy`, which its kernels and its fallback share.

The tokens are taken a chunk at a time, through one buffer::

    logits    = hidden @ weight.T + bias
    d_logits  = (softmax(logits) - onehot(targets)) * lift        in place
    d_hidden  = d_logits @ weight
    d_weight += d_logits.T @ hidden
    d_bias   += d_logits.sum(0)

So the forward pass finds the gradients, and the backward pass only scales them.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from slotfuse import linear_products
from slotfuse.precision import COLUMN_ALIGNMENT, as_dtype

_SMALL_CHUNK_BYTES = 32 * 2**20
_LARGE_CHUNK_BYTES = 256 * 2**20
_USUAL_CHUNKS = 4
_FAST_MULTIPLE = 8  # a vocabulary that is a multiple of this is not worth a copy of the weight


class LossCall(NamedTuple):
    """The checked arguments of one call, as the kernels and the fallback take them."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    targets: Tensor
    ignore_index: int
    mean: bool
    dtype: torch.dtype  # of the matrix products


class LossGradients(NamedTuple):
    """Those of the summed loss, times `lift`, in float32 or wider. None if not wanted."""

    hidden: Tensor | None  # [tokens, D]
    weight: Tensor | None  # [padded vocabulary, D]
    bias: Tensor | None  # [padded vocabulary]

    @property
    def any_wanted(self) -> bool:
        return any(gradient is not None for gradient in self)


def lift(dtype: torch.dtype) -> float:
    """What the logits' gradient is multiplied by before it is rounded to `dtype`.

    Its entries lie between -1 and 1, and this moves them to the top of float16's range. So they
    keep what a loss scale would keep for them, although that arrives only in the backward pass.
    """
    return 2.0**15 if dtype == torch.float16 else 1.0


def padded_vocabulary(weight: Tensor, dtype: torch.dtype) -> int:
    """The number of columns of logits, which cuBLAS needs aligned for its fast kernels."""
    vocabulary = weight.shape[0]
    if weight.dtype == dtype and vocabulary % _FAST_MULTIPLE == 0:
        return vocabulary
    return vocabulary + -vocabulary % COLUMN_ALIGNMENT.get(weight.device.type, 1)


def count_chunks(tokens: int, width: int, row_bytes: int) -> int:
    """Into how many chunks to cut `tokens` hidden states, whose logits take `row_bytes` each.

    Every chunk reads the weight and rewrites its gradient. So it has at least `width` tokens, at
    which its logits are as many as the weight's entries.
    """
    total = tokens * row_bytes
    chunks = min(-(-total // _SMALL_CHUNK_BYTES), _USUAL_CHUNKS)
    chunks = max(chunks, -(-total // _LARGE_CHUNK_BYTES))
    return max(min(chunks, tokens // width), 1)


def sweep(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gradients: LossGradients,
    chunks: int,
    score: Callable[[Tensor, slice], None],
) -> None:
    """Fill `gradients`. `hidden` is ``[tokens, D]``, in the dtype of the products.

    ``score(logits, rows)`` takes the loss of the tokens `rows`. If any gradient is wanted, it
    overwrites their logits with `d_logits`, which is 0 in the padding and for ignored tokens.
    """
    tokens, columns = hidden.shape[0], padded_vocabulary(weight, hidden.dtype)
    if tokens == 0:
        for gradient in gradients:
            if gradient is not None:
                gradient.zero_()
        return
    weight = _padded(weight, columns, hidden.dtype)
    bias = None if bias is None else _padded(bias, columns, hidden.dtype)
    step = -(-tokens // chunks)
    starts = range(0, tokens, step)
    in_place = not linear_products.takes_onednn(hidden, weight, bias)
    buffer = hidden.new_empty(step if in_place else 0, columns)
    bias_sums = None if gradients.bias is None else gradients.bias.new_empty(len(starts), columns)
    for index, start in enumerate(starts):
        rows = slice(start, start + step)
        inputs = hidden[rows]
        if in_place:
            logits = _logits_into(buffer[: tokens - start], inputs, weight, bias)
        else:  # oneDNN allocates its results itself
            logits = linear_products.linear_output(inputs, weight, bias)
        score(logits, rows)
        if gradients.hidden is not None and in_place:
            _multiply(logits, weight, gradients.hidden[rows], accumulate=False)
        elif gradients.hidden is not None:
            gradients.hidden[rows] = linear_products.input_gradient(logits, weight)
        if gradients.weight is not None and in_place:
            _multiply(logits.T, inputs, gradients.weight, accumulate=index > 0)
        elif gradients.weight is not None:
            total = gradients.weight if index else gradients.weight.zero_()
            linear_products.add_weight_gradient(total, logits, inputs)
        if bias_sums is not None:
            torch.sum(logits, 0, dtype=bias_sums.dtype, out=bias_sums[index])
        del logits  # before the next chunk's are made
    if bias_sums is not None:
        torch.sum(bias_sums, 0, out=gradients.bias)


def _logits_into(out: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return torch.mm(hidden, weight.T, out=out)
    return torch.addmm(bias, hidden, weight.T, out=out)


def _padded(tensor: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
    """`tensor` in `dtype` with zeros after its own rows, from one pass over it at most."""
    own = tensor.shape[0]
    if own == rows:
        return as_dtype(tensor, dtype)
    result = tensor.new_empty(rows, *tensor.shape[1:], dtype=dtype)
    result[:own].copy_(tensor)
    result[own:].zero_()
    return result


def _multiply(left: Tensor, right: Tensor, out: Tensor, accumulate: bool) -> None:
    """Write ``left @ right`` to `out`, whose dtype may be wider, or add it there."""
    widening = {}
    if left.dtype != out.dtype:
        if out.is_cuda:  # only cuBLAS adds 16-bit products straight into float32
            widening = {"out_dtype": out.dtype}
        elif left.dtype == torch.float16:  # a sum of lifted gradients would overflow
            left, right = left.to(out.dtype), right.to(out.dtype)
        else:  # a CPU may have bfloat16 products that are far faster than its float32 ones
            product = torch.mm(left, right, out=left.new_empty(out.shape))
            torch.add(out, product, out=out) if accumulate else out.copy_(product)
            return
    if accumulate:
        torch.addmm(out, left, right, out=out, **widening)  # type: ignore[call-overload]
    else:
        torch.mm(left, right, out=out, **widening)  # type: ignore[call-overload]
