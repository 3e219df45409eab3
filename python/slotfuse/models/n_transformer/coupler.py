"""The coupler, which runs the field beside a language model and biases its logits."""

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from slotfuse.models.n_transformer.config import NTCfg, PFConfig, check_config
from slotfuse.models.n_transformer.field import (
    PFAdapterOut,
    PFFieldCore,
    PFIntrinsicMetricEngine,
    carried,
    drive,
    retention,
)
from slotfuse.models.n_transformer.geometry import Adjacency
from slotfuse.models.n_transformer.heads import (
    LogitGate,
    NTIController,
    PFIntegrationMeter,
    PFIntrospection,
)
from slotfuse.models.n_transformer.light_cone import LCAParams, LCAWrapper
from slotfuse.nn.fusion import is_plain_inside, is_watched, runs_as
from slotfuse.ops.arguments import INTEGERS, Arguments
from slotfuse.ops.field import evolve_field
from slotfuse.ops.graph import Graph
from slotfuse.ops.knn import knn_graph
from slotfuse.precision import wide_dtype

State = dict[str, Tensor]
"""``F [B, J, k]``, ``A [B, J, J]`` and ``g [B, k, k]``. After a token it also has, detached,
``Gamma [B, r_gamma]`` and ``V``, ``a``, ``kappa`` and ``broadcast``, each ``[B]``."""

_INITIAL_STD = 0.02


class CoupledSequence(NamedTuple):
    """What `NTransformerCoupler.step` would have given over a sequence."""

    state: State  # after the last token
    logits: Tensor  # [B, T, V]
    Gamma: Tensor  # [B, T, r_gamma], detached as in the state
    edges: Adjacency  # state["A"], as a Graph where it is known to be one


class _Reading(NamedTuple):
    """What the heads read from N fields. `Gamma` is ``[N, r_gamma]`` and the rest ``[N]``."""

    syn: Tensor
    conn: Tensor
    V: Tensor
    a: Tensor
    Gamma: Tensor


class NTransformerCoupler(nn.Module):
    """Takes one token through `step`, or a whole sequence through `forward`."""

    # `forward` bypasses these methods and the core, and calls the other parts once for all tokens.
    fused_methods = ("step", "rebuild_graph")
    fused_parts: ClassVar = {
        "adapter_out": PFAdapterOut,
        "ime": PFIntrinsicMetricEngine,
        "pf_core": PFFieldCore,
        "introspect": PFIntrospection,
        "integrator": PFIntegrationMeter,
        "gate": LogitGate,
    }

    def __init__(self, cfg: NTCfg) -> None:
        super().__init__()
        check_config(cfg)
        self.cfg = cfg
        self.adapter_out = PFAdapterOut(cfg.d, cfg.J, cfg.k)
        self.ime = PFIntrinsicMetricEngine(cfg.k)
        self.pf_core = PFFieldCore(PFConfig(cfg.J, cfg.k, cfg.K, cfg.alpha, cfg.noise_eps))
        self.introspect = PFIntrospection(cfg.d, cfg.k, cfg.r_gamma)
        self.integrator = PFIntegrationMeter(cfg.J, cfg.kappa_thresh)
        self.gate = LogitGate(cfg.vocab_size, cfg.r_gamma)
        self.lca = LCAWrapper(LCAParams(tau=cfg.nti_tau))
        self.nti = NTIController(cfg.d, cfg.vocab_size, cfg.r_gamma, cfg.offset_scale, cfg.nti_tau)

    def initial_state(self, batch_size: int, device: torch.device | None = None) -> State:
        """A small random field, in float32 or wider, with its graph and metric."""
        weight = next(self.parameters(), None)
        if weight is None:  # a replica made by DataParallel holds its weights as plain attributes
            weight = self.pf_core.mw_scale
        shape = (batch_size, self.cfg.J, self.cfg.k)
        noise = torch.randn(shape, device=device or weight.device, dtype=wide_dtype(weight))
        field = _INITIAL_STD * noise
        return {"F": field, "A": self.rebuild_graph(field), "g": self.ime(field)}

    def rebuild_graph(self, F_t: Tensor) -> Tensor:
        """The dense adjacency of the field's `knn_graph`."""
        return knn_graph(F_t, self.cfg.K).adjacency(wide_dtype(F_t))

    def step(
        self,
        state: State,
        h_t: Tensor,
        z_base_t: Tensor,
        Q: Tensor | None = None,
        K: Tensor | None = None,
        positions: Tensor | None = None,
        u_dir: Tensor | None = None,
    ) -> tuple[State, Tensor, dict[str, Tensor]]:
        """Advance the field by a token. Returns the new state, the logits and scalar logs.

        Args:
            state: from `initial_state` or an earlier call. ``state["A"]`` may hold any weights.
            h_t, z_base_t: the language model's hidden state ``[B, d]`` and logits ``[B, V]``.
            Q, K, positions, u_dir: as in `LCAWrapper`. With `Q` and `K`, the logs also have the
                range of the light-cone scores.
        """
        check = _check_state("NTransformerCoupler.step", self.cfg, state)
        check.tensor("h_t", h_t, "B d")
        check.tensor("z_base_t", z_base_t, "B V")

        field, logs = self.pf_core(state["F"], h_t, state["g"], state["A"], self.adapter_out(h_t))
        edges = knn_graph(field, self.cfg.K) if _takes_graphs(self) else self.rebuild_graph(field)
        reading = self._read(field, edges, h_t)
        state = self._conclude(field, edges, reading)

        logged = {"syn": reading.syn, "conn": reading.conn}
        logged |= {name: state[name] for name in ("V", "a", "kappa")}
        logs = logs | _means(logged)
        if Q is not None and K is not None:
            with torch.no_grad():
                scores = self.lca(Q, K, field, state["g"], positions=positions, u_dir=u_dir)
            logs["lca_min"], logs["lca_max"] = scores.aminmax()
        return state, self.gate(z_base_t, reading.Gamma), logs

    def forward(
        self, state: State, hidden: Tensor, logits: Tensor, lengths: Tensor | None = None
    ) -> CoupledSequence:
        """`step` over `hidden` ``[B, T, d]`` and `logits` ``[B, T, V]``, without its logs.

        Only the field runs token by token; everything else runs once on all B * T fields.

        Args:
            lengths: ``[B]``, from 1 to T, if the rows are padded on the right. The state that is
                returned is then each row's after that many tokens.
        """
        check = _check_state("NTransformerCoupler", self.cfg, state)
        check.tensor("hidden", hidden, "B T d")
        check.tensor("logits", logits, "B T V")
        check.optional("lengths", lengths, "B", dtypes=INTEGERS)
        check.at_least(1, "T")
        if not is_plain_inside(self, NTransformerCoupler) or any(map(is_watched, self.children())):
            return step_through(self, state, hidden, logits, lengths)

        batch, length, cfg = check["B"], check["T"], self.pf_core.cfg
        tokens = hidden.transpose(0, 1).flatten(0, 1)  # time first, as the recurrence takes it
        drives = drive(cfg, self.adapter_out(tokens)).unflatten(0, (length, batch))
        before = carried(cfg, state["F"].to(drives.dtype), state["A"])
        fields, graphs = evolve_field(before, drives, retention(cfg), cfg.alpha, self.cfg.K)
        fields = fields.flatten(0, 1)
        reading = self._read(fields, graphs, tokens)
        Gamma = reading.Gamma.unflatten(0, (length, batch)).transpose(0, 1)
        # Not a view: the model adds its offset in place, and autograd would copy a view's gradient.
        gated = self.gate(logits, Gamma)

        last_token = length - 1 if lengths is None else lengths - 1
        last = last_token * batch + torch.arange(batch, device=hidden.device)
        field, bits, degrees, *measures = (
            x.index_select(0, last) for x in (fields, graphs.bits, graphs.degrees, *reading)
        )
        graph = Graph(bits, degrees)
        state = self._conclude(field, graph, _Reading(*measures))
        return CoupledSequence(state, gated, Gamma.detach(), graph)

    def segment_update(
        self,
        H_seg: Tensor,
        Gamma_seg: Tensor,
        attn_entropy: Tensor | None = None,
        path_dev: Tensor | None = None,
    ) -> Tensor:
        """The offset ``[B, V]`` to later logits, from ``[B, tau, d]`` and ``[B, tau, r_gamma]``."""
        return self.nti(H_seg, Gamma_seg, attn_entropy, path_dev)

    def _read(self, field: Tensor, edges: Adjacency, hidden: Tensor) -> _Reading:
        syn, conn = self.integrator.synchrony(field, edges), self.integrator.connectivity(edges)
        return _Reading(syn, conn, *self.introspect(field, hidden, syn, conn))

    def _conclude(self, field: Tensor, edges: Adjacency, reading: _Reading) -> State:
        adjacency = edges.adjacency(field.dtype) if isinstance(edges, Graph) else edges
        syn, conn, V, a, Gamma = (x.detach() for x in reading)
        known = {"measured": (syn, conn)} if runs_as(self.integrator, PFIntegrationMeter) else {}
        with torch.no_grad():
            _, _, kappa, broadcast = self.integrator(field, adjacency, V, a, **known)
        readings = {"V": V, "a": a, "Gamma": Gamma, "kappa": kappa, "broadcast": broadcast}
        return {"F": field, "A": adjacency, "g": self.ime(field), **readings}


def couple(
    coupler: NTransformerCoupler, state: State, hidden: Tensor, logits: Tensor, lengths: Tensor
) -> CoupledSequence:
    """Call `coupler`, or step through it if it is the authors' class, which has only `step`."""
    if isinstance(coupler, NTransformerCoupler):
        return coupler(state, hidden, logits, lengths)
    return step_through(coupler, state, hidden, logits, lengths)


def step_through(
    coupler: NTransformerCoupler,
    state: State,
    hidden: Tensor,
    logits: Tensor,
    lengths: Tensor | None = None,
) -> CoupledSequence:
    """What calling the coupler gives, by one `step` for each token, as in the original."""
    gated, summaries, kept = [], [], state
    for t, (h_t, z_base_t) in enumerate(zip(hidden.unbind(1), logits.unbind(1), strict=True)):
        state, z_t, _ = coupler.step(state, h_t, z_base_t)
        gated.append(z_t)
        summaries.append(state["Gamma"])
        kept = state if lengths is None or t == 0 else where_rows(t < lengths, state, kept)
    return CoupledSequence(kept, torch.stack(gated, 1), torch.stack(summaries, 1), kept["A"])


def where_rows(rows: Tensor, state: State, otherwise: State) -> State:
    """`state` in the `rows` that are true, and `otherwise` in the rest."""
    return {
        name: x.where(rows.view(-1, *[1] * (x.dim() - 1)), otherwise[name])
        for name, x in state.items()
    }


def _means(readings: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each one's mean over the batch. A stack of mixed dtypes would take a launch for each."""
    means: dict[str, Tensor] = {}
    wide = wide_dtype(*readings.values())
    for dtype in dict.fromkeys(x.dtype for x in readings.values()):
        alike = {name: x.detach() for name, x in readings.items() if x.dtype == dtype}
        stacked = torch.stack(list(alike.values()))
        means |= dict(zip(alike, stacked.mean(1, dtype=wide).unbind(), strict=True))
    return means


def _takes_graphs(coupler: NTransformerCoupler) -> bool:
    """Whether only our code makes and measures the graph. Other code expects a dense matrix."""
    return runs_as(coupler, NTransformerCoupler, "rebuild_graph") and all(
        runs_as(coupler.integrator, PFIntegrationMeter, name)
        for name in PFIntegrationMeter.fused_methods
    )


def _check_state(op: str, cfg: NTCfg, state: State) -> Arguments:
    missing = [name for name in ("F", "A", "g") if name not in state]
    if missing:
        raise ValueError(f"{op}: state must have F, A and g, as initial_state gives; no {missing}")
    check = Arguments(op)
    check.sizes |= {"J": cfg.J, "k": cfg.k, "d": cfg.d}
    check.tensor('state["F"]', state["F"], "B J k")
    check.tensor('state["A"]', state["A"], "B J J", "1 J J")
    return check
