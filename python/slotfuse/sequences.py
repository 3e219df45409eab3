"""How the tokens of a scan are cut into sequences and chunks."""

from typing import NamedTuple

from torch import Tensor


class Sequences(NamedTuple):
    """Every count follows from shapes alone, so no offset is read on the host.

    Packed sequence n starts at chunk ``cu_seqlens[n] // chunk + n``. That leaves room for all the
    earlier ones, at the price of a spare chunk here and there.
    """

    batch: int
    length: int
    cu_seqlens: Tensor | None
    chunk: int

    @property
    def total(self) -> int:
        """N, the number of sequences."""
        return self.batch if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1

    @property
    def chunks(self) -> int:
        if self.cu_seqlens is None:
            return self.batch * ((self.length + self.chunk - 1) // self.chunk)
        return self.length // self.chunk + self.total

    @property
    def boundaries(self) -> int:
        """One before each chunk, and one after each sequence."""
        return self.chunks + self.total
