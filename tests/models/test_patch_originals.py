"""`patch` on Conveyer and the N-Transformer, and on copies of the originals with a line changed."""

import copy
import inspect
import sys
from importlib import import_module
from types import ModuleType

import pytest
import torch
import torch.nn.functional as F
from cdm_samples import small_model
from judging import assert_close
from parity import unsettle

from slotfuse import patch, unpatch
from slotfuse.models import conveyer, n_transformer

pytestmark = pytest.mark.usefixtures("originals")

CPU = torch.device("cpu")
CONVEYER = {
    "vocab_size": 19,
    "d_model": 16,
    "n_heads": 2,
    "n_layers": 1,
    "d_ff": 24,
    "max_seq_len": 32,
    "belt_size": 6,
    "front_conveyer_slots": 2,
}
FIELD = {"d": 8, "vocab_size": 19, "r_gamma": 4, "J": 12, "k": 4, "K": 3, "nti_tau": 3}


def small_conveyer(source, **settings):
    config = import_module("conveyer.config").ModelConfig(**CONVEYER | settings)
    return unsettle(source.ConveyerDiffusionLM(config))


def small_n_transformer(source, **settings):
    coupler = source.NTransformerCoupler(source.NTCfg(**FIELD | settings))
    lm = source.DummyDecoderOnlyLM(coupler.cfg.d, 19)
    return unsettle(source.NTransformersModel(lm, coupler, source.PFLosses()))


BUILDERS = {
    "cdm_model_v2": lambda source: small_model(source, n_layers=1, dropout=0.1),
    "conveyer.model": small_conveyer,
    "n_transformer": small_n_transformer,
}


def belt_loss(model, tokens):
    """Two ticks through the original's own methods."""
    logits, cache = model.forward_causal_and_cache(tokens, 2)
    loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
    belt = model.init_empty_belt(len(tokens), 2, CPU)
    for tick in 2, 3:
        out = model.forward_belt(belt, cache)
        loss = loss + F.cross_entropy(out.slot0_logits, tokens[:, tick])
        cache = model.append_committed_token(tokens[:, tick], cache)
        belt = model.shift_belt_left(out, tick)
    return loss


def loss_curve(model, loss_of):
    torch.manual_seed(1)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    tokens = torch.randint(19, (2, 5))
    for _ in range(50):
        optimizer.zero_grad()
        losses.append(loss_of(model, tokens))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.8 * losses[0]
    return torch.stack(losses)


def test_conveyer_trains_as_unpatched():
    unpatched = small_conveyer(import_module("conveyer.model"))
    model = copy.deepcopy(unpatched)
    assert len(patch(model).changed) == 9
    assert_close(loss_curve(copy.deepcopy(model), belt_loss), loss_curve(unpatched, belt_loss))


@pytest.mark.parametrize(
    "settings",
    [
        {"dropout": 0.2, "grad_checkpointing": True},
        {"causal_belt_only": True, "use_thought_highway": False},
        {"use_elastic_planning": False, "spawn_noise_std": 0.0},
        {"belt_size": 1},
        {"front_conveyer_slots": 5},
    ],
    ids=str,
)
def test_conveyer_is_recognised_with_any_setting(settings):
    assert not patch(small_conveyer(import_module("conveyer.model"), **settings)).left_alone


def test_conveyer_gains_our_methods_and_repair_until_unpatched():
    model = small_conveyer(import_module("conveyer.model"))
    ours = conveyer.ConveyerDiffusionLM(conveyer.ConveyerConfig(**CONVEYER))
    ours.load_state_dict(model.state_dict())
    names, tokens = [set(vars(module)) for module in model.modules()], torch.randint(19, (2, 9))
    patch(model)
    assert torch.equal(model.generate(tokens, 5, seed=1), ours.generate(tokens, 5, seed=1))
    losses = []
    for either in model, ours:
        torch.manual_seed(1)
        losses.append(either(tokens, targets=tokens))
    assert_close(*losses)

    unpatch(model)
    assert [set(vars(module)) for module in model.modules()] == names
    report, far = patch(model.bfloat16()), torch.tensor([3000])
    assert not report.left_alone
    assert "rotary angles" in str(report)
    assert_close(model.rope.get_cos_sin(far)[0], ours.rope.get_cos_sin(far)[0])


def test_n_transformer_trains_as_ours():
    model, ours = (
        small_n_transformer(import_module("n_transformer")),
        small_n_transformer(n_transformer),
    )
    ours.load_state_dict(model.state_dict())
    tokens = torch.randint(19, (2, 5))
    report = patch(model)
    assert not report.left_alone
    assert "passing labels" in str(report)
    curves = [loss_curve(m, lambda m, x: m(x, x)["loss"]) for m in (copy.deepcopy(model), ours)]
    assert_close(*curves)
    unpatch(model)
    with pytest.raises(RuntimeError, match="size of tensor"):
        model(tokens, tokens)


@pytest.mark.parametrize("settings", [{"d": 4}, {"J": 2, "K": 1}, {"J": 130}], ids=str)
def test_n_transformer_is_recognised_at_any_size(settings):
    model = small_n_transformer(import_module("n_transformer"), **settings)
    assert not patch(model).left_alone
    tokens = torch.randint(19, (2, 5))
    assert model.double()(tokens, tokens)["loss"].isfinite()


@pytest.mark.parametrize("part", ["integrator", "ime", "gate", "pf_core"])
def test_a_hook_in_the_coupler_still_runs_for_every_token(part):
    model, counts = small_n_transformer(import_module("n_transformer")), []
    model.coupler.get_submodule(part).register_forward_hook(lambda *_: counts.append(None))
    model(torch.randint(19, (2, 5)))
    unpatched = len(counts)
    assert list(patch(model).called) == [f"coupler.{part}"]
    model(torch.randint(19, (2, 5)))
    assert len(counts) == 2 * unpatched


@pytest.mark.parametrize(
    ("name", "old", "new", "left_alone"),
    [
        ("cdm_model_v2", "return w * eta", "return w * eta * 0.9", ["blocks.0.cdm"]),
        ("cdm_model_v2", "t + 1] = s", "t + 1] = s.detach()", ["blocks.0.cdm"]),
        ("cdm_model_v2", "self.dropout(sa_out + sx_out)", "sa_out + sx_out", ["blocks.0"]),
        ("cdm_model_v2", "return -entropy.mean()", "return -entropy.sum()", [""]),
        ("cdm_model_v2", "self.head(x), aux_loss", "self.head(x).clamp(-2, 2), aux_loss", [""]),
        ("cdm_model_v2", "logits[:, -1, :] / temperature", "logits[:, -1, :] * 9", [""]),
        ("conveyer.model", "norm + self.eps", "norm", ["dough_norm", "blocks.0.norm1"]),
        ("conveyer.model", "outer(t, self", "outer(t / 2, self", ["rope"]),
        ("conveyer.model", "F.silu(", "F.gelu(", ["blocks.0.ffn"]),
        ("conveyer.model", "x + attn_out", "x + attn_out / 2", ["blocks.0"]),
        ("conveyer.model", "e_mid = e_FromPlan", "e_mid = s_mid * e_FromPlan", [""]),
        ("conveyer.model", "0.02 * eps_m", "0.2 * eps_m", [""]),
        ("conveyer.model", ".squeeze(-1) + prior", ".squeeze(-1) * 2 + prior", [""]),
        ("n_transformer", "F_t + cfg.alpha", "F_t - cfg.alpha", ["coupler.pf_core"]),
        ("n_transformer", "(diff * A).mean()", "(diff * A).sum()", ["losses"]),
        ("n_transformer", "k=K, dim", "k=K - 1, dim", ["", "coupler"]),
        ("n_transformer", "Gamma.detach()", "Gamma", ["", "coupler"]),
        ("n_transformer", "logits[:, -1, :] + dz", "logits[:, -1, :] - dz", [""]),
    ],
)
def test_a_changed_line_is_found(monkeypatch, name, old, new, left_alone):
    text, edited = inspect.getsource(import_module(name)), ModuleType("edited")
    assert old in text
    monkeypatch.setitem(sys.modules, "edited", edited)
    exec(text.replace(old, new), vars(edited))
    report = patch(BUILDERS[name](edited))
    doubted = [name for name, reason in report.left_alone.items() if reason.startswith("its")]
    assert doubted[:2] == left_alone
    assert report.changed
