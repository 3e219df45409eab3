"""Reference for `algebraic_connectivity`.

``D^-1/2 (D - A) D^-1/2`` has the eigenvalue 0 once for each component, lone nodes too. Padding gets
the eigenvalue 3, which is above all others.
"""

import math

import torch
from torch import Tensor

from slotfuse.backend import can_read
from slotfuse.precision import without_autocast
from slotfuse.reference.graph import by_graphs, exact_matmul, identity, part, unit_rows, unpack
from slotfuse.reference.laplacian import normalized_laplacian
from slotfuse.torch_internals import always_recomputed

_SQUARINGS = 23
_ROUNDING_OF_ZERO = 1e-13  # in a float64 eigenvalue
_TOLERANCE = 5e-6
_PADDING = 3
_WORTH_THREADS = 512  # nodes
_FEW_NODES = 160  # up to here, all the eigenvalues cost less than the calls that Lanczos makes


@always_recomputed
def algebraic_connectivity(bits: Tensor, degrees: Tensor, mask: Tensor | None = None) -> Tensor:
    nodes = bits.shape[1]
    if nodes == 1:
        return degrees.new_zeros(degrees.shape[:1], dtype=torch.float32)
    # Off the CPU, eigvalsh waits for the device and solves one matrix at a time.
    solve = by_estimate if can_read(bits) else by_eigenvalues if bits.is_cpu else by_squaring

    def tile(graphs: slice) -> Tensor:
        real = None if mask is None else mask[graphs]
        return solve(part(bits, graphs), part(degrees, graphs), real)

    with without_autocast(bits):
        lambda2 = by_graphs(tile, bits, nodes**2)
    return lambda2 if mask is None else lambda2.where(mask.sum(-1) >= 2, 0)


def _matrix(bits: Tensor, degrees: Tensor, mask: Tensor | None) -> Tensor:
    """In float32, LAPACK can be off by 2e-5 or give NaN where many nodes have the same edges."""
    scale = degrees.clamp_min(1).double().rsqrt_().unsqueeze(2)
    matrix = unpack(bits, bits.shape[1], scale.dtype).mul_(scale).mul_(-scale.mT)
    diagonal = degrees.sign() if mask is None else degrees.sign().where(mask, _PADDING)
    matrix.diagonal(dim1=1, dim2=2).copy_(diagonal)
    return matrix


def by_eigenvalues(bits: Tensor, degrees: Tensor, mask: Tensor | None) -> Tensor:
    lambda2 = torch.linalg.eigvalsh(_matrix(bits, degrees, mask), "U").select(1, 1)
    return torch.threshold(lambda2, _ROUNDING_OF_ZERO, 0).float()


def by_estimate(bits: Tensor, degrees: Tensor, mask: Tensor | None) -> Tensor:
    """A quick method, and then `by_eigenvalues` for the graphs where that leaves a doubt."""
    if bits.shape[1] <= _FEW_NODES or len(bits) == 0:
        return by_eigenvalues(bits, degrees, mask)
    lambda2 = _proven_estimate(_matrix(bits, degrees, mask), degrees)
    doubtful = lambda2 <= 2 * _TOLERANCE
    if doubtful.any():
        real = degrees >= 0 if mask is None else mask
        lambda2[doubtful] = 0
        doubtful[doubtful.clone()] = ~_falls_apart(bits[doubtful], real[doubtful])
        lambda2[doubtful] = by_eigenvalues(bits[doubtful], degrees[doubtful], real[doubtful])
    return lambda2


def _proven_estimate(matrix: Tensor, degrees: Tensor) -> Tensor:
    """The second eigenvalue, or 0 where it is not proven to the tolerance. Overwrites `matrix`.

    Once the first has been moved to the top, Lanczos bounds the least eigenvalue from above. If the
    matrix less a slightly smaller number has a Cholesky factor, that number bounds it from below.
    """
    null = unit_rows(degrees.double().sqrt())
    matrix.addcmul_(null[:, :, None], null[:, None], value=2)
    estimate = _least_ritz_value(matrix, _quick_steps(matrix.shape[1]))
    matrix.diagonal(dim1=1, dim2=2).sub_(estimate[:, None] - _TOLERANCE)
    return estimate.where(torch.linalg.cholesky_ex(matrix.mT).info == 0, 0).float()


def _quick_steps(nodes: int) -> int:
    """Enough for most neighbour graphs, and far less work than all the eigenvalues."""
    return 7 * nodes.bit_length()


def _least_ritz_value(matrix: Tensor, steps: int) -> Tensor:
    batch, nodes, _ = matrix.shape
    generator = torch.Generator().manual_seed(0)
    start = torch.randn(nodes, generator=generator, dtype=matrix.dtype, device=matrix.device)
    vector = (start / start.norm()).expand(batch, 1, nodes)
    previous, beta = vector, matrix.new_zeros(())
    alphas, betas = [], []
    # A product with one vector gets one thread, so a lone matrix is cut into a batch of strips.
    strips = math.gcd(nodes, 8) if batch == 1 and nodes >= _WORTH_THREADS else 1
    stacked = matrix.view(batch * strips, -1, nodes)
    for _ in range(steps):
        residual = torch.bmm(vector.reshape(batch * strips, 1, -1), stacked)
        residual = residual.sum(0, keepdim=True) if strips > 1 else residual
        residual.addcmul_(previous, beta, value=-1)
        alpha = (residual * vector).sum(-1, keepdim=True)
        residual.addcmul_(vector, alpha, value=-1)
        beta = torch.linalg.vector_norm(residual, dim=-1, keepdim=True).clamp_min_(1e-30)
        previous, vector = vector, residual.div_(beta)
        alphas.append(alpha)
        betas.append(beta)
    diagonal, below = torch.cat(alphas, 1)[..., 0], torch.cat(betas[:-1], 1)[..., 0]
    return torch.linalg.eigvalsh(diagonal.diag_embed() + below.diag_embed(-1))[:, 0]


def _falls_apart(bits: Tensor, real: Tensor) -> Tensor:
    """Whether a short flood from the first real node stops before it has reached all others."""
    adjacency = unpack(bits, bits.shape[1], torch.float32)
    reached = (real & (real.cumsum(-1) == 1)).float()[:, None]
    for _ in range(_quick_steps(bits.shape[1])):
        before, reached = reached, torch.baddbmm(reached, reached, adjacency).sign()
        if torch.equal(before, reached):
            break
    return (before == reached).all((1, 2)) & (reached[:, 0] < real).any(-1)


def by_squaring(bits: Tensor, degrees: Tensor, mask: Tensor | None) -> Tensor:
    """The mean of the other eigenvalues, weighted by ``(3 - eigenvalue) ^ (2 ^ _SQUARINGS)``.

    It exceeds the least of them by under ``3 log(J) / 2 ^ _SQUARINGS``, however they are spaced.
    """
    nodes, real = bits.shape[1], degrees >= 0 if mask is None else mask
    adjacency = unpack(bits, nodes, torch.float32)
    diagonal = (identity(nodes, bits.device) & real[:, None]).float()
    laplacian = normalized_laplacian(adjacency) * real[:, None]
    null = unit_rows(degrees.float().sqrt())
    power = 3 * (diagonal - null[:, :, None] * null[:, None]) - laplacian
    for _ in range(_SQUARINGS):
        power = exact_matmul(power, power.mT)
        power = power / power.diagonal(dim1=1, dim2=2).sum(-1)[:, None, None]
    lambda2 = (power * laplacian).sum((1, 2)).clamp_min(0)
    return lambda2.where(_is_connected(adjacency + diagonal, real), 0)


def _is_connected(reaches: Tensor, real: Tensor) -> Tensor:
    """Each squaring doubles the length of the walks. Only zero or not counts, so it may round."""
    # A count that depends on J would fix the sizes of a compiled graph.
    doublings = _SQUARINGS if torch.compiler.is_compiling() else reaches.shape[1].bit_length()
    for _ in range(doublings):
        reaches = (reaches @ reaches).clamp_max(1)
    return reaches.count_nonzero(-1).amax(-1) == real.sum(-1).clamp_min(2)
