"""Reference for `belt_shift`."""

import torch
from torch import Tensor

from slotfuse.precision import wide_dtype


def promoted_dtype(channel: Tensor, *others: Tensor | None) -> torch.dtype:
    """The dtype that PyTorch gives a sum of the tensors."""
    dtype = channel.dtype
    for other in others:
        if other is not None:
            dtype = torch.promote_types(dtype, other.dtype)
    return dtype


def belt_shift(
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
    """`shift_prob` and `expand` are None for the plain shift."""
    e_next = _shift(e, shift_prob, None, e_spawn, front_slots)
    m_next = _shift(m, shift_prob, expand, m_spawn, front_slots)
    if clamp_values is not None and clamp_mask is not None:
        e_next = torch.where(clamp_mask[..., None], clamp_values, e_next)
    if m_values is not None and m_mask is not None:
        m_next = torch.where(m_mask[..., None], m_values, m_next)
    return (
        e_next.to(promoted_dtype(e, shift_prob, e_spawn, clamp_values)),
        m_next.to(promoted_dtype(m, shift_prob, expand, m_spawn, m_values)),
    )


def _shift(
    channel: Tensor, shift_prob: Tensor | None, expand: Tensor | None, spawn: Tensor, front: int
) -> Tensor:
    wide = wide_dtype(channel, shift_prob, expand, spawn)
    channel, spawn = channel.to(wide), spawn.to(wide)[:, None]
    if shift_prob is None:
        return torch.cat([channel[:, 1:], spawn], 1)

    # One split where slices would each fill a whole belt with zeros in the backward pass.
    _, leaving, entering, behind = channel.split([1, front - 1, 1, channel.shape[1] - front - 1], 1)
    moves = shift_prob[:, front:, None].to(wide)
    planning = torch.lerp(torch.cat([entering, behind], 1), torch.cat([behind, spawn], 1), moves)
    if expand is not None:
        entering = torch.lerp(expand.to(wide)[:, None], entering, moves[:, :1])
    return torch.cat([leaving, entering, planning], 1)
