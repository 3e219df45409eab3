"""Conveyer's attention between its two projections, over a prefix and the tokens behind it."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from slotfuse.models.conveyer.rotary import rotate
from slotfuse.nn.attention import attend
from slotfuse.nn.cache import KVCache
from slotfuse.torch_internals import in_function_transform

Result = TypeVar("Result")

_KERNELS = {
    SDPBackend.FLASH_ATTENTION: torch.backends.cuda.flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: torch.backends.cuda.mem_efficient_sdp_enabled,
    SDPBackend.CUDNN_ATTENTION: torch.backends.cuda.cudnn_sdp_enabled,
    SDPBackend.MATH: torch.backends.cuda.math_sdp_enabled,
}


class KeysValues(NamedTuple):
    """One layer's keys and values, each ``[B, T, H, D]``."""

    keys: Tensor
    values: Tensor

    def followed_by(self, later: "KeysValues") -> "KeysValues":
        """New tensors that hold these tokens and then the `later` ones, in the dtype of those."""
        keys = torch.cat([self.keys.to(later.keys.dtype), later.keys], 1)
        return KeysValues(keys, torch.cat([self.values.to(later.values.dtype), later.values], 1))


class Placement(NamedTuple):
    """Where the tokens of one pass stand, and what they see."""

    cos: Tensor
    sin: Tensor
    mask: Tensor | None = None
    causal: bool = False
    places: Tensor | None = None  # [B, T], where their keys go if the prefix is in a `KVCache`


Prefix = KeysValues | KVCache | None


def swap_layout(keys: Tensor, values: Tensor) -> KeysValues:
    """Between our ``[B, T, H, D]`` and the author's ``[B, H, T, D]``, in either direction."""
    return KeysValues(keys.transpose(1, 2), values.transpose(1, 2))


def self_attention(
    qkv: Tensor, heads: int, dropout: float, at: Placement, prefix: Prefix
) -> tuple[Tensor, KeysValues]:
    """From ``[B, T, 3 H D]`` to ``[B, T, H D]``, and these tokens' own keys and values."""
    q, k, v = qkv.unflatten(-1, (3, heads, -1)).unbind(2)
    q, k = rotate(q, k, at.cos, at.sin)
    own = KeysValues(k, v)
    if isinstance(prefix, KeysValues):
        out = _attend_behind(prefix, q, own, at, dropout)
    else:
        if prefix is not None:
            assert at.places is not None
            k, v = prefix.write(k, v, at.places)
        out = attend(q, k, v, causal=at.causal, mask=at.mask, dropout=dropout)
    return out.flatten(2), own


def _attend_behind(
    prefix: KeysValues, q: Tensor, own: KeysValues, at: Placement, dropout: float
) -> Tensor:
    """Attention over `prefix` and then `own`, which keeps no copy of the prefix for each tick."""
    if dropout > 0 or not q.requires_grad:
        return attend(q, *prefix.followed_by(own), causal=at.causal, mask=at.mask, dropout=dropout)
    # The repeat must pick the same kernel, even if the caller's `sdpa_kernel` block has ended.
    compiling = torch.compiler.is_compiling()
    allowed = None if compiling else [kernel for kernel, is_on in _KERNELS.items() if is_on()]

    def attention(q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        joined = KeysValues(keys, values).followed_by(KeysValues(k, v))
        with nullcontext() if allowed is None else sdpa_kernel(allowed):
            # The compiler would make the default a variable, which nested checkpoints lose.
            return attend(q, *joined, causal=at.causal, mask=at.mask, dropout=0.0)

    # As a view, the values would keep the whole product of `qkv` alive.
    return recomputed(attention, q, own.keys, own.values.contiguous(), *prefix)


def recomputed(function: Callable[..., Result], *inputs: Any, draws: bool = False) -> Result:
    """``function(*inputs)``, which the backward pass runs again rather than keeping what it made.

    `draws` says that it may use random numbers. Repeating those means saving the generator's
    state, which PyTorch may refuse while a CUDA graph is being captured.
    """
    if not torch.is_grad_enabled() or in_function_transform():  # torch.func has no checkpoints
        return function(*inputs)
    return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=draws)
