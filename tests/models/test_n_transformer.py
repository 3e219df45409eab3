"""The N-Transformer over whole sequences."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from n_transformer_samples import abridged, plain_forward, state_of
from parity import LoRA, assert_all_close, gradients, recorded
from replaying import ReplayedStep
from small_models import small_n_transformer
from torch.utils.checkpoint import checkpoint
from with_pytorch import check_compiles_once, check_replays, check_trains_under_ddp, outcome

from slotfuse import Graph, knn_graph, use_backend
from slotfuse.cuda_graph import CapturedStep
from slotfuse.models.n_transformer import (
    NTCfg,
    NTransformerCoupler,
    NTransformersModel,
    PFLosses,
)
from slotfuse.models.n_transformer.coupler import step_through
from slotfuse.models.small_transformer import SmallTransformer, SmallTransformerConfig
from slotfuse.testing import assert_close


def trained(model, tokens):
    return outcome(model, lambda: model(tokens[:, :-1], targets=tokens[:, 1:]))


def assert_follows_the_definition(model, plain_model, tokens):
    def plain_loss():
        field = model.coupler.initial_state(len(tokens))["F"]
        return sum(plain_forward(plain_model, tokens[:, :-1], tokens[:, 1:], field)[1:])

    assert_all_close(trained(model, tokens), outcome(plain_model, plain_loss))


def test_the_loss_equals_a_plain_loop_over_the_original(originals, device):
    import n_transformer

    model = small_n_transformer().to(device)
    original = small_n_transformer(n_transformer).to(device)
    assert_follows_the_definition(model, original, small_n_transformer.tokens(2, 7, device=device))


def test_the_logits_of_one_sample_equal_the_originals(originals):
    import n_transformer

    tokens, outputs = small_n_transformer.tokens(1, 6), []
    for model in small_n_transformer(), small_n_transformer(n_transformer):
        torch.manual_seed(1)
        outputs.append(model(tokens))
    assert_all_close(*outputs)


def test_the_authors_own_coupler_is_stepped_through(originals):
    import n_transformer

    model = small_n_transformer()
    mixed = small_n_transformer()
    tokens = small_n_transformer.tokens(1, 6)
    mixed.coupler = small_n_transformer(n_transformer).coupler
    assert_all_close(trained(mixed, tokens), trained(model, tokens))


def test_an_isolated_node_disconnects_a_dense_graph_too():
    edges = torch.block_diag(torch.ones(5, 5), torch.ones(1, 1)).bool()[None]
    graph = Graph.from_dense(edges)
    connectivity = small_n_transformer().coupler.integrator.connectivity
    assert connectivity(graph.adjacency()) == connectivity(graph) == torch.tensor(1e3).sigmoid()


def test_the_loss_equals_the_recording(device, backend):
    recording, model = recorded("n_transformer"), small_n_transformer().to(device)
    tokens, field = recording["tokens"].to(device), recording["field"].to(device)
    model.coupler.initial_state = lambda *_, **__: state_of(model.coupler, field)
    assert_close(model(tokens[:, :-1])["logits"], recording["logits"])
    loss = model(tokens[:, :-1], targets=tokens[:, 1:])
    assert_close(loss, recording["loss"])
    assert_all_close(abridged(gradients(model, loss)), recording["loss_gradients"])


@given(st.integers(1, 3), st.integers(1, 5), st.integers(2, 40), st.booleans())
def test_a_sequence_equals_repeated_steps(batch, length, nodes, weighted):
    torch.manual_seed(nodes)
    model = small_n_transformer(J=nodes, K=min(3, nodes - 1), alpha=0.3).double()
    coupler = model.coupler
    coupler.pf_core.cfg.lambda_out = 0.3
    start = coupler.initial_state(batch)
    start["A"] = torch.rand_like(start["A"]) if weighted else start["A"]
    tokens, results = small_n_transformer.tokens(batch, length), []
    for run in coupler, partial(step_through, coupler):
        state, logits, Gamma, _ = run(start, *model.lm(tokens))
        loss = logits.square().sum() + state["F"].sin().sum() + state["g"].sum()
        results.append(state | {"logits": logits, "Gammas": Gamma} | gradients(model, loss))
    assert_all_close(*results, 1e-6)


def test_labels_give_the_originals_dict_and_the_same_loss():
    model, tokens = small_n_transformer(), small_n_transformer.tokens(2, 6)
    labels = tokens.index_fill(1, torch.tensor([1, 3]), -100)
    torch.manual_seed(5)
    out = model(tokens, labels)
    assert list(out) == ["logits", "loss", "loss_llm", "loss_pf"]
    assert_close(out["loss_llm"], F.cross_entropy(out["logits"][:, :-1].mT, labels[:, 1:]))
    assert out["loss"] == out["loss_llm"] + out["loss_pf"]
    torch.manual_seed(5)
    targets, real = F.pad(labels[:, 1:], (0, 1), value=-100), torch.ones_like(tokens)
    assert model(tokens, targets=targets, attention_mask=real) == out["loss"]


def test_no_logit_depends_on_later_tokens_or_other_samples():
    model, tokens, logits = small_n_transformer(noise_eps=0.1), small_n_transformer.tokens(2, 6), []
    for _ in range(2):
        torch.manual_seed(1)
        logits.append(model(tokens)["logits"])
        tokens[0, 4] = (tokens[0, 4] + 1) % small_n_transformer.sizes["vocab_size"]
    changed = (logits[0] != logits[1]).any(-1)
    assert changed.tolist() == [[False] * 4 + [True] * 2, [False] * 6]


def test_a_sequence_leaves_a_state_that_holds_only_itself():
    model = small_n_transformer()
    state, *_ = model.coupler(
        model.coupler.initial_state(2), *model.lm(small_n_transformer.tokens(2, 9))
    )
    assert state["F"].untyped_storage().nbytes() == state["F"].nbytes


def test_step_takes_one_graph_for_the_whole_batch():
    model = small_n_transformer()
    state = model.coupler.initial_state(2)
    token = [x[:, 0] for x in model.lm(small_n_transformer.tokens(2, 1))]
    shared, repeated = (
        model.coupler.step(state | {"A": A}, *token)[1:]
        for A in (state["A"][:1], state["A"][[0, 0]])
    )
    torch.testing.assert_close(shared, repeated)


def test_the_variation_of_a_large_float16_field_does_not_overflow():
    field = torch.randn(1, 1024, 16).half()
    graph = knn_graph(field, 16)
    assert_close(PFLosses.tv_loss(field, graph), PFLosses.tv_loss(field, graph.adjacency()), 2e-3)


def test_only_the_recurrence_grows_with_the_length_and_it_keeps_no_dense_matrix(device):
    model = small_n_transformer(J=40).to(device)

    def cost(length):
        tokens, dense = small_n_transformer.tokens(2, length, device=device), []

        def keep(x):
            dense.append(x.numel() * (x.is_floating_point() and x.shape[-2:] == (40, 40)))
            return x

        recorder = ReplayedStep(lambda: model(tokens, targets=tokens).backward(), None, warmup=0)
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
            recorder()
        model.zero_grad()
        return len(recorder.recording), sum(dense)

    with use_backend("kernel"):
        assert cost(9) == cost(4)


def test_the_loss_falls_around_a_transformer(device):
    lm = SmallTransformer(SmallTransformerConfig(vocab_size=11, d_model=16, n_heads=2, n_layers=1))
    model = NTransformersModel(
        lm, NTransformerCoupler(NTCfg(**small_n_transformer.sizes | {"d": 16})), PFLosses()
    ).to(device)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-2), []
    for _ in range(40):
        tokens = (
            small_n_transformer.tokens(4, 1, device=device) + torch.arange(7, device=device)
        ) % 5
        losses.append(trained(model, tokens)["loss"])
        optimizer.step()
    assert losses[-1] < losses[0] / 4
    assert model.coupler.gate.proj.weight.any()


@pytest.mark.parametrize("name", ["adapter_out.proj", "introspect.aligner.0", "gate.proj"])
def test_an_adapter_takes_effect(name):
    model = small_n_transformer()
    model.coupler.set_submodule(name, LoRA(model.coupler.get_submodule(name)))
    assert_follows_the_definition(model, model, small_n_transformer.tokens(2, 5))
    assert model.coupler.get_submodule(name).lora_A.weight.grad.any()


@pytest.mark.parametrize("change", ["hooked core", "hooked gate", "own graph", "own measure"])
def test_hooks_and_overrides_take_effect(originals, change):
    import n_transformer

    models = small_n_transformer(), small_n_transformer(n_transformer)
    ring = (torch.eye(12).roll(1, 0) + torch.eye(12).roll(-1, 0))[None]
    for coupler in (model.coupler for model in models):
        if change == "hooked core":
            coupler.pf_core.register_forward_hook(lambda _, __, out: (out[0].tanh(), out[1]))
        elif change == "hooked gate":
            coupler.gate.register_forward_hook(lambda _, __, out: out.tanh())
        elif change == "own graph":
            coupler.rebuild_graph = lambda field: ring.expand(len(field), -1, -1)
        else:
            coupler.integrator.connectivity = lambda adjacency: adjacency.mean((1, 2))
    assert_follows_the_definition(*models, small_n_transformer.tokens(2, 5))


def test_a_hook_on_a_part_sees_each_token():
    model, scores = small_n_transformer(), []
    model.coupler.integrator.register_forward_hook(lambda _, __, out: scores.append(out[2]))
    model(small_n_transformer.tokens(2, 5))
    assert torch.stack(scores).shape == (5, 2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_reruns_and_checkpointing_change_nothing(reentrant):
    model, tokens = small_n_transformer(noise_eps=0.1), small_n_transformer.tokens(2, 6)
    expected, anchor = trained(model, tokens), torch.zeros((), requires_grad=True)

    def loss(_):
        return model(tokens[:, :-1], targets=tokens[:, 1:])

    actual = outcome(model, lambda: checkpoint(loss, anchor, use_reentrant=reentrant))
    assert_all_close(actual, expected, 0)


@pytest.mark.parametrize("precision", ["autocast", "bfloat16"])
def test_low_precision_stays_near_float32(device, precision):
    # On a complete graph, rounding cannot change an edge.
    model = small_n_transformer(K=11).to(device)
    tokens = small_n_transformer.tokens(4, 6, device=device)
    expected = trained(model, tokens)
    model = model if precision == "autocast" else model.bfloat16()

    def loss():
        with torch.autocast(device.type, torch.bfloat16, enabled=precision == "autocast"):
            return model(tokens[:, :-1], targets=tokens[:, 1:])

    assert_all_close(outcome(model, loss), expected, 0.1)


def test_a_training_step_can_be_replayed():
    model, tokens = small_n_transformer(noise_eps=0.1), small_n_transformer.tokens(2, 6)

    def step():
        loss = model(tokens, targets=tokens)
        return loss, *torch.autograd.grad(loss, list(model.lm.parameters()))

    check_replays(step, tokens)


def test_one_compiled_graph_serves_every_size(device):
    batches = [small_n_transformer.tokens(*shape, device=device) for shape in [(3, 6), (5, 10)]]
    with torch._dynamo.config.patch(specialize_float=True):  # or it traces everything twice
        check_compiles_once(small_n_transformer(noise_eps=0.1).to(device), batches)


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_it_compiles_on_each_backend(device, backend, compiler):
    batches = [small_n_transformer.tokens(*shape, device=device) for shape in [(3, 6), (5, 10)]]
    check_compiles_once(small_n_transformer(noise_eps=0.1).to(device), batches, compiler)


@pytest.mark.parametrize("length", [2, 5])
def test_parameters_outside_the_loss_get_no_gradient_and_do_not_break_ddp(length):
    model, tokens = small_n_transformer(), small_n_transformer.tokens(2, length)
    alone = outcome(model, lambda: model(tokens, targets=tokens))
    assert "coupler.lca.params.beta" not in alone
    assert ("coupler.nti.proj.0.weight" in alone) == (
        length >= small_n_transformer.sizes["nti_tau"]
    )
    check_trains_under_ddp(model, tokens)


def test_bad_arguments_are_refused():
    model, tokens = small_n_transformer(), small_n_transformer.tokens(2, 5)
    narrow = NTransformersModel(small_n_transformer(d=6).lm, model.coupler, model.losses)
    calls = {
        "pass y or targets, got both": lambda: model(tokens, tokens, targets=tokens),
        "y must have shape": lambda: model(tokens, tokens[:, 1:]),
        "T must be at least 1": lambda: model(tokens[:, :0]),
        r"hidden must have shape \[B=2, T, d=8\]": lambda: narrow(tokens),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.gpu
def test_a_captured_training_step_equals_eager():
    model = small_n_transformer(J=256, k=16, K=16).cuda()
    field = torch.randn(2, 256, 16, device="cuda")
    model.coupler.initial_state = lambda *_, **__: state_of(model.coupler, field)

    def step(tokens):
        loss = model(tokens, targets=tokens)
        return loss.detach(), *torch.autograd.grad(loss, list(model.lm.parameters()))

    captured = CapturedStep(step, torch.device("cuda"), warmup=2)
    for tokens in small_n_transformer.tokens(5, 2, 9, device="cuda"):
        assert_all_close(dict(enumerate(captured(tokens))), dict(enumerate(step(tokens))))
