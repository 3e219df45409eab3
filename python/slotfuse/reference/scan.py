"""Reference for `gated_scan`: each chunk's slots are one matrix product with its values."""

import torch
from torch import Tensor

from slotfuse.precision import wide_dtype, without_autocast
from slotfuse.reference.chunks import CHUNK, chunks_of, running_product


def gated_scan(
    gates: Tensor, values: Tensor, initial: Tensor | None, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor]:
    dtype = wide_dtype(gates, values, initial)
    chunks = chunks_of(values, cu_seqlens)
    write, tokens = chunks.split(gates.to(dtype)), chunks.split(values.to(dtype))
    if initial is None:
        initial = tokens.new_zeros(chunks.sequences, gates.shape[-1], values.shape[-1])

    # kept[t, m, j]: what is left before token t of what slot m held before token j, for t, j <= C.
    places = torch.arange(CHUNK + 1, device=values.device)
    later = (places[:, None] > places)[:, None]  # [C+1, 1, C+1]
    keep = torch.nn.functional.pad(1 - write, (0, 0, 1, 0))[..., None]  # [B, N, C+1, M, 1]
    kept = running_product(keep.where(later, 1), 2, CHUNK + 1)
    decay, survival = kept.split([1, CHUNK], -1)
    weights = (survival * write.mT[:, :, None]).where(later[..., :CHUNK], 0)  # [B, N, C+1, M, C]

    with without_autocast(values):
        own = weights[:, :, CHUNK] @ tokens
        written = weights[:, :, :CHUNK].flatten(2, 3) @ tokens  # [B, N, C * M, D]
    states, final = chunks.carry(initial.to(dtype), decay[:, :, CHUNK], own)
    written = written.unflatten(2, (CHUNK, gates.shape[-1]))
    slots = torch.addcmul(written, decay[:, :, :CHUNK], states[:, :, None])
    return chunks.join(slots.to(values.dtype)), final
