"""Reference for `slot_attention`."""

import torch
from torch import Tensor

from slotfuse.precision import as_dtype, wide_dtype, without_autocast


def slot_attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    dtype, groups = wide_dtype(q), k.shape[-2]
    k, v = as_dtype(k, dtype), as_dtype(v, dtype)
    queries = as_dtype(q, dtype).unflatten(-2, (groups, q.shape[-2] // groups))  # [..., G, R, Dk]
    if torch.compiler.is_compiling():  # it fuses sums, but would copy k and v for a product
        logits = (queries[..., None, :, :, :] * k[..., None, :]).sum(-1, keepdim=True)
        out = ((logits * scale).softmax(-4) * v[..., None, :]).sum(-4)
        return as_dtype(out.flatten(-3, -2), q.dtype)
    with without_autocast(q):
        probs = (queries @ k.movedim(-3, -1) * scale).softmax(-1)  # [..., G, R, M]
        out = probs @ v.transpose(-3, -2)
    return as_dtype(out.flatten(-3, -2), q.dtype)
