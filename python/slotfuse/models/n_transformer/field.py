"""The field: what drives it, how it moves, and the metric that it induces."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slotfuse.models.n_transformer.config import PFConfig
from slotfuse.models.n_transformer.geometry import (
    Adjacency,
    check_field,
    edge_mean,
    mean_edge_length,
    sym_spd_from_cholesky,
)
from slotfuse.ops.laplacian import normalized_laplacian
from slotfuse.precision import wide_dtype
from slotfuse.reference.graph import exact_matmul, unit_rows

_SPREAD_SAMPLE = 128
_PREFERRED_SPREAD = 0.8


def perceptron(*widths: int) -> nn.Sequential:
    """Linear layers through `widths`, with a GELU between each two."""
    layers = nn.Sequential(nn.Linear(widths[0], widths[1]))
    for inner, outer in pairwise(widths[1:]):
        layers.extend([nn.GELU(), nn.Linear(inner, outer)])
    return layers


class PFAdapterOut(nn.Module):
    """Hidden states ``[B, d]`` to the pattern ``[B, J, k]`` that the field is pulled towards."""

    def __init__(self, d: int, J: int, k: int) -> None:
        super().__init__()
        self.J = J
        self.k = k
        self.proj = nn.Linear(d, J * k)

    def forward(self, h_t: Tensor) -> Tensor:
        return self.proj(h_t).unflatten(-1, (self.J, self.k))


class PFIntrinsicMetricEngine(nn.Module):
    """A field ``[B, J, k]`` to a positive definite metric ``[B, k, k]``."""

    def __init__(self, k: int, hidden: int = 128, metric_eps: float = 1e-4) -> None:
        super().__init__()
        self.k = k
        self.metric_eps = metric_eps
        self.mlp = perceptron(2 * k, hidden, hidden, k * k)
        for layer in self.mlp:
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)

    def forward(self, F_t: Tensor) -> Tensor:
        deviation, mean = torch.std_mean(F_t, dim=1)
        moments = torch.cat([mean, deviation.clamp_min(1e-6)], -1)
        # The field stays float32 beside narrower weights. Quantized weights take float32 too.
        weight = getattr(self.mlp[0], "weight", None)
        if isinstance(weight, Tensor) and weight.is_floating_point():
            moments = moments.to(weight.dtype)
        entries = self.mlp(moments)
        entries = entries.to(wide_dtype(entries)).unflatten(-1, (self.k, self.k))
        diagonal = F.softplus(entries.diagonal(dim1=1, dim2=2)) + 1e-3
        factor = entries.tril().diagonal_scatter(diagonal, dim1=1, dim2=2)
        return sym_spd_from_cholesky(factor, self.metric_eps)


class PFFieldCore(nn.Module):
    """One update of the field, in float32 or wider.

    ::

        F' = F + alpha L F - 2 lambda_out (F - F_tilde) + noise
    """

    def __init__(self, cfg: PFConfig) -> None:
        super().__init__()
        self.cfg = cfg
        self.mw_scale = nn.Parameter(torch.ones(()))
        self.register_buffer("zero", torch.zeros(()))  # unused, but part of the authors' state dict

    def total_variation(self, F_t: Tensor, A: Adjacency) -> Tensor:
        """The mean length of an edge, averaged over the batch."""
        check_field("PFFieldCore.total_variation", F_t, A)
        return mean_edge_length(F_t, A).mean()

    def omega_mexican_hat(self, F_t: Tensor) -> Tensor:
        """How far the spread of the nodes' directions is from 0.8, on at most 128 random nodes."""
        if F_t.shape[1] > _SPREAD_SAMPLE:
            lots = torch.rand(F_t.shape[1], device=F_t.device)
            F_t = F_t[:, lots.topk(_SPREAD_SAMPLE).indices]
        # The mean cosine over all pairs is the squared length of the mean direction.
        mean_cosine = unit_rows(F_t).mean(1).square().sum(-1)
        return self.mw_scale.abs() * (2 - _PREFERRED_SPREAD - 2 * mean_cosine).square().mean()

    def forward(
        self, F_t: Tensor, h_t: Tensor, g_t: Tensor, A: Tensor, F_tilde: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The next field, and ``tv`` and ``omega`` of `F_t`. `h_t` and `g_t` play no part."""
        check_field("PFFieldCore", F_t, A)
        field = F_t.to(wide_dtype(F_t, F_tilde))
        with torch.no_grad():
            stats = {"tv": _logged_variation(field, A), "omega": self.omega_mexican_hat(field)}
        return carried(self.cfg, field, A) + drive(self.cfg, F_tilde), stats


def retention(cfg: PFConfig) -> float:
    """The factor with which a node's own value enters its next one."""
    return 1 - 2 * cfg.lambda_out


def carried(cfg: PFConfig, field: Tensor, adjacency: Tensor) -> Tensor:
    """The part of the update that depends on the field: ``retention F + alpha L F``."""
    laplacian = normalized_laplacian(adjacency.to(field.dtype))
    return retention(cfg) * field + cfg.alpha * exact_matmul(laplacian, field)


def drive(cfg: PFConfig, pattern: Tensor) -> Tensor:
    """The rest of the update: ``2 lambda_out F_tilde + noise``."""
    pull = 2 * cfg.lambda_out * pattern.to(wide_dtype(pattern))
    return pull.add(torch.randn_like(pull), alpha=cfg.noise_eps) if cfg.noise_eps else pull


def _logged_variation(field: Tensor, adjacency: Tensor) -> Tensor:
    """`total_variation` through one matrix product, which is quick and has no usable gradient."""
    centred = field - field.mean(1, keepdim=True)
    products = exact_matmul(centred, centred.mT)
    half = products.diagonal(dim1=1, dim2=2)[:, None] - products
    return edge_mean((half + half.mT).clamp_min(0).sqrt(), adjacency).mean()
