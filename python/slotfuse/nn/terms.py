"""What every model returns for ``return_terms=True``, and what its means divide by."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

Counts = dict[str, Tensor]
"""The whole numbers that a batch's loss divides by. Those of several batches add up."""


class LossTerms(NamedTuple):
    """A batch's training loss, with the terms whose sum it is.

    Attributes:
        loss: What the model returns without ``return_terms``.
        terms: The differentiable scalars by name, each already multiplied by its coefficient.
            Every model has ``"cross_entropy"``, the mean over the next-token targets.
        counts: This batch's `Counts`. Every model has ``"targets"``.
    """

    loss: Tensor
    terms: dict[str, Tensor]
    counts: Counts

    @property
    def n_targets(self) -> Tensor:
        """How many next-token targets were scored."""
        return self.counts["targets"]


def checked_totals(owner: str, totals: Mapping[str, Any], counts: Counts) -> Counts:
    """`totals` as tensors beside `counts`, whose names and shapes they must have."""
    if totals.keys() != counts.keys():
        raise ValueError(f"{owner}: totals must have the keys {list(counts)}, got {list(totals)}")
    checked = {name: torch.as_tensor(totals[name], device=x.device) for name, x in counts.items()}
    for name, count in counts.items():
        if checked[name].shape != count.shape:
            raise ValueError(
                f"{owner}: totals[{name!r}] must have shape {list(count.shape)}, "
                f"got {list(checked[name].shape)}"
            )
    return checked


def share_of(mean: Tensor, count: Tensor, total: Tensor) -> Tensor:
    """What a `mean` over `count` things adds to the mean over all `total` of them."""
    return mean * count / total.clamp_min(1)
