"""The classes of the N-Transformer that are slow or have defects."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from slotfuse.models import n_transformer as nt
from slotfuse.patching.kind import Call, Kind, activations, call, input_width
from slotfuse.patching.probe import CPU

_NODES = 9
_CHANNELS = 4
# Two nodes may be so nearly equally close to a third that rounding picks the neighbour.
_GRAPH_ATTEMPTS = 4


def _graph(batch: int) -> Tensor:
    edges = (torch.rand(batch, _NODES, _NODES) < 0.6).triu(1)
    return (edges | edges.mT).float()


def _field(batch: int = 2) -> Tensor:
    return activations(batch, _NODES, _CHANNELS)


def _scores(batch: int) -> Tensor:
    return torch.rand(batch, requires_grad=True)


def _metric_engine(ime: Any) -> Iterator[Call]:
    yield call("forward", activations(2, _NODES, ime.k))


def _field_core(core: Any) -> Iterator[Call]:
    yield call("total_variation", _field(), _graph(2))
    yield call("omega_mexican_hat", _field())
    unused = activations(2, 3), activations(2, _CHANNELS, _CHANNELS)
    yield call("forward", _field(), *unused, _graph(2), _field())


def _introspection(introspect: Any) -> Iterator[Call]:
    hidden = activations(2, input_width(introspect.aligner[0]) - 1)
    yield call("forward", activations(2, _NODES, 1), hidden, _scores(2), _scores(2))


def _meter(meter: Any) -> Iterator[Call]:
    # One sample, since the original averages synchrony over the batch.
    yield call("synchrony", _field(1), _graph(1))
    yield call("connectivity", _graph(2))
    yield call("forward", _field(1), _graph(1), _scores(1), _scores(1))


def _light_cone(lca: Any) -> Iterator[Call]:
    metric = torch.eye(_CHANNELS).expand(2, -1, -1)
    inputs = activations(2, 3, 5, 6), activations(2, 3, 5, 6), _field(), metric
    yield Call("forward", inputs, {"u_dir": activations(2, 6)}, raises_in_original=True)


def _losses(losses: Any) -> Iterator[Call]:
    yield Call("tv_loss", (_field(), _graph(2)), gradients=False)  # the original's are NaN
    yield call("incoh_loss", activations(2, _CHANNELS), _field())
    scores = _scores(2), _scores(2), _scores(2).detach(), _scores(2).detach()
    pairs = (_field(), _field()), (_field(), _field())
    inputs = activations(2, _CHANNELS), _field(), _graph(2), *scores, *pairs
    yield Call("forward", inputs, raises_in_original=True)


def _coupler(coupler: Any) -> Iterator[Call]:
    cfg = coupler.cfg
    field = activations(2, cfg.J, cfg.k)
    graph = nt.build_adjacency(nt.knn_indices(field, cfg.K), cfg.J)
    state = {"F": field, "A": graph, "g": activations(2, cfg.k, cfg.k)}
    token = activations(2, cfg.d), activations(2, cfg.vocab_size)
    yield Call("rebuild_graph", (field,), gradients=False)
    yield call("initial_state", 2, CPU)
    yield call("step", state, *token)
    heads = activations(2, 2, 5, 6), activations(2, 2, 5, 6)
    yield Call("step", (state, *token, *heads), gradients=False, raises_in_original=True)


class _Table(nn.Module):
    """In place of the language model, which may be large and which stays as it is."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        cfg = model.coupler.cfg
        self.hidden = nn.Parameter(activations(3, cfg.d))
        self.logits = nn.Parameter(activations(3, cfg.vocab_size))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.hidden[x], self.logits[x]


def _model(model: Any) -> Iterator[Call]:
    cfg = model.coupler.cfg
    # These are the stand-in's settings. Ours draws a sequence's noise at once, so other numbers.
    model.coupler.pf_core.cfg.noise_eps = 0.0
    cfg.nti_tau = 2
    x = torch.tensor([[0, 1, 2], [2, 0, 0]])
    yield call("forward", x)
    if cfg.d != cfg.k:  # otherwise the original's mismatch of widths would go unnoticed
        yield Call("forward", (x, x), gradients=False, raises_in_original=True)


def _repairs(*repairs: str) -> tuple[str, ...]:
    return tuple(f"N-Transformer: {repair}" for repair in repairs)


KINDS = (
    Kind(nt.PFIntrinsicMetricEngine, "mlp k metric_eps", _metric_engine, standalone=False),
    Kind(nt.PFFieldCore, "cfg mw_scale zero", _field_core, config=nt.PFConfig),
    Kind(nt.PFIntrospection, "aligner val_head sna_head gamma_head", _introspection),
    Kind(
        nt.PFIntegrationMeter,
        "score kappa_thresh",
        _meter,
        repairs=_repairs("synchrony is per sample, so samples no longer affect each other"),
    ),
    Kind(
        nt.LCAWrapper,
        "params",
        _light_cone,
        standalone=False,
        repairs=_repairs("LCAWrapper gives scores instead of raising"),
    ),
    Kind(
        nt.PFLosses,
        "lambda_coh lambda_gauge lambda_val lambda_self lambda_meta",
        _losses,
        repairs=_repairs(
            "tv_loss has finite gradients", "the losses leave out pathdev_loss, which raised"
        ),
    ),
    Kind(
        nt.NTransformerCoupler,
        "cfg adapter_out ime pf_core introspect integrator gate lca nti",
        _coupler,
        config=nt.NTCfg,
        attempts=_GRAPH_ATTEMPTS,
        repairs=_repairs(
            "neighbours are ranked in float32, and a node is never its own",
            "it runs at J = 2, and after .double() or .bfloat16()",
        ),
    ),
    Kind(
        nt.NTransformersModel,
        "lm coupler losses",
        _model,
        requires=("coupler",),
        stubs={"lm": _Table},
        attempts=_GRAPH_ATTEMPTS,
        repairs=_repairs("passing labels gives a loss instead of raising"),
    ),
)
