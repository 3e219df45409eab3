"""Softmax attention with time before heads, over PyTorch's own kernels.

Queries are ``[B, T, H, D]``, keys and values ``[B, S, G, D]``, and G divides H.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from slotfuse.backend import gpu_obstacle

# PyTorch's memory-efficient kernel copies a mask whose rows are not a multiple of this.
MASK_ALIGNMENT = 16
_ALL_BUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    mask: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Attention, ``[B, T, H, D]``.

    `mask` broadcasts to ``[B, 1, T, S]``, and is True where a key is visible or else additive.
    `causal` takes its place when queries and keys start together.
    """
    batch, length, heads, size = q.shape
    groups = k.shape[2]
    if groups != heads and length == 1 and not causal:
        # One token's heads become the rows of their group, so that no key is repeated.
        rows = q.reshape(batch, groups, heads // groups, size).transpose(1, 2)
        out = attend(rows, k, v, mask=mask, dropout=dropout)
        return out.transpose(1, 2).reshape(batch, 1, heads, v.shape[-1])
    if q.is_cuda and not (mask is None and flash_applies(q)):
        # With grouped heads, PyTorch would leave its fused kernels and store T x S scores.
        k, v = repeat_heads(k, heads), repeat_heads(v, heads)
    with _without_cudnn(q):
        out = F.scaled_dot_product_attention(
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            attn_mask=mask,
            dropout_p=dropout,
            is_causal=causal,
            enable_gqa=k.shape[2] != heads,
        )
    return out.transpose(1, 2)


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """A boolean mask in the form that the kernels take, to convert once for all layers."""
    mask, keys = torch.where(visible, 0.0, -torch.inf).to(dtype), visible.shape[-1]
    if mask.is_cuda and not torch.compiler.is_compiling() and keys % MASK_ALIGNMENT:
        return F.pad(mask, (0, -keys % MASK_ALIGNMENT))[..., :keys]
    return mask


def flash_applies(q: Tensor) -> bool:
    """Whether PyTorch's FlashAttention takes these queries."""
    size = q.shape[-1]
    return q.element_size() == 2 and size % 8 == 0 and size <= 192 and not gpu_obstacle(q.device)


def repeat_heads(x: Tensor, heads: int) -> Tensor:
    """Keys or values with one copy of their group for each of `heads`."""
    return x if x.shape[2] == heads else x.repeat_interleave(heads // x.shape[2], dim=2)


def _without_cudnn(q: Tensor) -> AbstractContextManager[None]:
    """An H100 prefers cuDNN's attention, which stalls to build a plan for each new length."""
    if torch.compiler.is_compiling():
        return sdpa_kernel(_ALL_BUT_CUDNN) if q.is_cuda else nullcontext()
    flags = torch.backends.cuda
    # A caller who has switched the math backend off is choosing for themselves.
    return _cudnn_off() if flags.cudnn_sdp_enabled() and flags.math_sdp_enabled() else nullcontext()


@contextmanager
def _cudnn_off() -> Iterator[None]:
    """Unlike `sdpa_kernel`, this leaves the other backends as the caller set them."""
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(True)
