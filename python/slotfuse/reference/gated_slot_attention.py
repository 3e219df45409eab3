"""Reference for `gated_slot_attention`, which builds the slots only for a few tokens.

Shapes below: N chunks of C tokens, G key/value heads with R query heads each, and S sets of gates
(1 or G), each serving H / S query heads.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from slotfuse.precision import as_dtype, wide_dtype, without_autocast
from slotfuse.reference.chunks import CHUNK, Chunks, chunks_of, is_short
from slotfuse.reference.slot_attention import slot_attention

_FEW_SLOTS = 2**19  # up to so many entries in all tokens' keys, building them is the quicker way


class _WideInputs(NamedTuple):
    """The tensors of a call in the dtype of the computation, with the gates as [B, T, S, M]."""

    q: Tensor
    k: Tensor
    v: Tensor
    write: Tensor
    log_keep: Tensor
    keys: Tensor
    values: Tensor


def gated_slot_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    write: Tensor,
    log_keep: Tensor,
    keys: Tensor | None,
    values: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float,
    read_before_write: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    dtype = wide_dtype(q, write, log_keep, keys, values)
    chunks = chunks_of(q, cu_seqlens)
    if write.ndim == 3:
        write, log_keep = write[:, :, None], log_keep[:, :, None]
    if keys is None or values is None:
        keys, values = (
            x.new_zeros(chunks.sequences, write.shape[-1], *x.shape[2:]) for x in (k, v)
        )
    wide = _WideInputs(*[as_dtype(x, dtype) for x in (q, k, v, write, log_keep, keys, values)])
    if q.shape[1] == 1 and cu_seqlens is None:
        out, keys, values = _step(wide, scale, read_before_write)
    elif is_short(q, cu_seqlens) and (q.shape[1] <= 4 or q.shape[1] * keys.numel() <= _FEW_SLOTS):
        out, keys, values = _token_by_token(wide, scale, read_before_write)
    else:
        with without_autocast(q):
            out, keys, values = _chunked(wide, chunks, scale, read_before_write)
    return as_dtype(out, q.dtype), keys, values


def _step(inputs: _WideInputs, scale: float, before: bool) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v, write, log_keep, keys, values = inputs
    write, keep = write.permute(0, 3, 2, 1), log_keep.exp().permute(0, 3, 2, 1)  # [B, M, S, 1]
    new = torch.addcmul(keep * keys, write, k), torch.addcmul(keep * values, write, v)
    return slot_attention(q[:, 0], *((keys, values) if before else new), scale)[:, None], *new


def _token_by_token(
    inputs: _WideInputs, scale: float, before: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Builds every token's slots, with the keys and the values side by side."""
    q, k, v, write, log_keep, keys, values = inputs
    widths, states = [k.shape[-1], v.shape[-1]], [torch.cat([keys, values], -1).transpose(1, 2)]
    written = write.unsqueeze(4) * torch.cat([k, v], -1).unsqueeze(3)  # [B, T, G, M, Dk + Dv]
    for own, keep in zip(written.unbind(1), log_keep.exp().unsqueeze(4).unbind(1), strict=True):
        states.append(torch.addcmul(own, keep, states[-1]))
    read = torch.stack(states[:-1] if before else states[1:], 1).transpose(2, 3)
    slot_keys, slot_values = read.split_with_sizes(widths, -1)
    final = states[-1].transpose(1, 2).split_with_sizes(widths, -1)
    keys, values = (x.clone(memory_format=torch.contiguous_format) for x in final)
    return slot_attention(q, slot_keys, slot_values, scale), keys, values


def _chunked(
    inputs: _WideInputs, chunks: Chunks, scale: float, before: bool
) -> tuple[Tensor, Tensor, Tensor]:
    *tokens, keys, values = inputs
    q, k, v, write, log_keep = (chunks.split(x) for x in tokens)  # [B, N, C, heads, width]
    heads, groups, sets = q.shape[3], k.shape[3], write.shape[3]

    # decay[t, s, j, m]: what is left before token t of what slot m held before token j, for
    # t, j <= C. Each exponent is summed over just its own tokens: it cannot overflow or cancel.
    places = torch.arange(CHUNK + 1, device=q.device)
    later = (places[:, None] > places)[:, None, :, None]  # [C+1, 1, C+1, 1]
    steps = torch.nn.functional.pad(log_keep, (0, 0, 0, 0, 1, 0))[..., None, :]
    decay, survival = steps.where(later, 0).cumsum(2).exp().split([1, CHUNK], -2)
    weights = (survival * write.transpose(2, 3)[:, :, None]).where(later[:, :, :CHUNK], 0)
    first_read = 0 if before else 1
    read_decay, read_weights = (x.narrow(2, first_read, CHUNK) for x in (decay, weights))

    def carry(tokens: Tensor, initial: Tensor) -> tuple[Tensor, Tensor]:
        own = weights[:, :, CHUNK].mT @ tokens  # [B, N, G, M, D]
        states, final = chunks.carry(initial.transpose(1, 2), decay[:, :, CHUNK].mT, own)
        return states, final.transpose(1, 2).contiguous()

    def by_group(x: Tensor) -> Tensor:  # [B, N, C, H, X] -> [B, N, G, C * R, X]
        return x.unflatten(3, (groups, heads // groups)).transpose(2, 3).flatten(3, 4)

    def by_token(x: Tensor) -> Tensor:  # the inverse
        return x.unflatten(3, (CHUNK, heads // groups)).transpose(2, 3).flatten(3, 4)

    def by_set(x: Tensor) -> Tensor:  # [B, N, C, H, X] -> [B, N, C, S, H / S, X]
        return x.unflatten(3, (sets, heads // sets))

    q, k, v = by_group(q), k.transpose(2, 3).contiguous(), v.transpose(2, 3).contiguous()
    key_states, final_keys = carry(k, keys)
    value_states, final_values = carry(v, values)

    logits = by_set(by_token(q @ k.mT)) @ read_weights
    logits = torch.addcmul(logits, by_set(by_token(q @ key_states.mT)), read_decay)
    probs = (logits * scale).softmax(-1)  # [B, N, C, S, H / S, M]
    out = by_group((probs @ read_weights.mT).flatten(3, 4)) @ v
    out = out + by_group((probs * read_decay).flatten(3, 4)) @ value_states
    return chunks.join(by_token(out)), final_keys, final_values
