"""The field: what drives it, how it moves, and the metric that it induces."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slotfuse.models.n_transformer.config import PFConfig
from slotfuse.models.n_transformer.geometry import (
    Adjacency,
    check_field,
    mean_edge_length,
    sym_spd_from_cholesky,
)
from slotfuse.nn.fusion import runs_as
from slotfuse.ops.field_logs import field_logs
from slotfuse.ops.laplacian import normalized_laplacian
from slotfuse.precision import wide_dtype
from slotfuse.reference.field_logs import SPREAD_SAMPLE, spread_penalty
from slotfuse.reference.graph import add_exact_matmul_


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
        factor = entries.tril(-1)
        factor.diagonal(dim1=1, dim2=2).add_(F.softplus(entries.diagonal(dim1=1, dim2=2)) + 1e-3)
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
        return spread_penalty(F_t, self.mw_scale, _lots(F_t)).mean()

    def forward(
        self, F_t: Tensor, h_t: Tensor, g_t: Tensor, A: Tensor, F_tilde: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The next field, and ``tv`` and ``omega`` of `F_t`. `h_t` and `g_t` play no part."""
        check_field("PFFieldCore", F_t, A)
        field = F_t.to(wide_dtype(F_t, F_tilde))
        with torch.no_grad():
            stats = _logs(self, field, A)
        cfg = self.cfg
        pulled = _with_noise(cfg, field.lerp(F_tilde.to(field.dtype), 2 * cfg.lambda_out))
        return _add_laplacian_(pulled, cfg, field, A), stats


def retention(cfg: PFConfig) -> float:
    """The factor with which a node's own value enters its next one."""
    return 1 - 2 * cfg.lambda_out


def carried(cfg: PFConfig, field: Tensor, adjacency: Tensor) -> Tensor:
    """The part of the update that depends on the field: ``retention F + alpha L F``."""
    return _add_laplacian_(retention(cfg) * field, cfg, field, adjacency)


def drive(cfg: PFConfig, pattern: Tensor) -> Tensor:
    """The rest of the update: ``2 lambda_out F_tilde + noise``."""
    return _with_noise(cfg, 2 * cfg.lambda_out * pattern.to(wide_dtype(pattern)))


def _with_noise(cfg: PFConfig, x: Tensor) -> Tensor:
    if not cfg.noise_eps:
        return x
    # Not `randn_like`: the compiler merges calls of it that have the same input into one draw.
    return x.add(torch.randn(x.shape, dtype=x.dtype, device=x.device), alpha=cfg.noise_eps)


def _add_laplacian_(total: Tensor, cfg: PFConfig, field: Tensor, adjacency: Tensor) -> Tensor:
    """``total += alpha L F``."""
    laplacian = normalized_laplacian(adjacency.to(field.dtype)).expand(field.shape[0], -1, -1)
    return add_exact_matmul_(total, laplacian, field, cfg.alpha)


def _lots(field: Tensor) -> Tensor | None:
    """A random number for each node, if there are more than `omega_mexican_hat` looks at."""
    nodes = field.shape[1]
    return torch.rand(nodes, device=field.device) if nodes > SPREAD_SAMPLE else None


def _logs(core: PFFieldCore, field: Tensor, adjacency: Tensor) -> dict[str, Tensor]:
    if all(runs_as(core, PFFieldCore, name) for name in ("total_variation", "omega_mexican_hat")):
        tv, omega = field_logs(field, adjacency, core.mw_scale, _lots(field)).mean(0).unbind()
        return {"tv": tv, "omega": omega}
    return {"tv": core.total_variation(field, adjacency), "omega": core.omega_mexican_hat(field)}
