"""The N-Transformer around models of transformers, and inside other libraries' wrappers."""

import copy
import pickle
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
from n_transformer_samples import wrapped
from parity import assert_all_close, gradients, unsettle
from small_models import small_n_transformer
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from with_pytorch import data_parallel_replica, outcome

from slotfuse.models.n_transformer import NTransformersModel, coupler
from slotfuse.testing import assert_close


@pytest.fixture
def tokens():
    return small_n_transformer.tokens(2, 6)


@pytest.fixture
def never_token_by_token(monkeypatch):
    monkeypatch.delattr(coupler, "step_through")


def trained(model, tokens, call=None):
    return outcome(model, lambda: (call or model)(tokens[:, :-1], targets=tokens[:, 1:]))


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_freshly_wrapped_model_gives_the_logits_of_its_base(family, tokens):
    model = wrapped(family)
    base = model.lm.model
    assert tokens.shape[1] > small_n_transformer.sizes["nti_tau"]
    out, alone = model(tokens, tokens), base(tokens, labels=tokens)
    assert torch.equal(out["logits"], alone.logits)
    assert_close(out["loss_llm"], alone.loss)
    assert_close(base.lm_head(model.lm(tokens)[0]), alone.logits)
    assert all(x.any() for x in gradients(base, out["loss"]).values())
    with pytest.raises(TypeError, match="wrap a Hugging Face model in HuggingFaceLM"):
        NTransformersModel(base, model.coupler, model.losses)(tokens)


@pytest.mark.parametrize("family", ["gpt2", "llama", "opt"])
def test_a_used_model_pickles_and_needs_no_constructor_to_have_run(family, tokens):
    from transformers.modeling_utils import _CAN_RECORD_REGISTRY

    model = wrapped(family)
    expected = trained(model, tokens)
    saved = pickle.dumps(model)
    with patch.dict(_CAN_RECORD_REGISTRY, clear=True):  # as in a fresh process
        assert_all_close(trained(pickle.loads(saved), tokens), expected, 0)


@pytest.mark.slow
def test_a_whole_pickled_model_runs_in_a_fresh_process(tokens, tmp_path):
    models = [wrapped("gpt2"), wrapped("llama"), wrapped("opt")]
    expected = [model.lm(tokens) for model in models[1:]]  # the first is saved before any call
    torch.save((models, tokens), tmp_path / "models.pt")
    expected.insert(0, models[0].lm(tokens))
    code = """
import torch
models, tokens = torch.load("models.pt", weights_only=False)
for model in models:
    model(tokens, targets=tokens).backward()
    model.generate(tokens, 2)
torch.save([model.lm(tokens) for model in models], "outputs.pt")
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    torch.testing.assert_close(torch.load(tmp_path / "outputs.pt"), expected)
    torch.testing.assert_close([model.lm(tokens) for model in models], expected)


def test_a_copy_keeps_the_hooks_of_the_user_and_gains_none(tokens):
    lm, calls = wrapped("llama").lm, []
    lm.model.model.layers[0].register_forward_hook(lambda *_: calls.append(1))
    lm(tokens)
    for each in copy.deepcopy(lm), lm:
        assert len(each.model(tokens, output_hidden_states=True).hidden_states) == 2
    assert len(calls) == 3


def test_targets_train_every_weight_that_reaches_the_logits(tokens):
    model = wrapped()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        found = trained(model, tokens)
        optimizer.step()
    for part in ("nti", "gate", "adapter_out", "introspect.aligner", "introspect.gamma_head"):
        for name, _ in model.coupler.get_submodule(part).named_parameters(f"coupler.{part}"):
            assert found[name].any(), name


def test_tokens_added_to_the_base_keep_its_logits_and_train(tokens):
    model = unsettle(wrapped())
    torch.manual_seed(1)
    before = model(tokens)["logits"].detach()
    model.lm.model.resize_token_embeddings(14, mean_resizing=False)
    torch.manual_seed(1)
    after = model(tokens)["logits"]
    assert_close(after[..., :11], before)
    assert_close(after[..., 11:], model.lm(tokens)[1][..., 11:])
    assert trained(model, tokens + 3)["lm.model.transformer.wte.weight"][11:].all()


def test_a_gate_that_grew_with_the_vocabulary_biases_the_new_tokens(tokens):
    model = wrapped()
    model.lm.model.resize_token_embeddings(14, mean_resizing=False)
    model.coupler.gate.proj = nn.Linear(small_n_transformer.sizes["r_gamma"], 14, bias=False)
    assert (model(tokens)["logits"] != model.lm(tokens)[1]).all()


def test_a_data_parallel_replica(tokens, never_token_by_token):
    model = small_n_transformer()
    replica = data_parallel_replica(model)
    assert not list(replica.parameters())
    assert_all_close(trained(model, tokens, replica), trained(model, tokens), 0)


@pytest.mark.parametrize("shard_layers", [False, True])
def test_fsdp2_with_bfloat16_parameters_and_no_autocast(shard_layers, tokens, group_of_one):
    model = small_n_transformer(K=11)  # on a complete graph, rounding cannot change an edge
    expected = trained(copy.deepcopy(model).bfloat16(), tokens)
    scalars = {x for x in model.parameters() if x.dim() == 0}  # FSDP2 cannot shard these
    layers = [x for x in model.modules() if isinstance(x, nn.Linear)] if shard_layers else []
    policy, mesh = MixedPrecisionPolicy(torch.bfloat16), init_device_mesh("cpu", (1,))
    for module in (*layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy, ignored_params=scalars)
    actual = {name: x.to_local() if x.dim() else x for name, x in trained(model, tokens).items()}
    assert_all_close({name: actual[name] for name in expected}, expected, 2e-2)


@pytest.mark.parametrize("keep_fp32_wrapper", [False, True])
def test_accelerate_prepares_and_unwraps_it(keep_fp32_wrapper, tokens, never_token_by_token):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    model = small_n_transformer()
    plain = trained(model, tokens)
    mixed = trained(model, tokens, torch.autocast("cpu", torch.bfloat16)(model.forward))
    try:
        accelerator = Accelerator(cpu=True, mixed_precision="bf16")
        prepared = accelerator.prepare(model)
        assert_all_close(trained(prepared, tokens), mixed, 0)
        model = accelerator.unwrap_model(prepared, keep_fp32_wrapper=keep_fp32_wrapper)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert_all_close(trained(model, tokens), mixed if keep_fp32_wrapper else plain, 0)


def test_peft_adapters_train_and_merge(tokens, never_token_by_token):
    from peft import LoraConfig, get_peft_model

    names = ["q_proj", "adapter_out.proj", "gate.proj", "ime.mlp.0"]
    config = LoraConfig(r=2, target_modules=names, init_lora_weights=False)
    model = get_peft_model(unsettle(wrapped("llama")), config)
    found = trained(model, tokens)
    assert sum(".lora_" in name and bool(x.any()) for name, x in found.items()) == 6
    merged = model.merge_and_unload().requires_grad_()
    assert_close(trained(merged, tokens)["loss"], found["loss"])


def test_function_transforms_go_through_the_loss(tokens):
    model = small_n_transformer().double()
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: gradient.clamp(-1e9, 1e9))
    expected = trained(model, tokens)
    weights = {name: x.detach() for name, x in model.named_parameters() if name in expected}

    def loss(weights):
        torch.manual_seed(5)
        return torch.func.functional_call(
            model, weights, tokens[:, :-1], {"targets": tokens[:, 1:]}
        )

    assert_all_close(torch.func.grad(loss)(weights) | {"loss": loss(weights).detach()}, expected)
    tangents = {name: torch.randn_like(x) for name, x in weights.items()}
    _, slope = torch.func.jvp(loss, (weights,), (tangents,))
    assert_close(slope, sum((expected[name] * x).sum() for name, x in tangents.items()), 1e-9)


def test_generate_takes_tokens_that_were_added_to_any_language_model():
    model, grown = small_n_transformer(), small_n_transformer.sizes["vocab_size"] + 5
    model.lm.emb = nn.Embedding(grown, small_n_transformer.sizes["d"])
    model.lm.head = nn.Linear(small_n_transformer.sizes["d"], grown)
    prompt = torch.tensor([[1, grown - 1]])
    assert model.generate(prompt, 2, end_token=grown - 2).shape == (1, 4)
    with pytest.raises(ValueError, match=f"{grown}"):
        model.generate(prompt + 1, 2)


def test_compiled_steps_from_one_state_draw_their_own_noise():
    coupler = small_n_transformer(noise_eps=0.1).coupler
    field = torch.randn(1, small_n_transformer.sizes["J"], small_n_transformer.sizes["k"])
    hidden = torch.randn(1, small_n_transformer.sizes["d"])
    inputs = (
        hidden,
        None,
        torch.zeros(1, small_n_transformer.sizes["J"], small_n_transformer.sizes["J"]),
    )

    @torch.compile(backend="aot_eager", fullgraph=True)
    def twice(pattern):
        return [coupler.pf_core(field, *inputs, pattern)[0] for _ in range(2)]

    assert not torch.equal(*twice(coupler.adapter_out(hidden).detach().requires_grad_()))
