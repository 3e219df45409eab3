"""`slot_gates`: from routing logits to what each slot writes and keeps."""

from typing import Any

from torch import Tensor

from slotfuse.backend import takes_kernel
from slotfuse.ops.arguments import Arguments
from slotfuse.ops.kernel_op import holds_data, kernel_op
from slotfuse.precision import wide_dtype
from slotfuse.reference import gates as reference

MAX_SLOTS = 4096


def slot_gates(
    route_logits: Tensor,
    eta_logits: Tensor,
    *,
    rate_logits: Tensor | None = None,
    return_routing: bool = False,
) -> tuple[Tensor, ...]:
    """Gates for `gated_slot_attention`, accurate even where one slot takes the whole write.

    ::

        route    = softmax(route_logits)
        gates    = route * sigmoid(eta_logits)
        write    = gates * sigmoid(rate_logits)
        log_keep = log(1 - write)

    Args:
        route_logits: ``[..., M]``, which slot a token goes to.
        eta_logits: ``[..., 1]``, how strongly it is written.
        rate_logits: ``[M]``, how fast each slot changes. Without it, ``write`` is ``gates``.
        return_routing: whether to return ``gates`` and ``route`` too, for auxiliary losses.

    Returns:
        ``write`` and ``log_keep``, and if asked for ``gates`` and ``route``, all ``[..., M]`` in
        float32 or wider. ``1 - write`` is floored at 2^-30 (2^-60 in float64).
    """
    check = Arguments("slot_gates")
    check.tensor("route_logits", route_logits, "... M")
    check.tensor("eta_logits", eta_logits, "... 1")
    check.optional("rate_logits", rate_logits, "M")
    check.at_least(1, "M")

    logits = route_logits, eta_logits, rate_logits
    limit = f"the kernel takes at most {MAX_SLOTS} slots" if check["M"] > MAX_SLOTS else None
    if takes_kernel("slot_gates", route_logits, limit=limit):
        return _with_routing(*logits) if return_routing else _forward(*logits)
    return reference.slot_gates(*logits, return_routing)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs)


def _gradients(
    ctx: Any,
    d_write: Tensor | None,
    d_log_keep: Tensor | None,
    d_gates: Tensor | None = None,
    d_route: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    route_logits, eta_logits, rate_logits = ctx.saved_tensors
    found = _backward(route_logits, eta_logits, rate_logits, d_write, d_log_keep, d_gates, d_route)
    return found[0], found[1], None if rate_logits is None else found[2]


def _outputs(count: int, logits: tuple[Tensor, Tensor, Tensor | None]) -> Any:
    outputs = [
        logits[0].new_empty(logits[0].shape, dtype=wide_dtype(*logits)) for _ in range(count)
    ]
    if holds_data(outputs[0]):
        from slotfuse.triton_kernels import gates

        gates.forward(logits, *outputs)
    return tuple(outputs)


@kernel_op("slot_gates", save=_save, backward=_gradients)
def _forward(
    route_logits: Tensor, eta_logits: Tensor, rate_logits: Tensor | None
) -> tuple[Tensor, Tensor]:
    return _outputs(2, (route_logits, eta_logits, rate_logits))


@kernel_op("slot_gates_with_routing", save=_save, backward=_gradients)
def _with_routing(
    route_logits: Tensor, eta_logits: Tensor, rate_logits: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return _outputs(4, (route_logits, eta_logits, rate_logits))


@kernel_op("slot_gates_backward")
def _backward(
    route_logits: Tensor,
    eta_logits: Tensor,
    rate_logits: Tensor | None,
    d_write: Tensor | None,
    d_log_keep: Tensor | None,
    d_gates: Tensor | None,
    d_route: Tensor | None,
) -> list[Tensor]:
    """The gradient of each of the logits that is given."""
    logits = route_logits, eta_logits, rate_logits
    d_logits: Any = [None if x is None else x.new_empty(x.shape) for x in logits]
    if holds_data(d_logits[0]):
        from slotfuse.triton_kernels import gates

        gates.backward(logits, (d_write, d_log_keep, d_gates, d_route), d_logits)
    return [gradient for gradient in d_logits if gradient is not None]
