"""`belt_shift`: one tick of Conveyer's elastic belt."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from slotfuse.backend import takes_kernel
from slotfuse.ops.arguments import Arguments
from slotfuse.ops.kernel_op import holds_data, kernel_op
from slotfuse.reference import belt as reference


def belt_shift(
    e: Tensor,
    m: Tensor,
    shift_prob: Tensor,
    expand: Tensor,
    e_spawn: Tensor,
    m_spawn: Tensor,
    front_slots: int,
    *,
    clamp_values: Tensor | None = None,
    clamp_mask: Tensor | None = None,
    m_clamp_values: Tensor | None = None,
    m_clamp_mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Move both channels of a belt towards slot 0: the front by a slot, the rest by a fraction.

    With ``F = front_slots``, ``p = shift_prob``, ``x`` either channel and ``x[S]`` its spawn::

        x'[i] = x[i+1]                                   i < F-1     front
        e'[i] = e[F]                                     i = F-1     expansion
        m'[i] = p[F] m[F] + (1 - p[F]) expand
        x'[i] = p[i] x[i+1] + (1 - p[i]) x[i]            i >= F      planning and tail

    Args:
        e, m: ``[B, S, D]``, the embedding and thought channels.
        shift_prob: ``[B, S]``, from 0 to 1.
        expand, e_spawn, m_spawn: ``[B, D]``.
        front_slots: at least 1. From S up the whole belt moves by a slot, and `shift_prob` and
            `expand` are unused.
        clamp_values, clamp_mask: broadcast to ``[B, S, D]`` and ``[B, S]``. After the shift, the
            values replace ``e'`` where the mask is true.
        m_clamp_values, m_clamp_mask: the same for ``m'``.

    Returns:
        ``e'`` and ``m'``, each in the dtype that PyTorch promotes its ingredients to.
    """
    check = Arguments("belt_shift")
    check.tensor("e", e, "B S D")
    check.tensor("m", m, "B S D")
    check.tensor("shift_prob", shift_prob, "B S")
    check.tensor("expand", expand, "B D")
    check.tensor("e_spawn", e_spawn, "B D")
    check.tensor("m_spawn", m_spawn, "B D")
    check.at_least(1, "S", "D")
    check_front_slots(check.op, front_slots)
    check.within("shift_prob", shift_prob, 0, 1, used=slice(front_slots, None))
    clamps = (
        *_checked_clamp(check, "", clamp_values, clamp_mask, e),
        *_checked_clamp(check, "m_", m_clamp_values, m_clamp_mask, m),
    )

    run = _forward if takes_kernel(check.op, e) else reference.belt_shift
    if front_slots >= check["S"]:
        return run(e, m, None, None, e_spawn, m_spawn, *clamps, check["S"])
    return run(e, m, shift_prob, expand, e_spawn, m_spawn, *clamps, front_slots)


def _checked_clamp(
    check: Arguments, prefix: str, values: Tensor | None, mask: Tensor | None, channel: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    """The values and the mask that clamp `channel`, broadcast to its shape."""
    values_name, mask_name = f"{prefix}clamp_values", f"{prefix}clamp_mask"
    if values is None and mask is None:
        return None, None
    if values is None or mask is None:
        given = mask_name if values is None else values_name
        raise ValueError(f"belt_shift: {values_name} and {mask_name} go together, got only {given}")
    if isinstance(values, Tensor) and not values.ndim:  # which promotes nothing
        values = values.to(channel.dtype)
    values = _broadcast(values_name, values, channel.shape)
    mask = _broadcast(mask_name, mask, channel.shape[:2])
    check.tensor(values_name, values, "B S D")
    check.tensor(mask_name, mask, "B S", dtypes=(torch.bool,))
    return values, mask


def check_front_slots(owner: str, front_slots: int) -> None:
    if not isinstance(front_slots, int | torch.SymInt):
        raise TypeError(f"{owner}: front_slots must be an int, got {type(front_slots).__name__}")
    if front_slots < 1:
        raise ValueError(f"{owner}: front_slots must be at least 1, got {front_slots}")


def _broadcast(name: str, value: Tensor, shape: torch.Size) -> Tensor:
    if not isinstance(value, Tensor) or value.shape == shape:
        return value
    pairs = zip(value.shape[::-1], shape[::-1], strict=False)
    if value.dim() > len(shape) or any(size != 1 and size != full for size, full in pairs):
        raise ValueError(
            f"belt_shift: {name} must broadcast to {list(shape)}, got {list(value.shape)}"
        )
    return value.expand(shape)


class _Ingredients(NamedTuple):
    """What the next belt is blended from. The plain shift lacks `shift_prob` and `expand`."""

    e: Tensor
    m: Tensor
    shift_prob: Tensor | None
    expand: Tensor | None
    e_spawn: Tensor
    m_spawn: Tensor


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    *ingredients, clamp_values, clamp_mask, m_values, m_mask, ctx.front_slots = inputs
    ctx.clamp_dtypes = [None if x is None else x.dtype for x in (clamp_values, m_values)]
    ctx.save_for_backward(*ingredients, clamp_mask, m_mask)


def _gradients(
    ctx: Any, d_e_next: Tensor | None, d_m_next: Tensor | None
) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    *ingredients, _, _ = saved
    e, m, *_ = ingredients
    learns = ctx.needs_input_grad[6], ctx.needs_input_grad[8]  # each channel's clamp values
    d_e_next = e.new_zeros(()).expand(e.shape) if d_e_next is None else d_e_next
    d_m_next = m.new_zeros(()).expand(m.shape) if d_m_next is None else d_m_next
    dtypes = [x if wanted else None for x, wanted in zip(ctx.clamp_dtypes, learns, strict=True)]
    found = _backward(d_e_next, d_m_next, ctx.front_slots, dtypes[0], dtypes[1], *saved)
    *d_ingredients, d_clamp_values, d_m_values = (
        None if x is None else found.pop(0) for x in (*ingredients, *dtypes)
    )
    return *d_ingredients, d_clamp_values, None, d_m_values, None, None


@kernel_op("belt_shift", save=_save, backward=_gradients)
def _forward(
    e: Tensor,
    m: Tensor,
    shift_prob: Tensor | None,
    expand: Tensor | None,
    e_spawn: Tensor,
    m_spawn: Tensor,
    clamp_values: Tensor | None,
    clamp_mask: Tensor | None,
    m_values: Tensor | None,
    m_mask: Tensor | None,
    front_slots: int,
) -> tuple[Tensor, Tensor]:
    e_next = e.new_empty(
        e.shape, dtype=reference.promoted_dtype(e, shift_prob, e_spawn, clamp_values)
    )
    m_next = m.new_empty(
        m.shape, dtype=reference.promoted_dtype(m, shift_prob, expand, m_spawn, m_values)
    )
    if holds_data(e_next):
        from slotfuse.triton_kernels import belt

        ingredients = _Ingredients(e, m, shift_prob, expand, e_spawn, m_spawn)
        clamps = clamp_values, clamp_mask, m_values, m_mask
        belt.forward(ingredients, clamps, front_slots, e_next, m_next)
    return e_next, m_next


@kernel_op("belt_shift_backward")
def _backward(
    d_e_next: Tensor,
    d_m_next: Tensor,
    front_slots: int,
    clamp_dtype: torch.dtype | None,
    m_clamp_dtype: torch.dtype | None,
    e: Tensor,
    m: Tensor,
    shift_prob: Tensor | None,
    expand: Tensor | None,
    e_spawn: Tensor,
    m_spawn: Tensor,
    clamp_mask: Tensor | None,
    m_mask: Tensor | None,
) -> list[Tensor]:
    """The gradients of the floating arguments that are present, then those of clamp values."""
    ingredients = _Ingredients(e, m, shift_prob, expand, e_spawn, m_spawn)
    gradients = [None if x is None else x.new_empty(x.shape) for x in ingredients]
    for dtype in clamp_dtype, m_clamp_dtype:
        gradients.append(None if dtype is None else e.new_empty(e.shape, dtype=dtype))
    made = [gradient for gradient in gradients if gradient is not None]
    if holds_data(made[0]):
        from slotfuse.triton_kernels import belt

        belt.backward(ingredients, (clamp_mask, m_mask), front_slots, d_e_next, d_m_next, gradients)
    return made
