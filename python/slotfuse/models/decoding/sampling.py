"""From logits to tokens."""

import math

import torch
from torch import Tensor

from slotfuse.cuda_graph import no_capture_running
from slotfuse.models.sizes import whole_number
from slotfuse.precision import wide_dtype

# PyTorch's `topk` takes eleven launches for a long row, and one for a few hundred short pieces.
_FEW_ROWS, _LONG_ROW, _PIECE = 8, 20_000, 1024


class Sampler:
    """Picks tokens from logits, applying `temperature`, `top_k` and `top_p` in that order.

    `temperature` 0 is greedy. `top_k` 0 or None keeps all tokens, and so does `top_p` 1 or None.
    """

    def __init__(self, temperature: float, top_k: int | None, top_p: float | None = None) -> None:
        if not 0 <= temperature < math.inf:
            raise ValueError(f"generate: temperature must be 0 or more, got {temperature}")
        if top_p is not None and not 0 <= top_p <= 1:
            raise ValueError(f"generate: top_p must be from 0 to 1, got {top_p}")
        self.temperature = float(temperature)
        self.top_k = 0 if top_k is None else whole_number("generate", "top_k", top_k, least=None)
        self.top_p = 1.0 if top_p is None else float(top_p)
        self.is_greedy = self.temperature == 0 or self.top_k == 1 or self.top_p == 0

    def __call__(self, logits: Tensor) -> Tensor:
        """``[B, V]`` to ``[B]``."""
        return self.scores(logits).argmax(-1)

    def scores(self, logits: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """``[B, V]``, whose largest entry in each row is the pick."""
        if self.is_greedy:
            return logits
        # The Gumbel trick draws as torch.multinomial does, without a softmax or its checks.
        noise = logits.new_empty(logits.shape, dtype=wide_dtype(logits))
        with no_capture_running():
            noise.exponential_(generator=generator)
        scores = torch.sub(logits, noise.log_(), alpha=self.temperature)
        if 0 < self.top_k < logits.shape[-1] or self.top_p < 1:
            scores.masked_fill_(logits < self._least_kept(logits), -torch.inf)
        return scores

    def _least_kept(self, logits: Tensor) -> Tensor:
        """``[B, 1]``, the smallest logit that may be drawn."""
        size = logits.shape[-1]
        count = min(self.top_k, size) if self.top_k > 0 else size
        if logits.is_cuda and len(logits) <= _FEW_ROWS and size > _LONG_ROW and count < _PIECE // 4:
            logits = shortlist(logits, count)
        best = logits.topk(count).values
        if self.top_p == 1:
            return best[:, -1:]
        mass = (best.to(wide_dtype(best)) / self.temperature).softmax(-1).cumsum(-1)
        return best.gather(-1, (mass[:, :-1] < self.top_p).sum(-1, keepdim=True))


def shortlist(logits: Tensor, count: int) -> Tensor:
    """Fewer logits of each row, among which are its `count` largest."""
    whole = logits.shape[1] - logits.shape[1] % _PIECE
    best = logits[:, :whole].unflatten(1, (-1, _PIECE)).topk(count, sorted=False).values
    return torch.cat([best.flatten(1), logits[:, whole:]], 1)
