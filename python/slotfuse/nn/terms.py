"""What every model returns for ``return_terms=True``."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor


class LossTerms(NamedTuple):
    """A batch's training loss, with the terms whose sum it is. All the tensors are scalars.

    Each term is a mean, but not all are means over the same things: a cross-entropy is over
    targets, and an auxiliary term may be over rows. So each has a count of its own, and over
    several batches a term is the mean of its values weighted by those counts. `share` does that.

    Attributes:
        loss: What the model returns without ``return_terms``.
        terms: The differentiable terms by name, each already multiplied by its coefficient. Every
            model has ``"cross_entropy"``, the mean over the next-token targets.
        counts: For each term, how many things it is the mean of. A term is 0 if its count is.
    """

    loss: Tensor
    terms: dict[str, Tensor]
    counts: dict[str, Tensor]

    @property
    def n_targets(self) -> Tensor:
        """How many next-token targets were scored."""
        return self.counts["cross_entropy"]

    def share(self, totals: Mapping[str, Tensor | int]) -> Tensor:
        """This batch's part of the loss of a larger batch, whose counts are `totals`.

        The shares of all the parts add up to the larger batch's loss, and so do their gradients.
        """
        if totals.keys() != self.terms.keys():
            raise ValueError(
                f"LossTerms.share: totals must have the keys {list(self.terms)}, got {list(totals)}"
            )
        first, *others = (
            term * self.counts[name] / (totals[name] + (totals[name] == 0))  # 0 / 0 counts as 0
            for name, term in self.terms.items()
        )
        return sum(others, first)
