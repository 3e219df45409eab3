"""The rows of tokens that one call continues."""

from collections.abc import Sequence

import torch
from torch import Tensor

from slotfuse.models.sizes import whole_number
from slotfuse.ops.arguments import INTEGERS, Arguments

EndTokens = int | Sequence[int] | Tensor | None


class Text:
    """Each row's earlier turns, its prompt, and the tokens that it has gained so far.

    The rows are padded on the left, so a step adds one column.

    Attributes:
        tokens: ``[B, start + max_new]``. A row is padded with its own first token.
        start: The column of the first new token.
        end: The column of the next one.
        padding: How many columns each row leaves out.
        fixed: ``[B, max_new]`` if some new tokens are given rather than drawn, -1 for the others.
        ended: ``[B]`` if there are end tokens, true once a row has drawn one. From then on the row
            gains the first of them, and its logits are ignored.
    """

    def __init__(
        self,
        idx: Tensor,
        max_new: int,
        vocab_size: int,
        prompt_lengths: Tensor | Sequence[int] | None = None,
        end_token: EndTokens = None,
        earlier: Sequence[Tensor] | None = None,
    ) -> None:
        self._prompt_lengths = _checked_lengths(idx, prompt_lengths, earlier)
        self.max_new = whole_number("generate", "max_new", max_new, least=0)
        self.vocab_size, self.device, self._prompt_width = vocab_size, idx.device, idx.shape[1]
        ends = _checked_end_tokens(end_token, vocab_size)
        self._ends, self._filler = self.column(ends)[:, 0], ends[0] if ends else 0
        self.ended = idx.new_zeros(len(idx), dtype=torch.bool) if ends else None
        self.fixed: Tensor | None = None

        rows = [row[:n] for row, n in zip(idx.long(), self._prompt_lengths, strict=True)]
        if earlier is not None:
            pairs = zip(earlier, rows, strict=True)
            rows = [torch.cat([before.to(self.device), row]) for before, row in pairs]
        self.start = self.end = max(map(len, rows), default=0)
        self.padding = [self.start - len(row) for row in rows]
        self._first_column = self.column(self.padding)
        # Columns are contiguous, since a GPU's `max` needs the same strides for both its outputs.
        self.tokens = idx.new_zeros(self.start + self.max_new, len(rows), dtype=torch.long).T
        if rows:
            padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
            self.check_tokens("idx", padded)
            places = torch.arange(self.start, device=self.device) - self._first_column
            self.tokens[:, : self.start] = padded.gather(1, places.clamp_min(0))

    def __len__(self) -> int:
        return len(self.padding)

    def lengths(self, end: int | None = None) -> list[int]:
        """How many tokens each row has before column `end`, counting on after an end token."""
        return [(self.end if end is None else end) - padding for padding in self.padding]

    def true_lengths(self) -> list[int]:
        """`lengths` up to and including each row's end token. This waits for the device."""
        if self.ended is None:
            return self.lengths()
        ends = self._ends_row(self.tokens[:, self.start : self.end], slice(self.end - self.start))
        surplus = (ends.cumsum(1) > ends).sum(1).tolist()
        return [length - extra for length, extra in zip(self.lengths(), surplus, strict=True)]

    def newest(self) -> Tensor:
        """``[B, 1]``, each row's last token so far."""
        return self.tokens[:, self.end - 1 : self.end]

    def read(self, first: Sequence[int], count: int) -> Tensor:
        """``[B, count]``, each row's tokens from its own place `first` on, padded on the right."""
        places = self.column(first) + torch.arange(count, device=self.device)
        return self.tokens.gather(1, (self._first_column + places).clamp_max(self.end - 1))

    def column(self, values: Sequence[int]) -> Tensor:
        """Numbers of the host's as ``[N, 1]`` on the device."""
        return torch.tensor(values, dtype=torch.long).to(self.device, non_blocking=True)[:, None]

    def append_best(self, scores: Tensor, best: Tensor) -> None:
        """Add the token with each row's largest score, ``[B, V]``, and put that score in `best`."""
        step, new = self.end - self.start, self.tokens[:, self.end]
        torch.max(scores, -1, out=(best, new))
        if self.fixed is not None:
            torch.where(self.fixed[:, step] < 0, new, self.fixed[:, step], out=new)
        if self.ended is not None:
            new.masked_fill_(self.ended, self._filler)
            best.masked_fill_(self.ended, 0)
            self.ended |= self._ends_row(new, step)
        self.end += 1

    def rows(self) -> list[Tensor]:
        """Each row's whole text."""
        spans = zip(self.tokens, self.padding, self.true_lengths(), strict=True)
        return [row[padding : padding + length].clone() for row, padding, length in spans]

    def result(self) -> Tensor:
        """``[B, T + max_new]``: each row's prompt and new tokens, padded on the right."""
        places = torch.arange(self._prompt_width + self.max_new, device=self.device)
        columns = self.start - self.column(self._prompt_lengths) + places
        found = self.tokens.gather(1, columns.clamp_max(self.end - 1))
        return found.masked_fill_(columns >= self.end, self._filler)

    def check_tokens(self, name: str, tokens: Tensor) -> None:
        outside = tokens[(tokens < 0) | (tokens >= self.vocab_size)]
        if outside.numel():
            raise ValueError(
                f"generate: {name} must hold tokens in [0, {self.vocab_size}), "
                f"got {int(outside[0])}"
            )

    def _ends_row(self, new: Tensor, steps: int | slice) -> Tensor:
        ends = (new[..., None] == self._ends).any(-1)
        return ends if self.fixed is None else ends & (self.fixed[:, steps] < 0)


def context_length(length: int, window: int) -> int:
    """How many of `length` tokens a model sees if it drops half of a full `window` at a time."""
    return length if length <= window else window - (window - length) % max(window // 2, 1)


def _checked_lengths(
    idx: Tensor, prompt_lengths: Tensor | Sequence[int] | None, earlier: Sequence[Tensor] | None
) -> list[int]:
    check, least = Arguments("generate"), 1 if earlier is None else 0
    check.tensor("idx", idx, "B T", dtypes=INTEGERS)
    check.at_least(least, "T")
    batch, width = idx.shape
    if earlier is not None and len(earlier) != batch:
        raise ValueError(
            f"generate: cache holds a batch of {len(earlier)} rows, but idx has {batch}"
        )
    if prompt_lengths is None:
        return [width] * batch
    lengths = torch.as_tensor(prompt_lengths).tolist()
    if (
        not isinstance(lengths, list)
        or len(lengths) != batch
        or not all(type(length) is int and least <= length <= width for length in lengths)
    ):
        raise ValueError(
            f"generate: prompt_lengths must be {batch} integers from {least} to {width}, "
            f"got {lengths}"
        )
    return lengths


def _checked_end_tokens(end_token: EndTokens, vocab_size: int) -> list[int]:
    given = end_token.tolist() if hasattr(end_token, "tolist") else end_token  # type: ignore[union-attr]
    if given is None:
        return []
    several = given if isinstance(given, (list, tuple)) else [given]
    ends = [whole_number("generate", "end_token", token, least=None) for token in several]
    if not all(0 <= token < vocab_size for token in ends):
        raise ValueError(f"generate: end_token must be in [0, {vocab_size}), got {given}")
    return ends
