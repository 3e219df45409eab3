"""Documents packed along T in a batch of one: their offsets, attention and sums."""

import torch
from torch import Tensor

from slotfuse.backend import can_read
from slotfuse.nn.attention import attend, flash_applies, repeat_heads
from slotfuse.torch_internals import assert_on_device


def document_positions(cu_seqlens: Tensor, length: int) -> Tensor:
    """``[T]``, the place of each of `length` tokens in its document."""
    tokens = torch.arange(length, device=cu_seqlens.device)
    return tokens - cu_seqlens[_offsets_passed(cu_seqlens, tokens) - 1]


def document_sums(x: Tensor, cu_seqlens: Tensor) -> Tensor:
    """``[T, ...]`` to ``[N, ...]``, the sum over each document, in memory linear in T."""
    bins = _offsets_passed(cu_seqlens, torch.arange(x.shape[0], device=x.device))
    # The first and last bin take the tokens outside every document.
    sums = x.new_zeros(cu_seqlens.shape[0] + 1, *x.shape[1:])
    # Each of the two adds in a fixed order on its own device, and with atomics on the other.
    sums = sums.index_put((bins,), x, accumulate=True) if x.is_cuda else sums.index_add(0, bins, x)
    return sums[1:-1]


def check_documents(
    owner: str, cu_seqlens: Tensor, length: int, longest: int, *, on_device: bool = False
) -> None:
    """Check that the offsets cover `length` tokens with documents of at most `longest`.

    The host does not wait for offsets on a GPU. With `on_device` they are checked there, like an
    embedding's indices, which takes a few launches.
    """
    readable = can_read(cu_seqlens)
    if not (readable or on_device):
        return
    lengths = cu_seqlens[1:] - cu_seqlens[:-1]
    covers = (cu_seqlens[0] == 0) & (cu_seqlens[-1] == length)
    valid = covers & ((lengths >= 0) & (lengths <= longest)).all()
    problem = f"{owner}: cu_seqlens must rise from 0 to T in steps of at most max_len"
    if not readable:
        assert_on_device(valid, problem)
    elif not valid:
        raise ValueError(f"{problem}={longest}, got {cu_seqlens.tolist()} for T={length}")


def cover_padded_tail(cu_seqlens: Tensor, real: Tensor, longest: int) -> Tensor:
    """Offsets in which the padding after the last `real` token, ``[1, T]``, is documents too.

    The caller's offsets may stop before that padding or include it, however long it is. Offsets
    that leave out a real token stay short of T, so that `check_documents` refuses them.
    """
    length = real.shape[1]
    end = (real[0] * torch.arange(1, length + 1, device=real.device)).amax()
    steps = torch.arange(1, length // longest + 2, device=real.device) * longest
    tail = torch.where(cu_seqlens[-1] < end, cu_seqlens[-1], (end + steps).clamp_max(length))
    offsets = torch.cat([cu_seqlens.minimum(end), tail])
    # Most of the added documents are empty, and each costs the scans a little.
    return offsets.unique_consecutive() if can_read(offsets) else offsets


def attend_documents(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, longest: int) -> Tensor:
    """Causal attention within each document. The offsets are as `check_documents` demands."""
    if flash_applies(q):
        from torch.nn.attention.varlen import varlen_attn  # slow, and it imports Triton

        k, v = repeat_heads(k, q.shape[2]), repeat_heads(v, q.shape[2])
        offsets = cu_seqlens.int().contiguous()
        out = varlen_attn(q[0], k[0], v[0], offsets, offsets, longest, longest, window_size=(-1, 0))
        assert isinstance(out, Tensor)
        return out[None]
    if not can_read(cu_seqlens):
        return _attend_in_blocks(q, k, v, cu_seqlens, longest)
    lengths = [length for length in cu_seqlens.diff().tolist() if length] or [0]
    documents = zip(*(x.split(lengths, 1) for x in (q, k, v)), strict=True)
    return torch.cat([attend(*document, causal=True) for document in documents], 1)


def _attend_in_blocks(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, longest: int) -> Tensor:
    """For lengths unknown to the host: a block of `longest` sees itself and the one before."""
    length = q.shape[1]
    block = min(longest, max(length, 1))
    blocks = (length + block - 1) // block
    starts = torch.arange(blocks, device=q.device)[:, None] * block
    queries = (starts + torch.arange(block, device=q.device)).clamp_max(length - 1)
    keys = starts + torch.arange(-block, block, device=q.device)
    behind = queries[:, :, None] - keys[:, None, :]
    positions = document_positions(cu_seqlens, length)
    visible = (behind >= 0) & (behind <= positions[queries][:, :, None])
    keys = keys.clamp(0, length - 1)
    out = attend(q[0, queries], k[0, keys], v[0, keys], mask=visible[:, None])
    return out.flatten(0, 1)[None, torch.arange(length, device=q.device)]


def _offsets_passed(cu_seqlens: Tensor, tokens: Tensor) -> Tensor:
    return torch.searchsorted(cu_seqlens.long().contiguous(), tokens, right=True)
