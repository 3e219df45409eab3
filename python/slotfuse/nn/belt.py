"""The module over `belt_shift`."""

from torch import Tensor, nn

from slotfuse.ops.belt import belt_shift, check_front_slots


class BeltShift(nn.Module):
    """`belt_shift` with a fixed front. It has no parameters."""

    def __init__(self, front_slots: int) -> None:
        super().__init__()
        check_front_slots("BeltShift", front_slots)
        self.front_slots = front_slots

    def forward(
        self,
        e: Tensor,
        m: Tensor,
        shift_prob: Tensor,
        expand: Tensor,
        e_spawn: Tensor,
        m_spawn: Tensor,
        *,
        clamp_values: Tensor | None = None,
        clamp_mask: Tensor | None = None,
        m_clamp_values: Tensor | None = None,
        m_clamp_mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        belt = (e, m, shift_prob, expand, e_spawn, m_spawn)
        return belt_shift(
            *belt,
            self.front_slots,
            clamp_values=clamp_values,
            clamp_mask=clamp_mask,
            m_clamp_values=m_clamp_values,
            m_clamp_mask=m_clamp_mask,
        )

    def extra_repr(self) -> str:
        return f"front_slots={self.front_slots}"
