"""The N-Transformer's `step` over the weights of a coupler without noise.

Each quantity is computed once, where the original solves for the connectivity twice. Of the logs,
only the total variation is kept.
"""

import torch
from torch import nn

from bench.plain import ops


class PlainCoupler(nn.Module):
    """Of `coupler` it calls only the heads, which are small networks of PyTorch's own layers."""

    def __init__(self, coupler):
        super().__init__()
        self.coupler = coupler

    def step(self, state, hidden, logits):
        coupler, cfg, field = self.coupler, self.coupler.cfg, state["F"]
        logs = {"tv": ops.total_variation(state["A"], field).mean()}
        pull = 2 * (coupler.adapter_out(hidden) - field)
        field = field + cfg.alpha * ops.laplacian(state["A"]) @ field + pull
        adjacency = ops.knn_adjacency(field, cfg.K)
        syn = ops.synchrony(adjacency, field)
        conn = (1 / (ops.algebraic_connectivity(adjacency) + 1e-3)).sigmoid()
        V, a, Gamma = coupler.introspect(field, hidden, syn, conn)
        kappa = coupler.integrator.score(torch.stack([syn, conn, V, a], -1)).sigmoid()
        state = {"F": field, "A": adjacency, "g": coupler.ime(field), "kappa": kappa}
        return state, coupler.gate(logits, Gamma), logs
