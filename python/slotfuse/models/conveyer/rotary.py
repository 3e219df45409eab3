"""Rotary embedding in Conveyer's form: the phases of each token, rather than a table."""

from torch import Tensor, nn

from slotfuse.nn.rotary import rotary_phases
from slotfuse.ops.rope import rope


class RotaryEmbedding(nn.Module):
    """Computes phases from positions.

    Growing a table to fit would mean reading the largest position on the host, and casting the
    module would round it. `max_seq_len` therefore limits nothing.
    """

    def __init__(self, head_dim: int, max_seq_len: int = 2048, theta: float = 10000.0) -> None:
        super().__init__()
        if head_dim < 2 or head_dim % 2:
            raise ValueError(f"RotaryEmbedding: head_dim must be even and positive, got {head_dim}")
        self.head_dim = head_dim
        self.max_seq_len = max_seq_len
        self.theta = theta

    def get_cos_sin(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Positions ``[...]`` to float32 cosines and sines, ``[..., head_dim / 2]``."""
        return rotary_phases(positions, self.head_dim, self.theta)


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """`rope` of ``[B, T, H, D]`` by phases ``[T, D/2]`` or ``[B, T, D/2]``."""
    if cos.dim() == 2:
        return rope(q, k, cos, sin)
    # With phases of their own, the rows are one long sequence.
    cos, sin = (phases.expand(*q.shape[:2], -1).flatten(0, 1) for phases in (cos, sin))
    q_out, k_out = rope(q.flatten(0, 1)[None], k.flatten(0, 1)[None], cos, sin)
    return q_out.reshape(q.shape), k_out.reshape(k.shape)


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate ``[B, H, T, D]`` by the result of `RotaryEmbedding.get_cos_sin`."""
    heads = x.transpose(1, 2)
    return rotate(heads, heads[:, :, :0], cos, sin)[0].transpose(1, 2)
