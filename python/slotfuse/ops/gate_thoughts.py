"""`gate_thoughts`: what a tick of Conveyer makes of each slot's three small heads."""

from typing import Any

import torch
from torch import Tensor

from slotfuse.backend import takes_kernel
from slotfuse.ops.arguments import Arguments
from slotfuse.ops.belt import check_front_slots
from slotfuse.ops.kernel_op import holds_data, kernel_op
from slotfuse.reference import gate_thoughts as reference


def gate_thoughts(
    candidate: Tensor,
    gate_logits: Tensor,
    shift_logits: Tensor,
    thought: Tensor,
    prior: Tensor,
    front_slots: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each slot's next thought, the gate that made it, and the slot's probability of shifting.

    ::

        gate       = sigmoid(gate_logits)
        updated    = gate thought + (1 - gate) candidate
        shift_prob = 1 in the first `front_slots`, and sigmoid(shift_logits + prior) behind them

    Args:
        candidate, gate_logits, thought: ``[B, S, D]``.
        shift_logits: ``[B, S, 1]``.
        prior: ``[S]``. It gets no gradient.

    Returns:
        `updated` in the dtype that `candidate` and `thought` promote to, `gate` in that of its
        logits, and `shift_prob`, ``[B, S, 1]``, in that of `prior`.
    """
    check = Arguments("gate_thoughts")
    check.tensor("candidate", candidate, "B S D")
    check.tensor("gate_logits", gate_logits, "B S D")
    check.tensor("shift_logits", shift_logits, "B S 1")
    check.tensor("thought", thought, "B S D")
    check.tensor("prior", prior, "S")
    check.at_least(1, "S", "D")
    check_front_slots(check.op, front_slots)
    run = _forward if takes_kernel(check.op, candidate) else reference.gate_thoughts
    front = min(front_slots, check["S"])
    return run(candidate, gate_logits, shift_logits, thought, prior.detach(), front)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    *tensors, ctx.front = inputs
    ctx.save_for_backward(*tensors)


def _gradients(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
    """An input that feeds only unused outputs gets None, so that its layer stays idle."""
    updated, gate, shift = (gradient is not None for gradient in upstream)
    arguments: tuple[Any, ...] = *ctx.saved_tensors, ctx.front, *upstream
    found = _backward(*arguments)
    reached = updated, updated or gate, shift, updated
    return *[d if used else None for d, used in zip(found, reached, strict=True)], None, None


@kernel_op("gate_thoughts", save=_save, backward=_gradients)
def _forward(
    candidate: Tensor,
    gate_logits: Tensor,
    shift_logits: Tensor,
    thought: Tensor,
    prior: Tensor,
    front: int,
) -> tuple[Tensor, Tensor, Tensor]:
    outputs = (
        thought.new_empty(thought.shape, dtype=torch.promote_types(candidate.dtype, thought.dtype)),
        gate_logits.new_empty(gate_logits.shape),
        prior.new_empty(shift_logits.shape),
    )
    if holds_data(outputs[0]):
        from slotfuse.triton_kernels import gate_thoughts as kernels

        kernels.forward((candidate, gate_logits, shift_logits, thought, prior), front, outputs)
    return outputs


@kernel_op("gate_thoughts_backward")
def _backward(
    candidate: Tensor,
    gate_logits: Tensor,
    shift_logits: Tensor,
    thought: Tensor,
    prior: Tensor,
    front: int,
    d_updated: Tensor | None,
    d_gate: Tensor | None,
    d_shift_prob: Tensor | None,
) -> list[Tensor]:
    inputs = candidate, gate_logits, shift_logits, thought
    gradients = [x.new_empty(x.shape) for x in inputs]
    if holds_data(gradients[0]):
        from slotfuse.triton_kernels import gate_thoughts as kernels

        kernels.backward((*inputs, prior), front, (d_updated, d_gate, d_shift_prob), (*gradients,))
    return gradients
