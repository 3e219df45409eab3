"""Rotary angles, and the modules over `rope` and `rms_norm_rope`."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from slotfuse.nn.loading import Loadable
from slotfuse.ops.arguments import INTEGERS, Arguments
from slotfuse.ops.rope import rms_norm_rope, rope


def rotary_frequencies(
    head_dim: int, theta: float, device: torch.device | str, dtype: torch.dtype = torch.float32
) -> Tensor:
    """``theta ** (-2 i / head_dim)`` for each pair i of a head: its angle at position 1."""
    pairs = torch.arange(0, head_dim, 2, device=device, dtype=dtype)
    return (theta ** (pairs / head_dim)).reciprocal()


def rotary_phases(
    positions: Tensor, head_dim: int, theta: float, dtype: torch.dtype = torch.float32
) -> tuple[Tensor, Tensor]:
    """The cosine and sine of each position times each of the `rotary_frequencies`.

    Both are ``[*positions.shape, head_dim / 2]``. The angles are computed in `dtype`.
    """
    angles = positions[..., None] * rotary_frequencies(head_dim, theta, positions.device, dtype)
    return angles.cos(), angles.sin()


class _Lookup(NamedTuple):
    """Tables, and each token's row in them, as `rope` takes them."""

    cos: Tensor
    sin: Tensor
    rows: Tensor | None


class RotaryEmbedding(Loadable):
    """Rotates pair i of each head by ``position * theta ** (-2 i / head_dim)``, at any position.

    The tables `cos` and `sin` start with `max_seq_len` positions and are not in the state dict.
    They follow the module's device and `double()`, but never drop below float32.
    """

    table_names = ("cos", "sin")
    cos: Tensor
    sin: Tensor

    def __init__(
        self,
        head_dim: int,
        max_seq_len: int = 2048,
        theta: float = 10000.0,
        *,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        if head_dim < 2 or head_dim % 2:
            raise ValueError(f"{name}: head_dim must be even and at least 2, got {head_dim}")
        if max_seq_len < 1:
            raise ValueError(f"{name}: max_seq_len must be at least 1, got {max_seq_len}")
        if not theta > 0:
            raise ValueError(f"{name}: theta must be positive, got {theta}")
        self.head_dim, self.max_seq_len, self.theta = head_dim, max_seq_len, theta
        self.reset_tables(torch.empty(0, device=device))

    def forward(
        self, q: Tensor, k: Tensor, positions: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """`q` ``[B, T, H, D]`` and `k` ``[B, T, G, D]``, rotated as in `rope`."""
        cos, sin, rows = self._look_up(q, positions)
        return rope(q, k, cos, sin, positions=rows)

    def make_tables(self) -> tuple[Tensor, ...]:
        # float32 angles are 0.004 rad off by position 131,071.
        positions = torch.arange(self.max_seq_len, device="cpu")
        return rotary_phases(positions, self.head_dim, self.theta, torch.float64)

    def tables(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """`cos` and `sin`, brought to `device`."""
        self.move_tables(device)
        return self.cos, self.sin

    def extend(self, max_seq_len: int) -> None:
        """Make the tables cover at least `max_seq_len` positions."""
        if max_seq_len > self.max_seq_len:
            self.max_seq_len = max_seq_len
            self.reset_tables(self.cos)

    def extra_repr(self) -> str:
        return f"{self.head_dim}, max_seq_len={self.max_seq_len}, theta={self.theta}"

    def _look_up(self, q: Tensor, positions: Tensor | None) -> _Lookup:
        """The tables if they are sure to cover the tokens, or else phases made for this call.

        Whether they cover given positions is known only on the device. They are never replaced
        here, since a captured graph may still read them.
        """
        check = Arguments(type(self).__name__)
        check.tensor("q", q, "B T H D")
        check.optional("positions", positions, "T", "B T", dtypes=INTEGERS)
        cos, sin = self.tables(q.device)
        if positions is None and check["T"] <= self.max_seq_len:
            return _Lookup(cos, sin, None)
        if positions is None:
            positions = torch.arange(check["T"], device=q.device)
        exact = torch.float32 if q.is_mps else torch.float64
        phases = rotary_phases(positions.flatten(), self.head_dim, self.theta, exact)
        rows = None
        if positions.dim() == 2:
            rows = torch.arange(positions.numel(), device=q.device).view(positions.shape)
        return _Lookup(phases[0].to(cos.dtype), phases[1].to(cos.dtype), rows)


class RMSNormRotary(RotaryEmbedding):
    """Normalises each head of the queries and keys with a learned weight, then rotates it."""

    def __init__(
        self,
        head_dim: int,
        max_seq_len: int = 2048,
        theta: float = 10000.0,
        *,
        eps: float | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(head_dim, max_seq_len, theta, device=device)
        self.eps = eps
        self.q_weight = nn.Parameter(torch.ones(head_dim, device=device, dtype=dtype))
        self.k_weight = nn.Parameter(torch.ones(head_dim, device=device, dtype=dtype))
        if dtype == torch.float64:
            self.reset_tables(self.q_weight)

    def reset_parameters(self) -> None:
        nn.init.ones_(self.q_weight)
        nn.init.ones_(self.k_weight)

    def forward(
        self, q: Tensor, k: Tensor, positions: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        cos, sin, rows = self._look_up(q, positions)
        weights = self.q_weight, self.k_weight
        return rms_norm_rope(q, k, *weights, cos, sin, positions=rows, eps=self.eps)
