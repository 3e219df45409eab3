"""The rule for which tokens of a batch are real.

With an ``attention_mask``, the real tokens are those that it marks. Without one, padding is what
follows the last target of a row, or of a packed document. A target of -100 before that, as in a
prompt, belongs to a real token.

The models are causal, so padding on the right cannot reach a real token. `right_padded` therefore
moves all padding there, and no layer needs a mask. Nothing here reads a device's value on the host.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from slotfuse.ops.arguments import FLOATS, INTEGERS, Arguments

IGNORE_INDEX = -100


class PaddedBatch(NamedTuple):
    """A batch in which no real token follows padding within its row or document."""

    tokens: Tensor  # [B, T], 0 in the padding
    targets: Tensor | None  # [B, T], -100 in the padding
    real: Tensor | None  # [B, T], or None if there was neither a mask nor targets
    cu_seqlens: Tensor | None  # the documents' offsets among `tokens`
    moved_to: Tensor | None  # [B, T], where each of the caller's tokens went, if any moved

    def lengths(self) -> Tensor:
        """``[B]``, the number of real tokens in each row. It can be 0."""
        if self.real is None:
            return torch.full_like(self.tokens[:, 0], self.tokens.shape[1], dtype=torch.long)
        return self.real.sum(1)

    def count_targets(self) -> Tensor:
        """How many targets are scored."""
        assert self.targets is not None
        return (self.targets != IGNORE_INDEX).sum()

    def restore(self, x: Tensor) -> Tensor:
        """Put `x`, ``[B, T, N]``, back in the order of the caller's tokens."""
        if self.moved_to is None:
            return x
        return x.gather(1, self.moved_to[..., None].expand_as(x))


def right_padded(
    check: Arguments,
    tokens: Tensor,
    targets: Tensor | None,
    attention_mask: Tensor | None,
    cu_seqlens: Tensor | None = None,
) -> PaddedBatch:
    """Find the padding, move it behind the real tokens, and blank whatever it holds.

    `check` has bound B and T from `tokens`, and has checked `cu_seqlens`.
    """
    check.optional("targets", targets, "B T", dtypes=INTEGERS)
    mask_dtypes = (torch.bool, torch.uint8, *INTEGERS, *FLOATS)
    check.optional("attention_mask", attention_mask, "B T", dtypes=mask_dtypes)
    if attention_mask is None:
        if targets is None:
            return PaddedBatch(tokens, None, None, cu_seqlens, None)
        real = _up_to_last_target(targets, cu_seqlens)
        return PaddedBatch(tokens * real, targets, real, cu_seqlens, None)

    if attention_mask.dtype != torch.bool:
        # An additive mask has its zeros at the real tokens, and document numbers are no mask.
        check.within("attention_mask", attention_mask, 0, 1)
    marked = attention_mask != 0
    real_so_far = marked.cumsum(1)
    places, lengths = torch.arange(tokens.shape[1], device=tokens.device), real_so_far[:, -1:]
    moved_to = torch.where(marked, real_so_far - 1, lengths + places - real_so_far)

    def moved(x: Tensor, blank: int) -> Tensor:
        return torch.empty_like(x).scatter(1, moved_to, x.where(marked, blank))

    if targets is not None:
        targets = moved(targets, IGNORE_INDEX)
    if cu_seqlens is not None:
        cu_seqlens = F.pad(real_so_far[0], (1, 0))[cu_seqlens.clamp(0, tokens.shape[1])]
    return PaddedBatch(moved(tokens, 0), targets, places < lengths, cu_seqlens, moved_to)


def _up_to_last_target(targets: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """True where a token, or a later one of its row or document, has a target."""
    scored, length = targets != IGNORE_INDEX, targets.shape[1]
    so_far = scored.cumsum(1)
    if cu_seqlens is None:
        return scored | (so_far < so_far[:, -1:])
    targets_before = F.pad(so_far, (1, 0))  # [B, T + 1]
    ends = torch.cat([cu_seqlens.clamp(0, length), cu_seqlens.new_full((1,), length)]).long()
    own_end = ends[torch.searchsorted(ends, torch.arange(length, device=ends.device), right=True)]
    return targets_before[:, :-1] < targets_before[:, own_end]
