"""Reference for `slot_attention`."""

import torch
from torch import Tensor

from slotfuse.precision import wide_dtype, without_autocast


def slot_attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    dtype, groups = wide_dtype(q), k.shape[-2]
    queries = q.to(dtype).unflatten(-2, (groups, q.shape[-2] // groups))  # [..., G, R, Dk]
    if torch.compiler.is_compiling():  # it fuses sums, but would copy k and v for a product
        logits = (queries[..., None, :, :, :] * k[..., None, :]).sum(-1, keepdim=True)
        out = ((logits * scale).softmax(-4) * v[..., None, :]).sum(-4)
        return out.flatten(-3, -2).to(q.dtype)
    with without_autocast(q):
        probs = (queries @ k.to(dtype).movedim(-3, -1) * scale).softmax(-1)  # [..., G, R, M]
        out = probs @ v.to(dtype).transpose(-3, -2)
    return out.flatten(-3, -2).to(q.dtype)
