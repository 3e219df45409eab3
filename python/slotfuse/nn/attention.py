"""Softmax attention with time before heads, over PyTorch's own kernels.

Queries are ``[B, T, H, D]``, keys and values ``[B, S, G, D]``, and G divides H.
"""

from contextlib import nullcontext
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from slotfuse.backend import gpu_obstacle
from slotfuse.ops.arguments import Arguments
from slotfuse.ops.kernel_op import holds_data
from slotfuse.ops.sequences import check_sequences

# PyTorch's memory-efficient kernel copies a mask whose rows are not a multiple of this.
MASK_ALIGNMENT = 16
# Not cuDNN's, which builds a plan for each new shape, and so for each length of prompt.
_MASKED_BACKENDS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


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
    if q.is_cuda and not (mask is None and _flash_applies(q)):
        # With grouped heads, PyTorch would leave its fused kernels and store T x S scores.
        k, v = _repeat_heads(k, heads), _repeat_heads(v, heads)
    with sdpa_kernel(_MASKED_BACKENDS) if q.is_cuda and mask is not None else nullcontext():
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


@dataclass(frozen=True)
class Documents:
    """Sequences packed along T, in a batch of one."""

    cu_seqlens: Tensor  # [N + 1], rising from 0 to T
    positions: Tensor  # [T], each token's place in its document
    longest: int  # a bound on a document's length, known without reading the device

    @staticmethod
    def locate(cu_seqlens: Tensor, length: int, longest: int) -> "Documents":
        """Find the place of each of `length` tokens."""
        tokens = torch.arange(length, device=cu_seqlens.device)
        index = torch.searchsorted(cu_seqlens[1:].long().contiguous(), tokens, right=True)
        return Documents(cu_seqlens, tokens - cu_seqlens[index], longest)


def check_documents(check: Arguments, cu_seqlens: Tensor, longest: int) -> None:
    """Check that the offsets cover the T tokens with documents of at most `longest`.

    Offsets on a GPU are checked there, like an embedding's indices, so that the host need not wait.
    """
    check_sequences(check, cu_seqlens)
    lengths = cu_seqlens[1:] - cu_seqlens[:-1]
    covers = (cu_seqlens[0] == 0) & (cu_seqlens[-1] == check["T"])
    valid = covers & ((lengths >= 0) & (lengths <= longest)).all()
    problem = f"{check.op}: cu_seqlens must rise from 0 to T in steps of at most max_len"
    if torch.compiler.is_compiling() or not (valid.is_cpu and holds_data(valid)):
        torch._assert_async(valid, problem)
    elif not valid:
        raise ValueError(f"{problem}={longest}, got {cu_seqlens.tolist()} for T={check['T']}")


def attend_documents(q: Tensor, k: Tensor, v: Tensor, documents: Documents) -> Tensor:
    """Causal attention within each document, in memory linear in T."""
    length, heads = q.shape[1:3]
    if _flash_applies(q):
        from torch.nn.attention.varlen import varlen_attn  # slow, and it imports Triton

        k, v = _repeat_heads(k, heads), _repeat_heads(v, heads)
        offsets, longest = documents.cu_seqlens.int().contiguous(), documents.longest
        out = varlen_attn(q[0], k[0], v[0], offsets, offsets, longest, longest, window_size=(-1, 0))
        assert isinstance(out, Tensor)
        return out[None]

    # Cut T into blocks as long as the longest document. A block sees itself and the one before.
    block = min(documents.longest, max(length, 1))
    blocks = (length + block - 1) // block
    starts = torch.arange(blocks, device=q.device)[:, None] * block
    queries = (starts + torch.arange(block, device=q.device)).clamp_max(length - 1)
    keys = starts + torch.arange(-block, block, device=q.device)
    behind = queries[:, :, None] - keys[:, None, :]
    visible = (behind >= 0) & (behind <= documents.positions[queries][:, :, None])
    keys = keys.clamp(0, length - 1)
    out = attend(q[0, queries], k[0, keys], v[0, keys], mask=visible[:, None])
    return out.flatten(0, 1)[None, torch.arange(length, device=q.device)]


def _flash_applies(q: Tensor) -> bool:
    size = q.shape[-1]
    return q.element_size() == 2 and size % 8 == 0 and size <= 192 and not gpu_obstacle(q.device)


def _repeat_heads(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[2] == heads else x.repeat_interleave(heads // x.shape[2], dim=2)
