"""`gated_slot_attention`: the scan and the attention in one pass, never building the slots."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from slotfuse.backend import takes_kernel
from slotfuse.ops.arguments import Arguments
from slotfuse.ops.context_parallel import exchange_states
from slotfuse.ops.kernel_op import holds_data, kernel_op
from slotfuse.ops.sequences import (
    check_sequences,
    check_state_pair,
    per_sequence,
)
from slotfuse.ops.slot_attention import MAX_HEADS_PER_GROUP, check_heads, slot_limit
from slotfuse.precision import operand_dtype, wide_dtype
from slotfuse.reference import gated_slot_attention as reference
from slotfuse.sequences import Sequences

CHUNK = 32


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
        run = _forward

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


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    q, k, v, write, log_keep, _, _, cu_seqlens, *ctx.options = inputs
    ctx.mark_non_differentiable(*output[3:])
    ctx.save_for_backward(q, k, v, write, log_keep, cu_seqlens, *output[3:])


def _gradients(ctx: Any, *d_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
    return _input_gradients(ctx, ctx.saved_tensors, d_outputs[:3])


def _save_step(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:8])
    ctx.options = inputs[8:]


def _step_gradients(ctx: Any, *d_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
    """A step keeps nothing but its inputs, so its backward first reruns it as a chunk."""
    inputs = ctx.saved_tensors
    saved = (*inputs[:5], None, *_forward(*inputs, *ctx.options)[3:])
    return _input_gradients(ctx, saved, d_outputs)


def _input_gradients(
    ctx: Any, saved: tuple[Any, ...], d_outputs: tuple[Tensor | None, ...]
) -> tuple[Tensor | None, ...]:
    dq, dk, dv, d_gates, *d_state = _backward(*saved, *d_outputs, *ctx.options)
    if saved[3].ndim == 3:
        d_gates = d_gates.sum(-2)
    gradients = (dq, dk, dv, *d_gates.unbind(), *d_state, None, None, None)
    return tuple(
        d if need else None for d, need in zip(gradients, ctx.needs_input_grad, strict=True)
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
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns out, the final keys and values, and then what the backward reads."""
    wide, n_slots = wide_dtype(q, write, log_keep, keys, values), write.shape[-1]
    operand = operand_dtype(q.dtype, wide)
    sequences = Sequences(q.shape[0], q.shape[1], cu_seqlens, CHUNK)
    out = q.new_empty(*q.shape[:3], v.shape[3])
    final = _new_state(k, v, sequences.total, n_slots, wide)
    states = _new_state(k, v, sequences.boundaries, n_slots, operand)
    decays = q.new_empty(sequences.boundaries, k.shape[2], n_slots, dtype=wide)
    probs = q.new_empty(*q.shape[:3], n_slots, dtype=operand)
    if holds_data(out):
        from slotfuse.triton_kernels.gsa import launchers

        call = launchers.Call(q, k, v, write, log_keep, sequences, scale, read_before_write)
        launchers.forward(call, (keys, values), out, final, launchers.Saved(states, decays, probs))
    return out, *final, *states, decays, probs


@kernel_op("gated_slot_attention_step", save=_save_step, backward=_step_gradients)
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
    wide = wide_dtype(q, write, log_keep, keys, values)
    out = q.new_empty(*q.shape[:3], v.shape[3])
    final = _new_state(k, v, q.shape[0], write.shape[-1], wide)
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
    write: Tensor,
    log_keep: Tensor,
    cu_seqlens: Tensor | None,
    key_states: Tensor,
    value_states: Tensor,
    decays: Tensor,
    probs: Tensor,
    d_out: Tensor | None,
    d_keys: Tensor | None,
    d_values: Tensor | None,
    scale: float,
    read_before_write: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns dq, dk, dv, [d_write, d_log_keep] for each head, and those of the initial state."""
    sequences = Sequences(q.shape[0], q.shape[1], cu_seqlens, CHUNK)
    dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
    d_gates = decays.new_empty(2, *k.shape[:3], write.shape[-1])
    d_initial = _new_state(k, v, sequences.total, write.shape[-1], decays.dtype)
    if holds_data(dq):
        from slotfuse.triton_kernels.gsa import launchers

        if d_out is None:
            d_out = v.new_zeros(v.shape[3]).expand(*q.shape[:3], -1)
        call = launchers.Call(q, k, v, write, log_keep, sequences, scale, read_before_write)
        saved = launchers.Saved((key_states, value_states), decays, probs)
        launchers.backward(call, saved, d_out, (d_keys, d_values), dq, dk, dv, d_gates, d_initial)
    return dq, dk, dv, d_gates, *d_initial


def _new_state(
    k: Tensor, v: Tensor, rows: int, n_slots: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    keys, values = (x.new_empty(rows, n_slots, *x.shape[2:], dtype=dtype) for x in (k, v))
    return keys, values
