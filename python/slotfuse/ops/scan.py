"""`gated_scan`: the slots of a gated moving average, before every token."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from slotfuse.backend import takes_kernel
from slotfuse.ops.arguments import Arguments
from slotfuse.ops.context_parallel import exchange_states
from slotfuse.ops.kernel_op import holds_data, kernel_op
from slotfuse.ops.scan_arguments import check_sequences, per_sequence
from slotfuse.precision import wide_dtype
from slotfuse.reference import scan as reference
from slotfuse.sequences import Sequences

MAX_SLOTS = 512


def gated_scan(
    gates: Tensor,
    values: Tensor,
    *,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    group: ProcessGroup | None = None,
) -> tuple[Tensor, Tensor]:
    """Blend each token's value into M slots, and return the slots that every token finds.

    ::

        slots[t] = s;    s[m] <- (1 - gates[t, m]) * s[m] + gates[t, m] * values[t]

    Args:
        gates: ``[B, T, M]``, in [0, 1].
        values: ``[B, T, D]``.
        initial_state: ``[M, D]`` or ``[N, M, D]``; zeros by default. N is B unless packed.
        cu_seqlens: ``[N + 1]`` offsets of N sequences packed along T, with B = 1.
        group: a process group over which T is split, in rank order.

    Returns:
        ``slots [B, T, M, D]`` in the dtype of `values`, and the state after the last token,
        ``[N, M, D]`` in float32 or wider.
    """
    check = Arguments("gated_scan")
    check.tensor("gates", gates, "B T M")
    check.tensor("values", values, "B T D")
    check.at_least(1, "M", "D")
    tokens = check_sequences(check, cu_seqlens, group)
    check.within("gates", gates, 0, 1, used=tokens)
    if initial_state is not None:
        initial_state = per_sequence(check, "initial_state", initial_state, "M D")

    limit = f"the kernel takes at most {MAX_SLOTS} slots" if check["M"] > MAX_SLOTS else None
    run = _forward if takes_kernel("gated_scan", values, limit=limit) else reference.gated_scan
    if group is None:
        return run(gates, values, initial_state, cu_seqlens)

    write = gates[:, :, None].to(wide_dtype(gates))
    keep = torch.nn.functional.pad(1 - write, (0, 0, 0, 0, 0, 1), value=1)
    kept = _running_product(keep.flip(1)).flip(1)
    initial = None if initial_state is None else [initial_state[:, :, None]]
    (entering,), (final,) = exchange_states(write, kept, [values[:, :, None]], initial, group)
    return run(gates, values, entering[:, :, 0], None)[0], final[:, :, 0]


def _running_product(factors: Tensor) -> Tensor:
    """``cumprod(1)`` by doubling. Unlike PyTorch's, its derivative needs no host sync at a zero."""
    reach, size = 1, factors.shape[1]
    while reach < size:
        head, tail = factors.split([reach, size - reach], 1)
        factors = torch.cat([head, tail * factors[:, : size - reach]], 1)
        reach *= 2
    return factors


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    gates, values, _, cu_seqlens = inputs
    ctx.save_for_backward(gates, values, output[0], cu_seqlens)
    ctx.wide = output[1].dtype


def _gradients(
    ctx: Any, d_slots: Tensor | None, d_final: Tensor | None
) -> tuple[Tensor | None, ...]:
    gates, values, slots, cu_seqlens = ctx.saved_tensors
    d_gates, d_values, d_initial = _backward(
        gates, values, slots, d_slots, d_final, cu_seqlens, ctx.wide
    )
    return d_gates, d_values, d_initial if ctx.needs_input_grad[2] else None, None


@kernel_op("gated_scan", save=_save, backward=_gradients)
def _forward(
    gates: Tensor, values: Tensor, initial: Tensor | None, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor]:
    slots = values.new_empty(*gates.shape, values.shape[-1])
    sequences, wide = _sequences(slots, cu_seqlens), wide_dtype(gates, values, initial)
    final = slots.new_empty(sequences.total, *slots.shape[2:], dtype=wide)
    if holds_data(slots):
        from slotfuse.triton_kernels import scan

        scan.forward(gates, values, initial, sequences, slots, final)
    return slots, final


@kernel_op("gated_scan_backward")
def _backward(
    gates: Tensor,
    values: Tensor,
    slots: Tensor,
    d_slots: Tensor | None,
    d_final: Tensor | None,
    cu_seqlens: Tensor | None,
    wide: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    d_gates, d_values = gates.new_empty(gates.shape, dtype=wide), values.new_empty(values.shape)
    sequences = _sequences(slots, cu_seqlens)
    d_initial = slots.new_empty(sequences.total, *slots.shape[2:], dtype=wide)
    if holds_data(d_gates):
        from slotfuse.triton_kernels import scan

        scan.backward(
            gates, values, slots, d_slots, d_final, sequences, d_gates, d_values, d_initial
        )
    return d_gates, d_values, d_initial


def _sequences(slots: Tensor, cu_seqlens: Tensor | None) -> Sequences:
    return Sequences(slots.shape[0], slots.shape[1], cu_seqlens, chunk=1)  # the launcher sets it
