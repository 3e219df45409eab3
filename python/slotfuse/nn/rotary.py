"""Modules over `rope` and `rms_norm_rope`, which own the tables."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from slotfuse.ops.rope import rms_norm_rope, rope
from slotfuse.precision import wide_dtype


class RotaryEmbedding(nn.Module):
    """Rotates pair i of each head by ``position * theta ** (-2 i / head_dim)``.

    The tables `cos` and `sin` cover `max_seq_len` positions and are not in the state dict. They
    follow the module's device and `double()`, but never drop below float32.
    """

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
        self._build_tables(torch.empty(0, device=device))

    def forward(
        self, q: Tensor, k: Tensor, positions: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """`q` ``[B, T, H, D]`` and `k` ``[B, T, G, D]``, rotated as in `rope`."""
        return rope(q, k, *self.tables(q.device), positions=positions)

    def tables(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """`cos` and `sin`, built on `device` first if they are still on the meta device."""
        # load_state_dict(assign=True) leaves them there, since no state dict has them.
        if self.cos.is_meta and device.type != "meta":
            self._build_tables(self.cos.new_empty(0, device=device))
        return self.cos, self.sin

    def extend(self, max_seq_len: int) -> None:
        """Make the tables cover at least `max_seq_len` positions."""
        if max_seq_len > self.max_seq_len:
            self.max_seq_len = max_seq_len
            self._build_tables(self.cos)

    def extra_repr(self) -> str:
        return f"{self.head_dim}, max_seq_len={self.max_seq_len}, theta={self.theta}"

    def _build_tables(self, like: Tensor) -> None:
        # Tables made during generation must still serve a later backward pass.
        with torch.inference_mode(False):
            # float32 angles are 0.004 rad off by position 131,071, and not every GPU has float64.
            pairs = torch.arange(0, self.head_dim, 2, dtype=torch.float64, device="cpu")
            positions = torch.arange(self.max_seq_len, dtype=torch.float64, device="cpu")
            angles = torch.outer(positions, self.theta ** (-pairs / self.head_dim))
            for name, table in (("cos", angles.cos()), ("sin", angles.sin())):
                table = table.to(wide_dtype(like)).to(like.device)
                self.register_buffer(name, table, persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Rebuild the tables after a cast, which would round them, or `to_empty`."""
        before = self.cos
        super()._apply(fn, recurse)
        if self.cos is not before:
            self._build_tables(self.cos)
        return self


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
            self._build_tables(self.q_weight)

    def reset_parameters(self) -> None:
        nn.init.ones_(self.q_weight)
        nn.init.ones_(self.k_weight)

    def forward(
        self, q: Tensor, k: Tensor, positions: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        weights, tables = (self.q_weight, self.k_weight), self.tables(q.device)
        return rms_norm_rope(q, k, *weights, *tables, positions=positions, eps=self.eps)
