"""`read_slots`: all that a tick of Conveyer computes from its belt's logits."""

from typing import Any

import torch
from torch import Tensor

from slotfuse.backend import takes_kernel
from slotfuse.ops.arguments import FLOATS, INTEGERS, Arguments
from slotfuse.ops.kernel_op import holds_data, kernel_op
from slotfuse.precision import wide_dtype, without_autocast
from slotfuse.reference import read_slots as reference
from slotfuse.reuse import GradientSum, weight_gradient


def read_slots(
    logits: Tensor,
    temperatures: Tensor,
    embedding: Tensor,
    targets: Tensor | None = None,
    earlier: Tensor | None = None,
    *,
    probs_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Each slot's tempered probabilities, its expected embedding, and the terms of its loss.

    ::

        probs    = softmax(logits / temperature)
        expected = probs @ embedding
        losses   = [cross_entropy(logits, target), entropy(probs), KL(earlier || logits)]

    Of all that is as wide as the vocabulary, the kernel keeps only its inputs.

    Args:
        logits: ``[B, S, V]``.
        temperatures: ``[S]``, positive. They get no gradient.
        embedding: ``[V, D]``. The product is taken in its dtype, also under autocast.
        targets: ``[B, S]``. One outside ``0 .. V-1`` raises on a CPU, and gives the kernel a
            cross-entropy of NaN on a GPU.
        earlier: ``[B, F, V]``, logits that get no gradient. The slots from F on, or all slots
            without it, have a divergence of 0.
        probs_dtype: by default that of `embedding`.

    Returns:
        `probs`, `expected` as ``[B, S, D]``, and `losses` as ``[B, S, 3]`` in float32 or wider, or
        None without `targets`.
    """
    check = Arguments("read_slots")
    check.tensor("logits", logits, "B S V")
    check.tensor("temperatures", temperatures, "S")
    check.tensor("embedding", embedding, "V D")
    check.optional("targets", targets, "B S", dtypes=INTEGERS)
    check.optional("earlier", earlier, "B F V", dtypes=(logits.dtype,))
    check.at_least(1, "S", "V")
    check.within("temperatures", temperatures, 1e-12, torch.inf)
    if targets is not None:
        check.within("targets", targets, 0, check["V"] - 1)
    if earlier is not None:
        if targets is None:
            raise ValueError(f"{check.op}: earlier only serves the losses, but targets is None")
        if check["F"] > check["S"]:
            raise ValueError(
                f"{check.op}: earlier must have at most S={check['S']} slots, got {check['F']}"
            )
        earlier = earlier.detach()
    if probs_dtype is not None and probs_dtype not in FLOATS:
        raise TypeError(f"{check.op}: probs_dtype must be one of {FLOATS}, got {probs_dtype}")

    inputs = logits, temperatures.detach(), embedding, targets, earlier
    if not takes_kernel(check.op, logits):
        return reference.read_slots(*inputs, probs_dtype or embedding.dtype)
    probs, expected, losses, _ = _forward(*inputs, probs_dtype or embedding.dtype)
    return probs, expected, None if targets is None else losses


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    (logits, temperatures, embedding, targets, earlier, _), (*_, sums) = inputs, output
    ctx.embedding_sum = GradientSum.of(embedding)
    ctx.mark_non_differentiable(sums)
    ctx.save_for_backward(logits, temperatures, embedding, targets, earlier, sums)


def _gradients(
    ctx: Any, d_probs: Tensor | None, d_expected: Tensor | None, d_losses: Tensor | None, _: Any
) -> tuple[Tensor | None, ...]:
    logits, temperatures, embedding, targets, earlier, sums = ctx.saved_tensors
    if d_expected is not None:
        with without_autocast(logits):
            through_product = d_expected @ embedding.T
        d_probs = through_product if d_probs is None else d_probs + through_product
    learns = d_expected is not None and ctx.needs_input_grad[2]
    upstream = d_probs, None if targets is None else d_losses
    d_logits, probs = _backward(
        logits, temperatures, targets, earlier, sums, *upstream, embedding.dtype if learns else None
    )
    d_embedding = None
    if learns and d_expected is not None:
        d_embedding = weight_gradient(probs, d_expected, ctx.embedding_sum)
    return d_logits, None, d_embedding, None, None, None


@kernel_op("read_slots", save=_save, backward=_gradients)
def _forward(
    logits: Tensor,
    temperatures: Tensor,
    embedding: Tensor,
    targets: Tensor | None,
    earlier: Tensor | None,
    probs_dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The three results, and the peaks and sums of each slot's softmaxes."""
    (batch, slots, _), wide = logits.shape, wide_dtype(logits)
    probs = logits.new_empty(logits.shape, dtype=probs_dtype)
    expected = embedding.new_empty(batch, slots, embedding.shape[1])
    losses = logits.new_empty((batch, slots, 0 if targets is None else 3), dtype=wide)
    sums = logits.new_empty((batch, slots, 5), dtype=wide)
    if holds_data(probs):
        from slotfuse.triton_kernels import read_slots as kernels

        kernels.forward((logits, temperatures, targets, earlier), probs, losses, sums)
        torch.mm(probs.to(embedding.dtype).flatten(0, 1), embedding, out=expected.flatten(0, 1))
    return probs, expected, losses, sums


@kernel_op("read_slots_backward")
def _backward(
    logits: Tensor,
    temperatures: Tensor,
    targets: Tensor | None,
    earlier: Tensor | None,
    sums: Tensor,
    d_probs: Tensor | None,
    d_losses: Tensor | None,
    probs_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor]:
    """The gradient of `logits`, and the probabilities again if they are given a dtype."""
    d_logits = logits.new_empty(logits.shape)
    probs = logits.new_empty((0,) if probs_dtype is None else logits.shape, dtype=probs_dtype)
    if holds_data(d_logits):
        from slotfuse.triton_kernels import read_slots as kernels

        inputs, wanted = (logits, temperatures, targets, earlier), probs_dtype is not None
        kernels.backward(inputs, sums, d_probs, d_losses, d_logits, probs if wanted else None)
    return d_logits, probs
