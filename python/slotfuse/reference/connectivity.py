"""Reference for `algebraic_connectivity`."""

import torch
from torch import Tensor

from slotfuse.precision import without_autocast
from slotfuse.reference.graph import by_graphs, identity, unit_rows, unpack
from slotfuse.reference.laplacian import normalized_laplacian

_SQUARINGS = 23


def algebraic_connectivity(bits: Tensor, degrees: Tensor) -> Tensor:
    nodes = bits.shape[1]
    # Off the CPU, eigvalsh waits for the device and solves one matrix at a time.
    solve = by_eigenvalues if bits.is_cpu else by_squaring
    with without_autocast(bits):
        lambda2 = by_graphs(lambda graphs: solve(bits[graphs], degrees[graphs]), bits, nodes**2)
    return lambda2.clamp_min(0)


def by_eigenvalues(bits: Tensor, degrees: Tensor) -> Tensor:
    laplacian = normalized_laplacian(unpack(bits, bits.shape[1], torch.float64))
    return torch.linalg.eigvalsh(laplacian)[:, 1].float()


def by_squaring(bits: Tensor, degrees: Tensor) -> Tensor:
    """The mean of the other eigenvalues, weighted by ``(3 - eigenvalue) ^ (2 ^ _SQUARINGS)``.

    It exceeds the least of them by under ``3 log(J) / 2 ^ _SQUARINGS``, however they are spaced.
    """
    nodes = bits.shape[1]
    laplacian = normalized_laplacian(unpack(bits, nodes, torch.float32))
    null = unit_rows(degrees.float().sqrt())
    power = (
        3 * (identity(nodes, bits.device).float() - null[:, :, None] * null[:, None]) - laplacian
    )
    for _ in range(_SQUARINGS):
        power = power @ power.mT
        power = power / power.diagonal(dim1=1, dim2=2).sum(-1)[:, None, None]
    return (power * laplacian).sum((1, 2))
