"""The ops of Conveyer and of the N-Transformer. A graph is a dense adjacency matrix."""

import torch
import torch.nn.functional as F

EPS = 1e-6


def rms_norm(x, weight):
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + EPS).rsqrt() * weight).to(x.dtype)


def rotate(x, cos, sin):
    """`x` is ``[B, H, T, D]``, and the tables are ``[T, D / 2]``."""
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


def belt_shift(e, m, shift_prob, expand, e_spawn, m_spawn, front_slots):
    moves = shift_prob[:, front_slots:, None]

    def planning(x, spawn):
        behind = torch.cat([x[:, front_slots + 1 :], spawn[:, None]], 1)
        return moves * behind + (1 - moves) * x[:, front_slots:]

    entering = moves[:, 0] * m[:, front_slots] + (1 - moves[:, 0]) * expand
    return (
        torch.cat([e[:, 1 : front_slots + 1], planning(e, e_spawn)], 1),
        torch.cat([m[:, 1:front_slots], entering[:, None], planning(m, m_spawn)], 1),
    )


def shifted_copies(tick):
    """What the original also moves along with the belt, though nothing computes with it."""
    fills = (tick.probs, 1 / tick.probs.shape[-1]), (tick.logits, 0), (tick.gate, 1)
    return [torch.cat([x[:, 1:], torch.full_like(x[:, :1], fill)], 1) for x, fill in fills]


def cosines(x):
    unit = F.normalize(x, dim=-1)
    return unit @ unit.mT


def _identity(like):
    return torch.eye(like.shape[1], device=like.device)


@torch.no_grad()
def knn(features, k):
    return (cosines(features) - 3 * _identity(features)).topk(k).indices


@torch.no_grad()
def euclidean_knn(features, k):
    """`cdist` goes through a matrix product, so this is accurate only near the origin."""
    return torch.cdist(features, features).topk(k + 1, largest=False).indices[..., 1:]


def knn_adjacency(features, k):
    batch, nodes, _ = features.shape
    chosen = features.new_zeros(batch, nodes, nodes).scatter_(-1, knn(features, k), 1.0)
    return torch.maximum(chosen, chosen.mT)


def laplacian(adjacency):
    scale = (adjacency.sum(-1, keepdim=True) + 1e-8).rsqrt()
    return _identity(adjacency) - scale * adjacency * scale.mT


def _mean_over_edges(values, adjacency):
    return (values * adjacency).sum((1, 2)) / adjacency.sum((1, 2)).clamp_min(1)


def total_variation(adjacency, x):
    return _mean_over_edges((x[:, :, None] - x[:, None]).norm(dim=-1), adjacency)


def synchrony(adjacency, x):
    return _mean_over_edges(cosines(x), adjacency)


def algebraic_connectivity(adjacency):
    return torch.linalg.eigvalsh(laplacian(adjacency))[:, 1]
