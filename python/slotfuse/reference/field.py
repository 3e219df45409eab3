"""Reference for `evolve_field`."""

import torch
from torch import Tensor

from slotfuse.reference.knn import knn_graph
from slotfuse.reference.laplacian import laplacian_apply
from slotfuse.torch_internals import always_recomputed


@always_recomputed
def evolve_field(
    carried: Tensor, drives: Tensor, retention: float, alpha: float, k: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The fields, and the bits and degrees of their graphs, each stacked along time."""
    first, *later = drives.unbind()
    fields = [first + carried]
    graphs = [knn_graph(fields[0].detach(), k)]
    for drive in later:
        fields.append(_pass_on(drive, *graphs[-1], fields[-1], retention, alpha))
        graphs.append(knn_graph(fields[-1].detach(), k))
    bits, degrees = zip(*graphs, strict=True)
    return torch.stack(fields), torch.stack(bits), torch.stack(degrees)


def evolve_field_backward(
    d_fields: Tensor, bits: Tensor, degrees: Tensor, retention: float, alpha: float
) -> Tensor:
    """The gradient of the drives. L is symmetric, so this is the same recurrence run backwards."""
    d_drives = [d_fields[-1]]
    for t in reversed(range(len(d_fields) - 1)):
        d_drives.append(_pass_on(d_fields[t], bits[t], degrees[t], d_drives[-1], retention, alpha))
    return torch.stack(d_drives[::-1])


def _pass_on(
    source: Tensor, bits: Tensor, degrees: Tensor, x: Tensor, retention: float, alpha: float
) -> Tensor:
    return source.add(x, alpha=retention).add_(laplacian_apply(bits, degrees, x), alpha=alpha)
