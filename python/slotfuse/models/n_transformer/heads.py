"""What is read from the field: its summary, its integration, and the offsets to the logits."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slotfuse.models.n_transformer.field import perceptron
from slotfuse.models.n_transformer.geometry import (
    Adjacency,
    check_field,
    edge_mean,
    safe_eigvalsh,
)
from slotfuse.ops.connectivity import algebraic_connectivity
from slotfuse.ops.edge_metrics import synchrony
from slotfuse.ops.graph import Graph
from slotfuse.ops.laplacian import normalized_laplacian
from slotfuse.precision import wide_dtype
from slotfuse.reference.graph import exact_matmul, unit_rows


class PFIntrospection(nn.Module):
    """Valence ``V [B]``, anchor ``a [B]`` and the summary ``Gamma [B, r_gamma]``."""

    def __init__(self, d: int, k: int, r_gamma: int = 32) -> None:
        super().__init__()
        self.aligner = perceptron(d + k, 128, 64).append(nn.GELU())
        self.val_head = nn.Linear(64, 1)
        self.sna_head = nn.Linear(64, 1)
        self.gamma_head = perceptron(64 + 2, 64, r_gamma)

    def forward(
        self, F_t: Tensor, h_t: Tensor, syn: Tensor, conn: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        aligned = self.aligner(torch.cat([h_t, F_t.mean(1).to(h_t.dtype)], -1))
        metrics = [x[..., None].to(aligned.dtype) for x in (syn, conn)]
        return (
            self.val_head(aligned).squeeze(-1).sigmoid(),
            self.sna_head(aligned).squeeze(-1).sigmoid(),
            self.gamma_head(torch.cat([aligned, *metrics], -1)),
        )


class PFIntegrationMeter(nn.Module):
    """Synchrony, connectivity, the score ``kappa`` and whether it reaches the threshold."""

    fused_methods = ("synchrony", "connectivity")

    def __init__(self, J: int, kappa_thresh: float = 0.6) -> None:
        super().__init__()
        self.kappa_thresh = kappa_thresh
        self.score = perceptron(4, 64, 1)

    @staticmethod
    def synchrony(F_t: Tensor, A: Adjacency, eps: float = 1e-8) -> Tensor:
        """The mean cosine over each sample's edges, ``[B]``."""
        check_field("PFIntegrationMeter.synchrony", F_t, A)
        if isinstance(A, Graph):
            return synchrony(A, F_t)
        unit = unit_rows(F_t.to(wide_dtype(F_t)), eps)
        return edge_mean(exact_matmul(unit, unit.mT), A)

    @staticmethod
    def connectivity(A: Adjacency) -> Tensor:
        """``sigmoid(1 / (lambda2 + 0.001))``, ``[B]``. Only a `Graph` avoids the dense solver."""
        if isinstance(A, Graph):
            lambda2 = algebraic_connectivity(A)
        else:
            has_edges = A.sum(-1) > 0  # an isolated node disconnects the graph
            lambda2 = safe_eigvalsh(normalized_laplacian(A), 2)[:, 1].where(has_edges.all(-1), 0)
        return (lambda2 + 1e-3).reciprocal().sigmoid()

    def forward(
        self,
        F_t: Tensor,
        A: Adjacency,
        V: Tensor,
        a: Tensor,
        *,
        measured: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """``syn, conn, kappa, broadcast``. `measured` gives the first two if they are known."""
        syn, conn = measured or (self.synchrony(F_t, A), self.connectivity(A))
        inputs = torch.stack([x.to(V.dtype) for x in (syn, conn, V, a)], -1)
        kappa = self.score(inputs).squeeze(-1).sigmoid()
        return syn, conn, kappa, (kappa >= self.kappa_thresh).float()


class LogitGate(nn.Module):
    """Adds a projection of the field's summary to the logits. It starts at zero."""

    def __init__(self, vocab_size: int, r_gamma: int) -> None:
        super().__init__()
        self.proj = nn.Linear(r_gamma, vocab_size, bias=False)
        nn.init.zeros_(self.proj.weight)

    def forward(self, z_base: Tensor, Gamma: Tensor) -> Tensor:
        if Gamma.dim() > 2:  # whatever stands in for `proj` gets rows, as it does from `step`
            bias = self.proj(Gamma.flatten(0, -2)).unflatten(0, Gamma.shape[:-1])
        else:
            bias = self.proj(Gamma)
        return z_base + over_vocabulary(bias, z_base)


class NTIController(nn.Module):
    """A segment's hidden states and summaries to one offset ``[B, vocab_size]`` to the logits.

    Like the gate it starts at zero, so that an untrained coupler leaves the logits as they are.
    """

    def __init__(
        self, d: int, vocab_size: int, r_gamma: int = 32, offset_scale: float = 0.5, tau: int = 64
    ) -> None:
        super().__init__()
        self.tau = tau
        self.offset_scale = offset_scale
        self.proj = perceptron(d + r_gamma, 128, vocab_size)
        for parameter in self.proj[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(
        self,
        H_seg: Tensor,
        Gamma_seg: Tensor,
        attn_entropy: Tensor | None = None,
        path_dev: Tensor | None = None,
    ) -> Tensor:
        """`attn_entropy` and `path_dev` play no part."""
        return self.offset_scale * self.proj(torch.cat([H_seg.mean(1), Gamma_seg.mean(1)], -1))


def over_vocabulary(bias: Tensor, logits: Tensor) -> Tensor:
    """`bias`, with zeros for the tokens that the language model has gained since it was wrapped."""
    gained = logits.shape[-1] - bias.shape[-1]
    if gained < 0:
        raise ValueError(
            f"NTransformerCoupler: the logits must have at least vocab_size = {bias.shape[-1]} "
            f"columns, got {logits.shape[-1]}"
        )
    return F.pad(bias, (0, gained)) if gained else bias
