"""`gated_slot_attention` behind the interface of flash-linear-attention."""

import math
from typing import Any

import torch
from torch import Tensor

from slotfuse.ops.arguments import Arguments
from slotfuse.ops.gated_slot_attention import gated_slot_attention
from slotfuse.ops.sequences import check_sequences, check_state_pair
from slotfuse.precision import wide_dtype

__all__ = ["chunk_gsa"]


def chunk_gsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    s: Tensor,
    g: Tensor | None = None,
    scale: float | None = None,
    initial_state: tuple[Tensor, Tensor] | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    checkpoint_level: int = 2,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **unsupported: Any,
) -> tuple[Tensor, tuple[Tensor, Tensor] | tuple[None, None]]:
    """A stand-in for ``fla.ops.gsa.chunk_gsa``: each token reads after its own write.

    `s` and `g` are `write` and `log_keep`, ``[B, T, G, M]``. Without `g`, `s` holds the logits of
    a softmax over time (ABC). States are ``([N, G, Dk, M], [N, G, M, Dv])``, with the last two
    dimensions swapped if `state_v_first`. `checkpoint_level` and `cu_seqlens_cpu` change no result
    in FLA, and have no use here.
    """
    if unsupported:
        raise TypeError(f"chunk_gsa: unsupported options: {', '.join(unsupported)}")
    if checkpoint_level not in (0, 1, 2):
        raise ValueError(f"chunk_gsa: checkpoint_level must be 0, 1 or 2, got {checkpoint_level}")
    check = Arguments("chunk_gsa")
    check.tensor("k", k, "B T G Dk")
    check.tensor("v", v, "B T G Dv")
    check.tensor("s", s, "B T G M")
    check.optional("g", g, "B T G M")
    tokens = check_sequences(check, cu_seqlens)
    if g is not None:
        check.within("g", g, -math.inf, 0, used=tokens)
    elif cu_seqlens is None:
        s, g = _softmax_over_time(s)
    else:
        raise ValueError("chunk_gsa: g must be given together with cu_seqlens, got None")

    state = None
    if initial_state is not None and any(part is not None for part in initial_state):
        keys, values = check_state_pair(check, initial_state)
        check.tensor("initial_state[0]", keys, "N G M Dk" if state_v_first else "N G Dk M")
        check.tensor("initial_state[1]", values, "N G Dv M" if state_v_first else "N G M Dv")
        keys, values = (keys, values.mT) if state_v_first else (keys.mT, values)
        state = keys.transpose(1, 2), values.transpose(1, 2)

    out, (keys, values) = gated_slot_attention(
        q,
        k,
        v,
        s,
        g,
        read_before_write=False,
        initial_state=state,
        scale=scale,
        cu_seqlens=cu_seqlens,
    )
    if not output_final_state:
        return out, (None, None)
    keys, values = keys.transpose(1, 2), values.transpose(1, 2)
    keys, values = (keys, values.mT) if state_v_first else (keys.mT, values)
    return out, (keys.contiguous(), values.contiguous())


def _softmax_over_time(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The gates under which each slot is the softmax-weighted mean of the tokens so far."""
    logits = logits.to(wide_dtype(logits))
    total = logits.logcumsumexp(1)
    return (logits - total).exp(), torch.cat([total[:, :1], total[:, :-1]], 1) - total
