"""Running several batches one after another, with the loss and gradients of one large batch.

A model's loss divides by counts, such as the number of targets. Given the sums of those counts over
all the batches as ``totals=``, it divides by those, and so returns this batch's share.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from slotfuse.nn.terms import Counts, checked_totals

Batch = dict[str, Any]
"""The keyword arguments of one call of a model."""


class Accumulates(nn.Module):
    """A model whose ``forward`` takes ``totals=`` and ``return_terms=``."""

    def _loss_counts(self, *args: Any, **kwargs: Any) -> Counts | None:
        """The counts of ``forward`` with these arguments, or None if it takes a pass to know."""
        raise NotImplementedError

    def _with_draws(self, batches: list[Batch], group: "dist.ProcessGroup | None") -> list[Batch]:
        """`batches`, with whatever is random and decides their counts drawn as for one batch."""
        return batches


def as_one_batch(
    model: nn.Module,
    batches: Iterable[Mapping[str, Any]],
    *,
    group: "dist.ProcessGroup | None" = None,
) -> list[Batch]:
    """`batches`, with the further arguments that make their losses add up to that of all together.

    Args:
        model: One of slotfuse's language models, or a wrapper around one that passes arguments on.
        batches: For each batch, the keyword arguments with which `model` returns its loss.
        group: The processes whose batches count too. Each of them must make this call.

    CDM V3 takes a pass without gradients over each batch, to see which slots win. So call this in
    the mode and under the autocast in which the batches will run.
    """
    inner = next((part for part in model.modules() if isinstance(part, Accumulates)), None)
    if inner is None:
        raise TypeError(
            "as_one_batch: model must be a language model of slotfuse.models, or a patched one, "
            f"got {type(model).__name__}"
        )
    parts = [_arguments(batch) for batch in batches]
    if not parts:
        raise ValueError("as_one_batch: batches must hold at least one batch, got none")
    parts = inner._with_draws(parts, group)
    with _leaving_no_trace(next(model.parameters()).device):
        counts = [_count(model, inner, part) for part in parts]
    counts = [checked_totals("as_one_batch", each, counts[0]) for each in counts]
    totals = {name: torch.stack([each[name] for each in counts]).sum(0) for name in counts[0]}
    if group is not None:
        for total in totals.values():
            dist.all_reduce(total, group=group)
    return [part | {"totals": totals} for part in parts]


def _arguments(batch: Mapping[str, Any]) -> Batch:
    if not isinstance(batch, Mapping):
        raise TypeError(
            "as_one_batch: each of batches must be a dict of the model's keyword arguments, "
            f"got {type(batch).__name__}"
        )
    return {name: x for name, x in batch.items() if name != "totals"}


def _count(model: nn.Module, inner: Accumulates, batch: Batch) -> Counts:
    arguments = {name: x for name, x in batch.items() if name != "return_terms"}
    # A subclass's forward may take other arguments, or change which targets are scored.
    is_ours = getattr(type(inner).forward, "__module__", "").startswith("slotfuse.")
    counts = inner._loss_counts(**arguments) if is_ours else None
    return counts or model(**arguments, return_terms=True).counts


@contextmanager
def _leaving_no_trace(device: torch.device) -> Iterator[None]:
    """Passes after which the same passes with gradients draw the same dropout."""
    devices = [] if device.type == "cpu" else [device]
    with torch.no_grad(), torch.random.fork_rng(devices, device_type=device.type):
        try:
            yield
        finally:
            torch.clear_autocast_cache()  # its copies of the weights would pass on no gradient
