"""Reference for `prefix_attention`."""

import torch
from torch import Tensor

from slotfuse.backend import can_branch_on
from slotfuse.precision import wide_dtype, without_autocast
from slotfuse.reference.rope import rotate


def prefix_attention(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    keys: Tensor,
    values: Tensor,
    lengths: Tensor | None,
    mask: Tensor | None,
) -> Tensor:
    wide, (_, tokens, _, _, size), room = wide_dtype(qkv), qkv.shape, keys.shape[1]
    if lengths is not None:
        keys, values = _within(keys, lengths), _within(values, lengths)
    used = keys.shape[1]
    if mask is not None and used < room:
        mask = torch.cat([mask[..., :used], mask[..., room:]], -1)
    seen = mask if lengths is None else visible(lengths, mask, used, tokens)

    q_and_k, v = qkv.to(wide).permute(2, 0, 3, 1, 4).split([2, 1])  # [., B, H, T, D]
    q, k = rotate([q_and_k], cos[:, None].to(wide), sin[:, None].to(wide))[0]
    q, keys, values = q * size**-0.5, *(x.to(wide).transpose(1, 2) for x in (keys, values))
    with without_autocast(qkv):
        logits = torch.cat([q @ keys.mT, q @ k.mT], -1)
        if seen is not None:
            hidden = torch.finfo(wide).min
            logits = logits.where(seen[:, None], hidden)
        to_prefix, to_own = logits.softmax(-1).split([used, tokens], -1)
        out = (to_prefix @ values + to_own @ v.squeeze(0)).transpose(1, 2)
    if mask is not None and seen is not None:
        out = out * seen.any(-1)[..., None, None]
    return out.to(qkv.dtype).contiguous()


def visible(lengths: Tensor, mask: Tensor | None, room: int, tokens: int) -> Tensor:
    """Both limits on what a token sees as one mask, which broadcasts to ``[B, T, room + T]``."""
    places = torch.arange(room + tokens, device=lengths.device)
    filled = (places < lengths.view(-1, 1, 1)) | (places >= room)
    return filled if mask is None else filled & mask


def _within(prefix: Tensor, lengths: Tensor) -> Tensor:
    """`prefix` with zeros beyond each row's length, and cut short where that is free to read."""
    if can_branch_on(lengths) and lengths.numel():
        shortest, longest = (max(int(length), 0) for length in lengths.aminmax())
        prefix = prefix[:, :longest]
        if shortest == longest:
            return prefix
    filled = torch.arange(prefix.shape[1], device=prefix.device) < lengths[:, None]
    return prefix.where(filled[..., None, None], 0)
