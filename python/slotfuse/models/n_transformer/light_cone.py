"""Light-cone attention scores."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slotfuse.models.n_transformer.geometry import batched_geodesic_sq
from slotfuse.ops.arguments import FLOATS, INTEGERS, Arguments


class LCAParams(nn.Module):
    """The weights of the light cone's penalties. Only their magnitudes count."""

    def __init__(
        self,
        beta: float = 0.7,
        gamma: float = 0.3,
        lambda_time: float = 0.2,
        lambda_dir: float = 0.3,
        tau: int = 64,
    ) -> None:
        super().__init__()
        self.beta = nn.Parameter(torch.full((), float(beta)))
        self.gamma = nn.Parameter(torch.full((), float(gamma)))
        self.lambda_time = nn.Parameter(torch.full((), float(lambda_time)))
        self.lambda_dir = nn.Parameter(torch.full((), float(lambda_dir)))
        self.tau = tau


class LCAWrapper(nn.Module):
    """Attention scores less distances in the field, in time and in direction.

    ::

        score_ij = q_i . k_j / sqrt(D) - beta geodesic_sq(F[i mod J], F[j mod J])
                   - gamma (lambda_time |p_i - p_j| / tau + lambda_dir (1 - cos(mean k, u_dir)))
    """

    def __init__(self, params: LCAParams) -> None:
        super().__init__()
        self.params = params

    def forward(
        self,
        Q: Tensor,
        K: Tensor,
        F_t: Tensor,
        g_t: Tensor,
        positions: Tensor | None = None,
        u_dir: Tensor | None = None,
    ) -> Tensor:
        """Scores ``[B, H, T, T]`` in float32 or wider, for any T.

        Args:
            Q, K: ``[B, H, T, D]``.
            F_t, g_t: the field ``[B, J, k]`` and its metric ``[B, k, k]``.
            positions: ``[T]`` or ``[B, T]``, by default 0 to T - 1.
            u_dir: ``[B, D]``. Without it the cosine counts as 0.
        """
        check = Arguments("LCAWrapper")
        check.tensor("Q", Q, "B H T D")
        check.tensor("K", K, "B H T D")
        check.tensor("F_t", F_t, "B J k")
        check.tensor("g_t", g_t, "B k k")
        check.optional("positions", positions, "T", "B T", dtypes=INTEGERS + FLOATS)
        check.optional("u_dir", u_dir, "B D")
        params = self.params

        order = torch.arange(check["T"], device=Q.device)
        nodes = F_t[:, order % check["J"]]
        geodesic = batched_geodesic_sq(nodes, nodes, g_t)
        wide = geodesic.dtype

        positions = order if positions is None else positions
        elapsed = (positions[..., :, None] - positions[..., None, :]).abs().to(wide)
        beta, gamma, lambda_time, lambda_dir = (
            weight.abs().to(wide)
            for weight in (params.beta, params.gamma, params.lambda_time, params.lambda_dir)
        )
        pair_cost = beta * geodesic + gamma * lambda_time / max(1, params.tau) * elapsed

        head_cost = gamma * lambda_dir
        if u_dir is not None:
            heading = F.normalize(K.mean(2, dtype=wide), dim=-1)
            cosine = (heading * F.normalize(u_dir.to(wide), dim=-1)[:, None]).sum(-1)
            head_cost = head_cost * (1 - cosine).clamp_min(0)[:, :, None, None]
        return (Q @ K.mT) * check["D"] ** -0.5 - pair_cost[:, None] - head_cost
