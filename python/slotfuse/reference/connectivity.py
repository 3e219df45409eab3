"""Reference for `algebraic_connectivity`."""

import torch
from torch import Tensor

from slotfuse.reference.graph import by_graphs, exact_matmul, identity, unit_rows, unpack
from slotfuse.reference.laplacian import normalized_laplacian

_SQUARINGS = 23
_ROUNDING_OF_ZERO = 1e-13  # in a float64 eigenvalue


def algebraic_connectivity(bits: Tensor, degrees: Tensor) -> Tensor:
    # Off the CPU, eigvalsh waits for the device and solves one matrix at a time.
    solve = by_eigenvalues if bits.is_cpu else by_squaring
    return by_graphs(lambda graphs: solve(bits[graphs], degrees[graphs]), bits, bits.shape[1] ** 2)


def by_eigenvalues(bits: Tensor, degrees: Tensor) -> Tensor:
    """``D^-1/2 (D - A) D^-1/2`` has the eigenvalue 0 once for each component, lone nodes too."""
    scale = degrees.double().clamp_min(1).rsqrt()
    laplacian = degrees.double().diag_embed() - unpack(bits, bits.shape[1], torch.float64)
    lambda2 = torch.linalg.eigvalsh(scale[:, :, None] * laplacian * scale[:, None])[:, 1]
    return lambda2.where(lambda2 > _ROUNDING_OF_ZERO, 0).float()


def by_squaring(bits: Tensor, degrees: Tensor) -> Tensor:
    """The mean of the other eigenvalues, weighted by ``(3 - eigenvalue) ^ (2 ^ _SQUARINGS)``.

    It exceeds the least of them by under ``3 log(J) / 2 ^ _SQUARINGS``, however they are spaced.
    """
    nodes = bits.shape[1]
    adjacency, diagonal = unpack(bits, nodes, torch.float32), identity(nodes, bits.device).float()
    laplacian = normalized_laplacian(adjacency)
    null = unit_rows(degrees.float().sqrt())
    power = 3 * (diagonal - null[:, :, None] * null[:, None]) - laplacian
    for _ in range(_SQUARINGS):
        power = exact_matmul(power, power.mT)
        power = power / power.diagonal(dim1=1, dim2=2).sum(-1)[:, None, None]
    lambda2 = (power * laplacian).sum((1, 2)).clamp_min(0)
    return lambda2.where(_is_connected(adjacency + diagonal), 0)


def _is_connected(reaches: Tensor) -> Tensor:
    """Each squaring doubles the length of the walks. Only zero or not counts, so it may round."""
    # A count that depends on J would fix the sizes of a compiled graph.
    doublings = _SQUARINGS if torch.compiler.is_compiling() else reaches.shape[1].bit_length()
    for _ in range(doublings):
        reaches = (reaches @ reaches).clamp_max(1)
    return reaches[:, 0].all(-1)
