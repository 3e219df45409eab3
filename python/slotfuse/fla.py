"""`gated_slot_attention` behind the interface of flash-linear-attention."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from slotfuse.ops.arguments import Arguments
from slotfuse.ops.gated_slot_attention import gated_slot_attention
from slotfuse.ops.scan_arguments import check_sequences, check_state_pair
from slotfuse.precision import wide_dtype

__all__ = ["chunk_gsa", "fused_recurrent_gsa"]

State = tuple[Tensor, Tensor]
Result = tuple[Tensor, State | tuple[None, None]]


def chunk_gsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    s: Tensor,
    g: Tensor | None = None,
    scale: float | None = None,
    initial_state: State | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    checkpoint_level: int = 2,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    *,
    chunk_size: int | None = None,
    **unsupported: Any,
) -> Result:
    """A stand-in for ``fla.ops.gsa.chunk_gsa``: each token reads after its own write.

    `s` and `g` are `write` and `log_keep`, ``[B, T, G, M]``. Without `g`, `s` holds the logits of
    a softmax over time (ABC). States are ``([N, G, Dk, M], [N, G, M, Dv])``, with the last two
    dimensions swapped if `state_v_first`. `checkpoint_level`, `cu_seqlens_cpu` and `chunk_size`
    change no result in FLA, and have no use here.
    """
    if unsupported:
        raise TypeError(f"chunk_gsa: unsupported options: {', '.join(unsupported)}")
    if checkpoint_level not in (0, 1, 2):
        raise ValueError(f"chunk_gsa: checkpoint_level must be 0, 1 or 2, got {checkpoint_level}")
    if chunk_size is not None and not (
        isinstance(chunk_size, int) and chunk_size > 0 and chunk_size & (chunk_size - 1) == 0
    ):
        raise ValueError(f"chunk_gsa: chunk_size must be a power of 2, got {chunk_size!r}")
    check = Arguments("chunk_gsa")
    s, g = _checked_gates(check, q, k, v, s, g, cu_seqlens)
    out, state = _attend(check, (q, k, v, s, g), scale, initial_state, state_v_first, cu_seqlens)
    return out, _in_fla_layout(state, state_v_first) if output_final_state else (None, None)


def fused_recurrent_gsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    s: Tensor,
    g: Tensor | None = None,
    scale: float | None = None,
    initial_state: State | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    """A stand-in for ``fla.ops.gsa.fused_recurrent_gsa``, which computes what `chunk_gsa` does.

    With `reverse`, each sequence runs from its last token to its first.
    """
    check = Arguments("fused_recurrent_gsa")
    inputs = (q, k, v, *_checked_gates(check, q, k, v, s, g, cu_seqlens))
    if reverse:
        start, end = _bounds(q, cu_seqlens)
        mirrored = start + end - 1 - torch.arange(q.shape[1], device=q.device)
        inputs = tuple(x[:, mirrored] for x in inputs)  # type: ignore[assignment]
    out, state = _attend(check, inputs, scale, initial_state, state_v_first, cu_seqlens)
    out = out[:, mirrored] if reverse else out
    return out, _in_fla_layout(state, state_v_first) if output_final_state else (None, None)


def _checked_gates(
    check: Arguments,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    s: Tensor,
    g: Tensor | None,
    cu_seqlens: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Check the inputs, and return `write` and `log_keep`."""
    check.tensor("k", k, "B T G Dk")
    check.tensor("q", q, "B T H Dk")
    check.tensor("v", v, "B T G Dv")
    check.tensor("s", s, "B T G M")
    check.optional("g", g, "B T G M")
    tokens = check_sequences(check, cu_seqlens)
    if g is None:
        return _softmax_over_time(s, cu_seqlens)
    check.within("g", g, -math.inf, 0, used=tokens)
    return s, g


def _attend(
    check: Arguments,
    inputs: tuple[Tensor, Tensor, Tensor, Tensor, Tensor],
    scale: float | None,
    initial_state: State | None,
    state_v_first: bool,
    cu_seqlens: Tensor | None,
) -> tuple[Tensor, State]:
    state = None
    if initial_state is not None and any(part is not None for part in initial_state):
        keys, values = check_state_pair(check, initial_state)
        check.tensor("initial_state[0]", keys, "N G M Dk" if state_v_first else "N G Dk M")
        check.tensor("initial_state[1]", values, "N G Dv M" if state_v_first else "N G M Dv")
        keys, values = (keys, values.mT) if state_v_first else (keys.mT, values)
        state = keys.transpose(1, 2), values.transpose(1, 2)

    return gated_slot_attention(
        *inputs, read_before_write=False, initial_state=state, scale=scale, cu_seqlens=cu_seqlens
    )


def _in_fla_layout(state: State, state_v_first: bool) -> State:
    keys, values = (part.transpose(1, 2) for part in state)
    keys, values = (keys, values.mT) if state_v_first else (keys.mT, values)
    return keys.contiguous(), values.contiguous()


def _bounds(x: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    """Where the sequence of each token of `x` starts and ends, both ``[T]``."""
    length = x.shape[1]
    inner = x.new_empty(0, dtype=torch.long) if cu_seqlens is None else cu_seqlens.clamp(0, length)
    offsets = F.pad(F.pad(inner.long(), (1, 0)), (0, 1), value=length)
    following = torch.searchsorted(offsets, torch.arange(length, device=x.device), right=True)
    return offsets[following - 1], offsets[following]


def _softmax_over_time(logits: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    """The gates under which each slot is the softmax-weighted mean of its sequence so far.

    As in FLA, a sequence's first token keeps all of the initial state, and adds itself to it.
    """
    logits = logits.to(wide_dtype(logits))
    places = torch.arange(logits.shape[1], device=logits.device)
    earlier = (places - _bounds(logits, cu_seqlens)[0])[:, None, None]  # tokens of its sequence
    if cu_seqlens is None:
        total = logits.logcumsumexp(1)
    else:
        total, reach = logits, 1
        while reach < logits.shape[1]:  # each round doubles the tokens that a total covers
            inside = earlier >= reach
            total = torch.logaddexp(total, total.roll(reach, 1).where(inside, -math.inf))
            reach *= 2
    log_keep = (total.roll(1, 1) - total).where(earlier > 0, 0)
    # Rounding can leave a total just below the one before it.
    return (logits - total).exp(), log_keep - log_keep.detach().clamp_min(0)
