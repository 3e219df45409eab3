"""`gated_slot_attention`: the scan and the attention in one pass, never building the slots."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from slotfuse.backend import takes_kernel
from slotfuse.ops.arguments import Arguments
from slotfuse.ops.context_parallel import exchange_states
from slotfuse.ops.kernel_op import holds_data, kernel_op
from slotfuse.ops.scan_arguments import (
    check_sequences,
    check_state_pair,
    per_sequence,
)
from slotfuse.ops.slot_attention import MAX_HEADS_PER_GROUP, check_heads, slot_limit
from slotfuse.precision import wide_dtype
from slotfuse.reference import gated_slot_attention as reference


def gated_slot_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    write: Tensor,
    log_keep: Tensor,
    *,
    read_before_write: bool,
    initial_state: tuple[Tensor, Tensor] | None = None,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    group: ProcessGroup | None = None,
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Write each token's key and value into M decaying slots, and attend to those slots.

    ::

        keys[m]   <- exp(log_keep[t, m]) * keys[m]   + write[t, m] * k[t]
        values[m] <- exp(log_keep[t, m]) * values[m] + write[t, m] * v[t]
        out[t]     = slot_attention(q[t], keys, values)

    Args:
        q: ``[B, T, H, Dk]``.
        k: ``[B, T, G, Dk]``, where G divides H.
        v: ``[B, T, G, Dv]``.
        write: ``[B, T, M]``, or ``[B, T, G, M]`` for one set of gates per key/value head.
        log_keep: like `write`, and at most 0.
        read_before_write: whether token t reads before its own write (CDM) or after it (FLA).
        initial_state: ``(keys [N, M, G, Dk], values [N, M, G, Dv])``, with or without N; zeros by
            default. N is B unless packed.
        scale: ``Dk ** -0.5`` by default.
        cu_seqlens: ``[N + 1]`` offsets of N sequences packed along T, with B = 1.
        group: a process group over which T is split, in rank order.

    Returns:
        ``out [B, T, H, Dv]`` in the dtype that q, k and v share, and the state after the last
        token in float32 or wider.
    """
    check = Arguments("gated_slot_attention")
    check.tensor("q", q, "B T H Dk")
    check.tensor("k", k, "B T G Dk", dtypes=(q.dtype,))
    check.tensor("v", v, "B T G Dv", dtypes=(q.dtype,))
    check.tensor("write", write, "B T M", "B T G M")
    check.tensor("log_keep", log_keep, "B T M" if write.ndim == 3 else "B T G M")
    scale = check_heads(check, scale)
    tokens = check_sequences(check, cu_seqlens, group)
    check.within("log_keep", log_keep, -math.inf, 0, used=tokens)
    state = _checked_state(check, initial_state)
    if not isinstance(read_before_write, bool):
        raise TypeError(f"{check.op}: read_before_write must be a bool, got {read_before_write!r}")

    limit = slot_limit(check, wide_dtype(q, write, log_keep, *(state or ())))
    if not takes_kernel("gated_slot_attention", q, limit=limit):
        run: Any = reference.gated_slot_attention
    elif check["T"] == 1 and cu_seqlens is None and check["H"] <= MAX_HEADS_PER_GROUP * check["G"]:
        run = _step
    else:
        run = _walk

    final = None
    if group is not None:
        per_head = [x[:, :, None] if x.ndim == 3 else x for x in (write, log_keep)]
        steps = torch.nn.functional.pad(per_head[1].to(wide_dtype(log_keep)), (0, 0, 0, 0, 0, 1))
        kept = steps.flip(1).cumsum(1).flip(1).exp()
        state, final = exchange_states(per_head[0], kept, [k, v], state, group)
    keys, values = (None, None) if state is None else state
    out, *rest = run(q, k, v, write, log_keep, keys, values, cu_seqlens, scale, read_before_write)
    final = rest if final is None else final
    return out, (final[0], final[1])


def _checked_state(check: Arguments, state: tuple[Tensor, Tensor] | None) -> list[Tensor] | None:
    if state is None:
        return None
    keys, values = check_state_pair(check, state)
    return [
        per_sequence(check, "initial_state[0]", keys, "M G Dk"),
        per_sequence(check, "initial_state[1]", values, "M G Dv"),
    ]


class _Inputs(NamedTuple):
    """The tensors that every kernel op below takes first."""

    q: Tensor
    k: Tensor
    v: Tensor
    write: Tensor
    log_keep: Tensor
    keys: Tensor | None
    values: Tensor | None
    cu_seqlens: Tensor | None


_N_INPUTS = len(_Inputs._fields)


def _walk(*arguments: Any) -> tuple[Tensor, ...]:
    """`_forward`, which keeps the scores only if a backward pass can follow."""
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    arguments += (torch.is_grad_enabled() and any(x.requires_grad for x in tensors),)
    return _forward(*arguments)


def _save(ctx: Any, arguments: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    """Serves `_forward` and `_step`. Without scores, the backward must run the forward again."""
    inputs, saved = _Inputs(*arguments[:_N_INPUTS]), output[3:]
    ctx.scale, ctx.read_before_write, *trains = arguments[_N_INPUTS:]
    ctx.mark_non_differentiable(*saved)
    if any(trains):
        ctx.save_for_backward(*inputs._replace(keys=None, values=None), *saved)
    else:
        ctx.save_for_backward(*inputs)


def _gradients(
    ctx: Any, d_out: Tensor | None, d_keys: Tensor | None, d_values: Tensor | None, *_: None
) -> tuple[Tensor | None, ...]:
    tensors, options = ctx.saved_tensors, (ctx.scale, ctx.read_before_write)
    inputs = _Inputs(*tensors[:_N_INPUTS])
    saved = tensors[_N_INPUTS:] or _forward(*inputs, *options, True)[3:]
    call = [inputs.q, inputs.k, inputs.v, inputs.log_keep, inputs.cu_seqlens, *options]
    arguments: list[Any] = [*call, *saved, d_out, d_keys, d_values]
    dq, dk, dv, d_write, d_log_keep, *d_state = _backward(*arguments)
    first_part = (..., 0, 0, slice(None)) if inputs.log_keep.ndim == 3 else (..., 0, slice(None))
    gradients = (dq, dk, dv, d_write[first_part], d_log_keep[first_part], *d_state, *[None] * 4)
    return tuple(
        [d if need else None for d, need in zip(gradients, ctx.needs_input_grad, strict=False)]
    )


@kernel_op("gated_slot_attention", save=_save, backward=_gradients)
def _forward(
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
    trains: bool,
) -> tuple[
    Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor
]:
    """Returns out, the final keys and values, and then what the backward reads."""
    from slotfuse.triton_kernels.gsa.launchers import Call

    wide = wide_dtype(q, write, log_keep, keys, values)
    call = Call((q, k, v, log_keep), cu_seqlens, scale, read_before_write, wide)
    out = q.new_empty(*q.shape[:3], v.shape[3])
    final, saved = _new_state(k, v, cu_seqlens, write.shape[-1], wide), call.new_saved(trains)
    if holds_data(out):
        call.forward(write, (keys, values), out, final, saved)
    return out, *final, *saved


@kernel_op("gated_slot_attention_step", save=_save, backward=_gradients)
def _step(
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
    """One token in one launch. It keeps nothing, so its backward first runs `_forward`."""
    wide = wide_dtype(q, write, log_keep, keys, values)
    out = q.new_empty(*q.shape[:3], v.shape[3])
    final = _new_state(k, v, None, write.shape[-1], wide)
    if holds_data(out):
        from slotfuse.triton_kernels import slot_attention

        slot_attention.step(
            q, k, v, write, log_keep, (keys, values), out, final, scale, read_before_write
        )
    return out, *final


@kernel_op("gated_slot_attention_backward")
def _backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_keep: Tensor,
    cu_seqlens: Tensor | None,
    scale: float,
    read_before_write: bool,
    key_states: Tensor,
    value_states: Tensor,
    span_kept: Tensor,
    sharpness: Tensor,
    rise: Tensor,
    written: Tensor,
    kept: Tensor,
    scores: Tensor,
    log_sums: Tensor,
    d_out: Tensor | None,
    d_keys: Tensor | None,
    d_values: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns the gradients of q, k, v, write, log_keep and the initial keys and values.

    Those of the gates are the first part of a [B, T, sets, parts, M], which saves memory.
    """
    from slotfuse.triton_kernels.gsa.launchers import Call, Saved

    call = Call((q, k, v, log_keep), cu_seqlens, scale, read_before_write, rise.dtype)
    saved = Saved(
        key_states, value_states, span_kept, sharpness, rise, written, kept, scores, log_sums
    )
    d_tokens = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
    d_initial = _new_state(k, v, cu_seqlens, log_keep.shape[-1], rise.dtype)
    d_gates = call.new_gate_gradients()
    if holds_data(d_tokens[0]):
        if d_out is None:
            d_out = v.new_zeros(v.shape[3]).expand(*q.shape[:3], -1)
        call.backward(saved, d_out, (d_keys, d_values), d_tokens, d_gates, d_initial)
    return *d_tokens, *d_gates, *d_initial


def _new_state(
    k: Tensor, v: Tensor, cu_seqlens: Tensor | None, n_slots: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    rows = k.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    keys, values = (x.new_empty(rows, n_slots, *x.shape[2:], dtype=dtype) for x in (k, v))
    return keys, values
