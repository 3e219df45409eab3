"""Attention over one layer's committed prefix and the tokens that follow it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

KeysValues = tuple[Tensor, Tensor]
"""Each ``[B, T, H, D]``."""


@dataclass(frozen=True)
class Prefix:
    """Keys and values ``[B, P, H, D]``, with room behind them if many ticks are to use them.

    Attributes:
        buffer: ``[2, B, P + S, H, D]``, a copy of both whose last S places every tick overwrites
            with its own. Without it, each tick concatenates.
    """

    keys: Tensor
    values: Tensor
    buffer: Tensor | None = None

    @staticmethod
    def with_room(keys: Tensor, values: Tensor, slots: int) -> "Prefix":
        """A prefix for ticks of `slots` tokens, each of which depends on the one before."""
        # The compiler and torch.func turn a write into a copy, so room would gain them nothing.
        if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
            return Prefix(keys, values)
        batch, length, *head = keys.shape
        buffer = keys.new_empty(2, batch, length + slots, *head)
        buffer[0, :, :length], buffer[1, :, :length] = keys.detach(), values.detach()
        return Prefix(keys, values, buffer)

    def followed_by(self, k: Tensor, v: Tensor) -> KeysValues:
        """New tensors that hold the prefix and then `k` and `v`."""
        return torch.cat([self.keys.to(k.dtype), k], 1), torch.cat([self.values.to(v.dtype), v], 1)

    def read(self, k: Tensor, v: Tensor, attention: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """``attention(*self.followed_by(k, v))``, without copying the prefix if it has room."""
        if torch.compiler.is_compiling():
            # The checkpoint tells the compiler to keep no copy of the prefix for each tick.
            return attention(*checkpoint(self.followed_by, k, v, use_reentrant=False))
        if self.buffer is None:
            return attention(*self.followed_by(k, v))
        tail = torch.stack([k.detach(), v.detach()])
        joined = _WriteTail.apply(self.buffer, tail, self.keys, self.values, k, v)
        return _RestoreTail.apply(attention(*joined), self.buffer, tail)


def _write_tail(buffer: Tensor, tail: Tensor) -> Tensor:
    # Earlier ticks have saved the buffer for their backward pass. `_RestoreTail` gives each its own
    # contents back, so go through `data`, which hides the write from autograd's version check.
    alias = buffer.data
    alias[:, :, -tail.shape[2] :] = tail
    return alias


class _WriteTail(torch.autograd.Function):
    """To autograd, the concatenation of `keys` with `k` and of `values` with `v`."""

    @staticmethod
    def forward(
        ctx: Any, buffer: Tensor, tail: Tensor, keys: Tensor, values: Tensor, k: Tensor, v: Tensor
    ) -> KeysValues:
        ctx.lengths = [keys.shape[1], k.shape[1]]
        joined = _write_tail(buffer, tail)
        return joined[0], joined[1]

    @staticmethod
    def backward(ctx: Any, d_keys: Tensor, d_values: Tensor) -> tuple[Tensor | None, ...]:
        d_keys, d_k = d_keys.split(ctx.lengths, 1)
        d_values, d_v = d_values.split(ctx.lengths, 1)
        return None, None, d_keys, d_values, d_k, d_v


class _RestoreTail(torch.autograd.Function):
    """An identity on attention's output, which puts the tail back just before its backward pass.

    No other tick's can come in between, since each tick's gradient waits for the next tick's.
    """

    @staticmethod
    def forward(ctx: Any, out: Tensor, buffer: Tensor, tail: Tensor) -> Tensor:
        ctx.save_for_backward(buffer, tail)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None, None]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "Conveyer's training loss has no second derivative; for create_graph=True, "
                "build a loss from forward_belt and shift_belt_left"
            )
        _write_tail(*ctx.saved_tensors)
        return d_out, None, None
