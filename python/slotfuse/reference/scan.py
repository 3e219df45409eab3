"""Reference for `gated_scan`."""

import torch
from torch import Tensor

from slotfuse.precision import as_dtype, wide_dtype, without_autocast
from slotfuse.reference.chunks import CHUNK, chunks_of, is_short, recurrence


def gated_scan(
    gates: Tensor, values: Tensor, initial: Tensor | None, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor]:
    dtype = wide_dtype(gates, values, initial)
    if initial is None:
        sequences = values.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
        initial = values.new_zeros(sequences, gates.shape[-1], values.shape[-1], dtype=dtype)
    wide = as_dtype(gates, dtype), as_dtype(values, dtype), as_dtype(initial, dtype)
    if is_short(values, cu_seqlens):
        slots, final = _token_by_token(*wide)
    else:
        slots, final = _in_chunks(*wide, cu_seqlens)
    return as_dtype(slots, values.dtype), final


def _token_by_token(gates: Tensor, values: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    slots = []
    for gate, value in zip(
        gates.unsqueeze(3).unbind(1), values.unsqueeze(2).unbind(1), strict=True
    ):
        slots.append(state)
        state = torch.lerp(state, value, gate)
    if len(slots) == 1 and state.requires_grad:  # or `backward` would fail on the slots alone
        return torch.stack([*slots, state], 1)[:, :1].clone(), state
    return torch.stack(slots, 1), state


def _in_chunks(
    gates: Tensor, values: Tensor, initial: Tensor, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each chunk's slots are one matrix product with its values."""
    chunks = chunks_of(values, cu_seqlens)
    write, tokens = chunks.split(gates), chunks.split(values)

    # kept[t, m, j]: what is left before token t of what slot m held before token j, for t, j <= C.
    # It is the scan of a chunk whose tokens are the rows of an identity matrix.
    keep = (1 - write).flatten(0, 1)[..., None]  # [B * N, C, M, 1]
    identity = torch.eye(CHUNK + 1, dtype=values.dtype, device=values.device)[:, None]
    identity = identity.expand(keep.shape[0], -1, keep.shape[2], -1)
    later = recurrence(identity[:, 0], keep, identity[:, 1:], None)
    kept = torch.cat([identity[:, :1], later], 1).unflatten(0, write.shape[:2])
    decay, survival = kept.split([1, CHUNK], -1)
    weights, last = (survival * write.mT[:, :, None]).split([CHUNK, 1], 2)  # [B, N, t, M, C]
    decay, last_decay = decay.split([CHUNK, 1], 2)

    with without_autocast(values):
        own = last.squeeze(2) @ tokens
        written = weights.flatten(2, 3) @ tokens  # [B, N, C * M, D]
    states, final = chunks.carry(initial, last_decay.squeeze(2), own)
    written = written.unflatten(2, (CHUNK, gates.shape[-1]))
    slots = torch.addcmul(written, decay, states[:, :, None])
    return chunks.join(slots), final
