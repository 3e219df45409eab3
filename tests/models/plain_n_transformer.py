"""The N-Transformer from its equations, with the original's names, so that `patch` has something to
work on where the original is not at hand. It has what the logits need, and no losses."""

import torch
import torch.nn.functional as F
from torch import nn

from slotfuse.models import n_transformer as ours
from slotfuse.models.n_transformer import DummyDecoderOnlyLM, NTCfg, PFLosses  # noqa: F401


def laplacian(A):
    scale = (A.sum(-1) + 1e-8).rsqrt()
    return torch.eye(A.shape[-1], dtype=A.dtype) - scale[:, :, None] * A * scale[:, None]


def cosines(field):
    directions = F.normalize(field, dim=-1)
    return directions @ directions.mT


class PFAdapterOut(nn.Module):
    def __init__(self, d, J, k):
        super().__init__()
        self.J, self.k, self.proj = J, k, nn.Linear(d, J * k)

    def forward(self, h_t):
        return self.proj(h_t).reshape(len(h_t), self.J, self.k)


class PFFieldCore(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.cfg, self.mw_scale = cfg, nn.Parameter(torch.ones(()))
        self.register_buffer("zero", torch.zeros(()))

    def forward(self, F_t, h_t, g_t, A, F_tilde):
        pull = 2 * self.cfg.lambda_out * (F_tilde - F_t)
        moved = F_t + pull + self.cfg.alpha * laplacian(A) @ F_t
        return moved + self.cfg.noise_eps * torch.randn_like(moved), {}


class PFIntegrationMeter(nn.Module):
    def __init__(self, threshold):
        super().__init__()
        self.kappa_thresh = threshold
        self.score = nn.Sequential(nn.Linear(4, 64), nn.GELU(), nn.Linear(64, 1))

    @staticmethod
    def synchrony(F_t, A):
        return (cosines(F_t) * A).sum((1, 2)) / A.sum((1, 2))

    @staticmethod
    def connectivity(A):
        return (torch.linalg.eigvalsh(laplacian(A.float()))[:, 1] + 1e-3).reciprocal().sigmoid()

    def forward(self, F_t, A, V, a):
        measures = self.synchrony(F_t, A), self.connectivity(A)
        kappa = self.score(torch.stack([*measures, V, a], 1))[:, 0].sigmoid()
        return *measures, kappa, kappa.ge(self.kappa_thresh).float()


class NTransformerCoupler(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.cfg, self.adapter_out = cfg, PFAdapterOut(cfg.d, cfg.J, cfg.k)
        self.pf_core = PFFieldCore(ours.PFConfig(cfg.J, cfg.k, cfg.K, cfg.alpha, cfg.noise_eps))
        self.integrator = PFIntegrationMeter(cfg.kappa_thresh)
        spare = ours.NTransformerCoupler(cfg)
        for name in "ime", "introspect", "gate", "lca", "nti":
            self.add_module(name, spare.get_submodule(name))

    @torch.no_grad()
    def rebuild_graph(self, F_t):
        others = cosines(F_t).masked_fill(torch.eye(self.cfg.J, dtype=torch.bool), -2)
        chosen = F.one_hot(others.topk(self.cfg.K).indices, self.cfg.J).sum(2).bool()
        return (chosen | chosen.mT).to(F_t.dtype)

    def initial_state(self, batch_size, device=None):
        field = 0.02 * torch.randn(batch_size, self.cfg.J, self.cfg.k)
        return {"F": field, "A": self.rebuild_graph(field), "g": self.ime(field)}

    def step(self, state, h_t, z_base_t):
        field, _ = self.pf_core(state["F"], h_t, state["g"], state["A"], self.adapter_out(h_t))
        A, meter = self.rebuild_graph(field), self.integrator
        V, a, Gamma = self.introspect(field, h_t, meter.synchrony(field, A), meter.connectivity(A))
        state = {"F": field, "A": A, "g": self.ime(field), "V": V, "a": a, "Gamma": Gamma.detach()}
        return state, self.gate(z_base_t, Gamma), {}

    def segment_update(self, H_seg, Gamma_seg):
        return self.nti(H_seg, Gamma_seg)


class NTransformersModel(nn.Module):
    def __init__(self, lm, coupler, losses):
        super().__init__()
        self.lm, self.coupler, self.losses = lm, coupler, losses

    def forward(self, x):
        state, tau = self.coupler.initial_state(len(x)), self.coupler.cfg.nti_tau
        (hidden, base), logits, summaries = self.lm(x), [], []
        for h_t, z_t in zip(hidden.unbind(1), base.unbind(1), strict=True):
            state, gated, _ = self.coupler.step(state, h_t, z_t)
            logits.append(gated)
            summaries.append(state["Gamma"])
        if len(logits) >= tau:
            segment = hidden[:, -tau:], torch.stack(summaries[-tau:], 1)
            logits[-1] = logits[-1] + self.coupler.segment_update(*segment)
        return {"logits": torch.stack(logits, 1)}
