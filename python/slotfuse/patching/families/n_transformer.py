"""The classes of the N-Transformer."""

from typing import Any

import torch
from torch import Tensor, nn

from slotfuse.models import n_transformer as nt
from slotfuse.patching.kind import Calls, Kind, activations, inputs_for

_NODES, _CHANNELS = 9, 4
_TOKEN_BY_TOKEN = "the coupler takes the tokens one by one"


def _graph(batch: int = 2) -> Tensor:
    edges = (torch.rand(batch, _NODES, _NODES) < 0.6).triu(1)
    return (edges | edges.mT).float()


def _field(batch: int = 2) -> Tensor:
    return activations(batch, _NODES, _CHANNELS)


def _scores(batch: int = 2) -> tuple[Tensor, Tensor]:
    return torch.rand(batch, requires_grad=True), torch.rand(batch, requires_grad=True)


def _introspection(introspect: Any) -> Calls:
    inputs = inputs_for(introspect.aligner, 2, _NODES)
    return {"forward": (inputs[..., :1], inputs[:, 0, 1:], *_scores())}


def _gate(gate: Any) -> Calls:
    summary = inputs_for(gate.proj, 2)
    return {"forward": (activations(*gate.proj(summary).shape), summary)}


def _offset(nti: Any) -> Calls:
    inputs = inputs_for(nti.proj, 2, 3)
    return {"forward": (inputs[..., :1], inputs[..., 1:])}


def _light_cone(lca: Any) -> Calls:
    metric = torch.eye(_CHANNELS).expand(2, -1, -1)
    return {"forward": (activations(2, 3, 5, 6), activations(2, 3, 5, 6), _field(), metric)}


def _losses(losses: Any) -> Calls:
    pooled, pairs = activations(2, _CHANNELS), [(_field(), _field()) for _ in range(2)]
    return {
        "tv_loss": (_field().detach(), _graph()),  # the original's gradients are NaN
        "incoh_loss": (pooled, _field()),
        "forward": (pooled, _field(), _graph(), *_scores(), *torch.rand(2, 2), *pairs),
    }


def _coupler(coupler: Any) -> Calls:
    cfg = coupler.cfg
    field = activations(2, cfg.J, cfg.k)
    graph = nt.build_adjacency(nt.knn_indices(field, cfg.K), cfg.J)
    state = {"F": field, "A": graph, "g": activations(2, cfg.k, cfg.k)}
    return {
        "initial_state": (2,),
        "step": (state, activations(2, cfg.d), activations(2, cfg.vocab_size)),
        "segment_update": (activations(2, 3, cfg.d), activations(2, 3, cfg.r_gamma)),
    }


class _Table(nn.Module):
    """In place of the language model, which may be large and which stays as it is."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.hidden = nn.Parameter(activations(3, model.coupler.cfg.d))
        self.logits = nn.Parameter(activations(3, model.coupler.cfg.vocab_size))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.hidden[x], self.logits[x]


def _model(model: Any) -> Calls:
    # These are the stand-in's settings. Ours draws a sequence's noise at once, so other numbers.
    model.coupler.pf_core.cfg.noise_eps, model.coupler.cfg.nti_tau = 0.0, 2
    return {"forward": (torch.tensor([[0, 1, 2], [2, 0, 0]]),)}


def _repairs(**repairs: str) -> dict[str, str]:
    return {f"N-Transformer: {repair}": method for method, repair in repairs.items()}


KINDS = (
    Kind(
        nt.PFAdapterOut,
        parts="proj",
        settings="J k",
        cost=_TOKEN_BY_TOKEN,
        probe=lambda adapter: {"forward": (inputs_for(adapter.proj, 2),)},
        distinctive=False,
    ),
    Kind(
        nt.PFIntrinsicMetricEngine,
        parts="mlp",
        settings="k metric_eps",
        cost=_TOKEN_BY_TOKEN,
        probe=lambda ime: {"forward": (activations(2, _NODES, ime.k),)},
        distinctive=False,
    ),
    Kind(
        nt.PFFieldCore,
        parts="mw_scale",
        settings="cfg zero",
        cost="the coupler takes the tokens one by one, on dense graphs",
        probe=lambda core: {
            "total_variation": (_field(), _graph()),
            "omega_mexican_hat": (_field(),),
            "forward": (_field(), None, None, _graph(), _field()),
        },
    ),
    Kind(
        nt.PFIntrospection,
        parts="aligner val_head sna_head gamma_head",
        cost=_TOKEN_BY_TOKEN,
        probe=_introspection,
    ),
    Kind(
        nt.PFIntegrationMeter,
        parts="score",
        settings="kappa_thresh",
        cost=f"connectivity takes a dense eigensolver, and {_TOKEN_BY_TOKEN}",
        # One sample, since the original averages synchrony over the batch.
        probe=lambda meter: {"forward": (_field(1), _graph(1), *_scores(1))},
        repairs=_repairs(
            synchrony="synchrony is per sample, so samples no longer affect each other"
        ),
    ),
    Kind(
        nt.LogitGate,
        parts="proj",
        cost=_TOKEN_BY_TOKEN,
        probe=_gate,
        distinctive=False,
    ),
    Kind(
        nt.NTIController,
        parts="proj",
        settings="tau offset_scale",
        cost="it runs as it is written, which costs next to nothing",
        probe=_offset,
        distinctive=False,
    ),
    Kind(
        nt.LCAWrapper,
        parts="params",
        cost="it runs as it is written, and is not repaired",
        probe=_light_cone,
        distinctive=False,
        broken=("forward",),
        repairs=_repairs(forward="LCAWrapper gives scores instead of raising"),
    ),
    Kind(
        nt.PFLosses,
        settings="lambda_coh lambda_gauge lambda_val lambda_self lambda_meta",
        cost="it works on all pairs of nodes, and not on the edges alone",
        probe=_losses,
        broken=("forward",),
        repairs=_repairs(
            tv_loss="tv_loss has finite gradients",
            forward="the losses leave out pathdev_loss, which raised",
        ),
    ),
    Kind(
        nt.NTransformerCoupler,
        parts="adapter_out ime pf_core introspect integrator gate lca nti",
        settings="cfg",
        cost="it takes the tokens one by one, on dense graphs",
        probe=_coupler,
        repairs=_repairs(
            rebuild_graph="neighbours are ranked in float32, and a node is never its own",
            step="it runs at J = 2, and after .double() or .bfloat16()",
        ),
    ),
    Kind(
        nt.NTransformersModel,
        parts="lm coupler losses",
        cost="it hands its coupler the tokens one by one",
        probe=_model,
        stubs={"lm": _Table},
        repairs=_repairs(forward="passing labels gives a loss instead of raising"),
    ),
)
