"""The N-Transformer's helpers, modules and `step`, against the original and their definitions."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from n_transformer_samples import abridged, run_steps, state_of
from parity import assert_all_close, gradients, recorded
from replaying import ReplayedStep
from small_models import small_n_transformer
from with_pytorch import check_replays

from slotfuse import Graph
from slotfuse.cuda_graph import CapturedStep
from slotfuse.models import n_transformer as ours
from slotfuse.models.n_transformer import heads
from slotfuse.testing import assert_close


@pytest.fixture
def theirs(originals):
    import n_transformer

    return n_transformer


def step_inputs(coupler, batch=2):
    hidden = torch.randn(batch, small_n_transformer.sizes["d"]).to(coupler.pf_core.mw_scale)
    return (
        coupler.initial_state(batch),
        hidden,
        torch.randn(batch, small_n_transformer.sizes["vocab_size"]).to(hidden),
    )


def test_every_class_and_function_takes_the_originals_arguments(theirs):
    def arguments(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind != p.KEYWORD_ONLY]

    defined = {
        n: x for n, x in vars(theirs).items() if getattr(x, "__module__", "") == theirs.__name__
    }
    assert set(defined) <= set(ours.__all__)
    for name, original in defined.items():
        assert arguments(getattr(ours, name)) == arguments(original), name
        for method in set(vars(original)) - {"pathdev_loss"}:
            if method[0] != "_" and callable(getattr(original, method)):
                actual = arguments(getattr(getattr(ours, name), method))
                assert actual == arguments(getattr(original, method)), f"{name}.{method}"


def test_the_same_seed_gives_the_originals_weights_and_first_state(theirs):
    def built(package):
        torch.manual_seed(3)
        coupler = package.NTransformerCoupler(package.NTCfg(**small_n_transformer.sizes))
        return coupler.state_dict(), coupler.initial_state(2)

    (weights, state), (expected_weights, expected_state) = built(ours), built(theirs)
    assert list(weights) == list(expected_weights)
    zeros = {name: 0 * expected_weights[name] for name in ("nti.proj.2.weight", "nti.proj.2.bias")}
    assert_all_close(weights, expected_weights | zeros, 0)
    assert_all_close(state, expected_state)


def test_the_helpers_equal_the_originals(theirs):
    x, y, weights = torch.randn(2, 9, 4), torch.randn(2, 5, 4), torch.rand(2, 9, 9)
    for name, *arguments in [
        ("pairwise_cosine", x),
        ("pairwise_cosine", x, y, 2.0),
        ("knn_indices", x, 4),
        ("build_adjacency", torch.randint(9, (2, 9, 3)), 9),
        ("normalized_graph_laplacian", weights),
        ("normalized_graph_laplacian", weights, 0.5),
        ("sym_spd_from_cholesky", weights.tril(), 0.3),
        ("safe_eigvalsh", weights + weights.mT, 4),
    ]:
        assert_close(getattr(ours, name)(*arguments), getattr(theirs, name)(*arguments), 1e-5, name)


@pytest.mark.parametrize("weighted", [False, True])
def test_steps_equal_the_originals_sample_by_sample(theirs, device, weighted):
    model, original = small_n_transformer().to(device), small_n_transformer(theirs).to(device)
    tokens = small_n_transformer.tokens(3, 4, device=device)
    field = torch.randn(3, 12, 4, device=device)
    weights = (
        torch.rand(3, 12, 12, device=device) if weighted else model.coupler.rebuild_graph(field)
    )
    batched, _ = run_steps(model, tokens, field, weights)
    for row in slice(0, 1), slice(2, 3):
        results = []
        for each in model, original:
            leaves = {"F": field[row].requires_grad_(), "A": weights[row].requires_grad_()}
            seen, loss = run_steps(each, tokens[row], *leaves.values())
            results.append(seen | gradients(each, loss) | {n: x.grad for n, x in leaves.items()})
        assert_all_close(*results)
        for name in (name for name in batched if "log " not in name):
            assert_close(batched[name][row], results[1][name], name=name)


def test_steps_equal_the_recording(device, backend):
    recording, model = recorded("n_transformer"), small_n_transformer().to(device)
    inputs = recording["tokens"][:1, :2], recording["field"][:1], recording["weights"]
    steps, loss = run_steps(model, *(x.to(device) for x in inputs))
    assert_all_close(steps, recording["steps"])
    assert_all_close(abridged(gradients(model, loss)), recording["step_gradients"])


@pytest.mark.parametrize("kind", ["weighted", "dense", "graph"])
def test_the_measures_equal_the_originals(theirs, kind):
    model, original = small_n_transformer(), small_n_transformer(theirs)
    field, V, a = torch.randn(1, 12, 4), torch.rand(1), torch.rand(1)
    weights = torch.rand(1, 12, 12)
    dense = weights + weights.mT if kind == "weighted" else model.coupler.rebuild_graph(field)

    def measures(each, edges):
        integration = each.coupler.integrator(field, edges, V, a)
        variation = each.coupler.pf_core.total_variation(field, edges)
        return dict(enumerate([*integration, variation, each.losses.tv_loss(field, edges)]))

    edges = Graph.from_dense(dense.bool()) if kind == "graph" else dense
    assert_all_close(measures(model, edges), measures(original, dense), 1e-5)


def test_the_losses_equal_the_originals_without_its_placeholder(theirs, monkeypatch):
    monkeypatch.setattr(theirs.PFLosses, "pathdev_loss", staticmethod(lambda: 0))
    fields, scores = torch.randn(5, 3, 12, 4), torch.rand(4, 3)
    arguments = (
        torch.randn(3, 4),
        fields[0],
        torch.rand(3, 12, 12),
        *scores,
        fields[1:3],
        fields[3:],
    )
    for count in 5, 6, 7, 8, 9:
        actual, expected = (p.PFLosses(1, 2, 3, 4, 5)(*arguments[:count]) for p in (ours, theirs))
        assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize("compact", [False, True])
def test_the_variation_loss_has_right_gradients_and_none_between_coincident_nodes(compact):
    dense = 1 - torch.eye(4).double()[None]
    edges = Graph.from_dense(dense.bool()) if compact else dense
    field = torch.randn(1, 4, 3).double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: ours.PFLosses.tv_loss(x, edges), field)
    collapsed = torch.ones_like(field, requires_grad=True)
    assert not torch.autograd.grad(ours.PFLosses.tv_loss(collapsed, edges), collapsed)[0].any()


def test_geodesics_follow_their_definition_far_from_the_origin():
    x, y, g = 1000 + torch.randn(2, 5, 3), 1000 + torch.randn(2, 7, 3), torch.randn(2, 3, 3)
    apart = x.double()[:, :, None] - y.double()[:, None]
    expected = torch.einsum("bijk,bkl,bijl->bij", apart, g.double(), apart).clamp_min(0)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(ours.batched_geodesic_sq(x, y, g), expected, 1e-5)


@given(st.integers(1, 9), st.sampled_from([None, (), (2,)]), st.booleans())
def test_light_cone_scores_follow_their_definition(length, position_rows, directed):
    torch.manual_seed(length)
    lca = ours.LCAWrapper(ours.LCAParams(-0.5, 0.25, 2, -3, tau=5)).double()
    (Q, K), field = torch.randn(2, 2, 3, length, 6).double(), torch.randn(2, 4, 5).double()
    g, u = ours.sym_spd_from_cholesky(torch.randn(2, 5, 5).double()), torch.randn(2, 6).double()
    positions = None if position_rows is None else torch.randint(50, (*position_rows, length))
    scores = lca(Q, K, field, g, positions, u if directed else None)

    times = (torch.arange(length) if positions is None else positions).expand(2, -1).double()
    expected = Q @ K.mT / 6**0.5
    for b in range(2):
        turn = 1 - F.cosine_similarity(K[b].mean(1), u[b] * directed)
        for i in range(length):
            for j in range(length):
                apart, elapsed = (
                    field[b, i % 4] - field[b, j % 4],
                    (times[b, i] - times[b, j]).abs(),
                )
                expected[b, :, i, j] -= (
                    0.5 * apart @ g[b] @ apart + (2 * elapsed / 5 + 3 * turn) / 4
                )
    assert_close(scores, expected, 1e-9)


def test_step_logs_the_range_of_the_light_cone_and_builds_no_pairs_of_vectors():
    coupler, (Q, K) = small_n_transformer().coupler, torch.randn(2, 2, 3, 15, 6)
    inputs, results = step_inputs(coupler), []
    state, _, logs = coupler.step(*inputs, Q, K)
    recorder = ReplayedStep(
        lambda: results.append(coupler.lca(Q, K, state["F"], state["g"])), None, warmup=0
    )
    recorder()
    assert (logs["lca_min"], logs["lca_max"]) == results[0].aminmax()
    assert max(x.numel() for *_, x in recorder.recording) == results[0].numel()


def test_step_computes_connectivity_once(monkeypatch):
    graphs, solve = [], heads.algebraic_connectivity
    monkeypatch.setattr(heads, "algebraic_connectivity", lambda g: graphs.append(g) or solve(g))
    monkeypatch.delattr(heads, "safe_eigvalsh")
    coupler = small_n_transformer().coupler
    coupler.integrator.register_forward_hook(lambda module, inputs, out: (*out[:3], out[3] + 7))
    assert coupler.step(*step_inputs(coupler))[0]["broadcast"].min() >= 7
    assert len(graphs) == 1


def test_the_noise_has_its_size_and_large_fields_log_a_sample():
    quiet, noisy = (small_n_transformer(J=160, noise_eps=eps).coupler for eps in (0.0, 0.1))
    state, *rest = step_inputs(quiet)
    (first, _, logs), (second, _, _) = quiet.step(state, *rest), noisy.step(state, *rest)
    assert (second["F"] - first["F"]).std().item() == pytest.approx(0.1, rel=0.1)
    spread = 2 * (1 - ours.pairwise_cosine(state["F"])).mean((1, 2))
    assert_close(logs["omega"], quiet.pf_core.mw_scale.abs() * (spread - 0.8).square().mean(), 0.05)


def test_step_can_be_replayed():
    coupler = small_n_transformer(noise_eps=0.1, J=130).coupler
    state, hidden, logits = step_inputs(coupler)

    @torch.no_grad()
    def step():
        new_state, gated, logs = coupler.step(state, hidden, logits)
        return gated, *new_state.values(), *logs.values()

    check_replays(step, state["F"], state["A"], hidden)


def test_step_compiles_whole():
    coupler, (Q, K) = small_n_transformer().coupler, torch.randn(2, 2, 3, 15, 6)
    inputs = *step_inputs(coupler), Q, K
    with torch.no_grad():
        actual = torch.compile(coupler.step, fullgraph=True, backend="eager")(*inputs)
    expected = coupler.step(*inputs)
    assert_all_close(actual[0] | actual[2], expected[0] | expected[2])


def test_a_nan_in_one_sample_leaves_the_others_alone():
    coupler = small_n_transformer().coupler
    state, hidden, logits = step_inputs(coupler)
    expected = coupler.step(state, hidden, logits)[1]
    hidden[0, 0] = torch.nan
    assert torch.equal(coupler.step(state, hidden, logits)[1][1], expected[1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_two_nodes_work_in_any_dtype(dtype):
    coupler, Q = small_n_transformer(J=2, K=1).coupler.to(dtype), torch.randn(2, 1, 3, 4).to(dtype)
    state, gated, logs = coupler.step(*step_inputs(coupler), Q, Q)
    assert gated.dtype == dtype
    assert state["F"].dtype == state["A"].dtype == torch.promote_types(dtype, torch.float32)
    assert all(x.isfinite().all() for x in (gated, *state.values(), *logs.values()))
    assert_close(coupler.integrator.connectivity(state["A"]), torch.full((2,), 1 / 2.001).sigmoid())


def test_bad_arguments_are_refused():
    coupler = small_n_transformer().coupler
    state, hidden, logits = step_inputs(coupler)
    calls = {
        "K must be from 1 to J - 1 = 11, got 12": lambda: small_n_transformer(K=12),
        "nti_tau must be an int of at least 1": lambda: small_n_transformer(nti_tau=0),
        "k must be from 1 to J - 1": lambda: ours.knn_indices(state["F"], 12),
        "indices must have shape": lambda: ours.build_adjacency(
            small_n_transformer.tokens(2, 12, 3), 11
        ),
        "h_t must have shape": lambda: coupler.step(state, hidden[:1], logits),
        "at least vocab_size = 11 columns, got 10": lambda: coupler.step(
            state, hidden, logits[:, 1:]
        ),
        "state must have F, A and g": lambda: coupler.step({}, hidden, logits),
        r'state\["A"\] must have shape': lambda: coupler.step(
            state_of(coupler, state["F"], state["A"][:, 1:]), hidden, logits
        ),
        r"H_t must have shape \[B=2, k=4\]": lambda: ours.PFLosses.incoh_loss(hidden, state["F"]),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.gpu
def test_a_captured_step_equals_eager():
    coupler = small_n_transformer(J=256, k=16, K=16).coupler.cuda()

    @torch.no_grad()
    def step(field, adjacency, hidden, logits):
        state, gated, _ = coupler.step(state_of(coupler, field, adjacency), hidden, logits)
        return gated, *state.values()

    captured = CapturedStep(step, torch.device("cuda"), warmup=1)
    for _ in range(4):
        state, *rest = step_inputs(coupler)
        inputs = state["F"], state["A"], *rest
        assert_all_close(dict(enumerate(captured(*inputs))), dict(enumerate(step(*inputs))))


@pytest.mark.parametrize(
    ("method", "log"), [("total_variation", "tv"), ("omega_mexican_hat", "omega")]
)
def test_a_replaced_measure_is_the_one_that_is_logged(method, log):
    coupler = small_n_transformer().coupler
    inputs = step_inputs(coupler)
    expected = coupler.step(*inputs)[2] | {log: torch.tensor(7.0)}
    setattr(coupler.pf_core, method, lambda *_: torch.tensor(7.0))
    assert_all_close(coupler.step(*inputs)[2], expected)


@pytest.mark.parametrize("size", [0.0, 1e-12, 1e30])
def test_the_logged_spread_is_right_at_any_size(size, backend, device):
    core = small_n_transformer().coupler.pf_core.to(device)
    field, edges = size * torch.randn(2, 12, 4, device=device), torch.ones(1, 12, 12, device=device)
    cosines = ours.pairwise_cosine(field.double())
    expected = core.mw_scale.abs() * (1.2 - 2 * cosines.mean((1, 2))).square().mean()
    assert_close(core(field, None, None, edges, field)[1]["omega"], expected)


def test_a_step_with_noise_and_a_sample_reruns_bit_for_bit(backend, device):
    coupler, results = small_n_transformer(noise_eps=0.1, J=130).coupler.to(device), []
    inputs = step_inputs(coupler, batch=1)
    for _ in range(3):  # the third run is replayed from a plan
        torch.manual_seed(1)
        state, gated, logs = coupler.step(*inputs)
        results.append(state | {"logits": gated} | {f"log {name}": x for name, x in logs.items()})
    for result in results[1:]:
        assert_all_close(result, results[0], 0)
