"""The case of `evolve_field`. A case has the batch first, so time and batch are swapped here."""

import torch
from torch import Tensor

import slotfuse
from slotfuse.testing.case import Case, Inputs, exact_in_every_dtype, randn
from slotfuse.testing.graph import joined, laplacian, near_ties, nearest

RETENTION, ALPHA = -0.8, 0.3


def passed_on(field: Tensor, edges: Tensor) -> Tensor:
    return RETENTION * field + ALPHA * laplacian(edges.double()) @ field


def definition(carried: Tensor, drives: Tensor, k: int) -> tuple[Tensor, Tensor]:
    fields, graphs = [], []
    for drive in drives.unbind(1):
        fields.append(drive + carried)
        graphs.append(joined(nearest(fields[-1].detach(), k)))
        carried = passed_on(fields[-1], graphs[-1])
    return torch.stack(fields, 1), torch.stack(graphs, 1).long()


def evolve(carried: Tensor, drives: Tensor, k: int) -> tuple[Tensor, Tensor]:
    fields, graphs = slotfuse.evolve_field(carried, drives.transpose(0, 1), RETENTION, ALPHA, k)
    edges = graphs.adjacency(torch.bool).long().unflatten(0, fields.shape[:2])
    return fields.transpose(0, 1), edges.transpose(0, 1)


def make(B: int = 2, T: int = 3, J: int = 37, F: int = 5, k: int = 4, ties: bool = False) -> Inputs:
    """Unless `ties` are allowed, no field has neighbours that rounding could rank otherwise."""
    first, drives = exact_in_every_dtype(randn(B, J, F)), exact_in_every_dtype(randn(B, T, J, F))
    carried = first
    for drive in () if ties else drives.unbind(1):
        while (unsure := near_ties(drive + carried, k, margin=2e-6)).any():
            drive[unsure] = exact_in_every_dtype(randn(int(unsure.sum()), F))
        carried = passed_on(drive + carried, joined(nearest(drive + carried, k)))
    return {"carried": first, "drives": drives, "k": k}


EVOLVE_FIELD = Case(
    name="evolve_field",
    op=evolve,
    definition=definition,
    make=make,
    activations=("drives",),
    batched=("carried", "drives"),
    tiny={"T": 3, "J": 6, "F": 4, "k": 2},
    awkward=({"T": 1}, {"J": 2, "k": 1}, {"B": 1, "T": 2, "J": 65, "F": 33, "k": 33}),
    tiles=({"T": 4, "J": 256, "F": 16, "k": 16},),
    toolkit="extension",
)
CASES = [EVOLVE_FIELD]
