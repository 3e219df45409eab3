"""`patch` on models whose code has been edited: no edit may be lost unless `force` is given."""

import ast
import copy
import functools
import sys
from types import ModuleType

import pytest
import torch
from patch_samples import (
    CDM,
    CONVEYER,
    FAMILIES,
    FIELD,
    TOKENS,
    doubted,
    imported,
    patched_alike,
    source_of,
    subclassed,
    text_of,
)
from small_models import small_cdm
from torch import nn

from slotfuse import models, patch, unpatch
from slotfuse.patching.families import kinds_of, known_versions
from slotfuse.testing import assert_close


@pytest.fixture
def edited(request, tmp_path, monkeypatch):
    """Imports a copy of a family's code with one replacement."""

    def edit(family, which, old="", new=""):
        context = source_of(family, which, request)
        source = context.__enter__()
        request.addfinalizer(lambda: context.__exit__(None, None, None))
        return imported(text_of(source, old, new), tmp_path / "edited.py", monkeypatch)

    return edit


@pytest.fixture(params=["plain", "original"])
def which(request):
    return request.param


@pytest.fixture
def model(edited, which):
    return CDM.build(edited(CDM, which))


def test_a_scale_that_is_one_for_now_still_acts_later(edited, which):
    head = "self.head(x)" if which == "original" else "self.head(self.norm(x))"
    ending = f"c = self.cfg; return {head} * c.temp, aux_loss"
    model = CDM.build(edited(CDM, which, f"return {head}, aux_loss", ending))
    model.cfg.temp = 1
    before, report = model(TOKENS)[0], patch(model)
    model.cfg.temp = 2
    assert_close(model(TOKENS)[0], 2 * before)
    assert "(model): its forward differs from the original's, so it has neither" in str(report)
    assert "blocks.0" in report.changed


MEMORY, ATTENTION, BLOCK = "blocks.0.cdm", "blocks.0.attn", "blocks.0"
CHANGED_LINES = {
    (CDM, "plain"): [
        ("self.eta(h).sigmoid()", "self.eta(h).tanh()", MEMORY, "its compute_gates differs"),
        ("self.dropout(read)", "read / 2", BLOCK, "its forward differs"),
        ("return_slots=False", "return_slots=0", BLOCK, "its forward differs"),
    ],
    (CDM, "original"): [
        ("return w * eta", "return w * eta * 2", MEMORY, "its compute_gates differs"),
        ("t + 1] = s", "t + 1] = s.detach()", MEMORY, "its _sequential_scan differs"),
        ("self.dropout(sa_out + sx_out)", "sa_out - sx_out", BLOCK, "its forward differs"),
        ("-entropy.mean()", "-entropy.sum()", "", "uses marginal_entropy_loss, which differs"),
        ("is_causal=True)", "is_causal=False)", "blocks.0.self_attn", "its forward differs"),
        ("x1 * cos - x2", "x1 * cos + x2", "blocks.0.self_attn.rope", "its forward differs"),
    ],
    (CONVEYER, "plain"): [
        ("NOISE = 0.02", "NOISE = 0.2", "", "uses NOISE, which differs"),
        ("first * cos - second", "first * cos + second", ATTENTION, "uses turned, which differs"),
        ("    tick: int\n", "    tick: int\n    age: int = 0\n", "", "uses BeltState, which"),
        ("theta ** (-", "0.5 * theta ** (-", "rope", "its inv_freq holds other values"),
        ('"alpha_schedule": depth', '"alpha_schedule": depth**2', "", "alpha_schedule holds other"),
    ],
    (CONVEYER, "original"): [
        ("norm + self.eps", "norm + 1", "dough_norm", "its forward differs"),
        ("outer(t, self", "outer(t / 2, self", "rope", "its _build_cache differs"),
        ("1.0 / (theta", "0.5 / (theta", "rope", "its inv_freq holds other values"),
        ("F.silu(", "F.gelu(", "blocks.0.ffn", "its forward differs"),
        ("x1 * cos - x2", "x1 * cos + x2", ATTENTION, "uses apply_rope, which differs"),
        ("x + attn_out", "x + attn_out / 2", BLOCK, "its forward differs"),
        ("e_mid = e_FromPlan", "e_mid = s_mid * e_FromPlan", "", "its shift_belt_left differs"),
        ("0.02 * eps_m", "0.2 * eps_m", "", "its spawn_raw_dough differs"),
    ],
    (FIELD, "plain"): [
        ("F_t + pull + self", "F_t + pull - self", "coupler.pf_core", "its forward differs"),
        ("+ 1e-3)", "+ 1)", "coupler.integrator", "its connectivity differs"),
        ("topk(self.cfg.K)", "topk(2)", "coupler", "its rebuild_graph differs"),
        ("logits[-1] + self", "logits[-1] - self", "", "its forward differs"),
        ("self.proj(h_t)", "self.proj(h_t - h_t.mean(0))", "coupler.adapter_out", "its forward"),
    ],
    (FIELD, "original"): [
        ("F_t + cfg.alpha", "F_t - cfg.alpha", "coupler.pf_core", "its forward differs"),
        ("(diff * A).mean()", "(diff * A).sum()", "losses", "its tv_loss differs"),
        ("k=K, dim", "k=K - 1, dim", "coupler", "uses knn_indices, which differs"),
        ("Gamma.detach()", "Gamma", "coupler", "its step differs"),
        ("z_base + bias", "z_base + bias.sum(0)", "coupler.gate", "its forward differs"),
        ("(B,k)\n        x =", "\n        h_t = h_t.flip(0); x =", "coupler.introspect", "forward"),
    ],
}


@pytest.mark.parametrize(
    ("family", "which", "old", "new", "name", "reason"),
    [
        pytest.param(*key, *line, id=f"{key[0].name} {key[1]} {line[1].strip()}")
        for key, lines in CHANGED_LINES.items()
        for line in lines
    ],
)
def test_a_changed_line_is_named_and_still_acts(edited, family, which, old, new, name, reason):
    report = patched_alike(family, family.build(edited(family, which, old, new)))
    assert reason in report.left_alone[name]
    assert ", so " in report.left_alone[name]
    assert report.changed


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_comments_layout_and_annotations_do_not_count(edited, which, family, tmp_path, monkeypatch):
    tree = ast.parse(text_of(edited(family, which)))
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            node.body.insert(0, ast.Expr(ast.Constant("Another docstring.")))
            node.returns = ast.Name("object")
            for argument in node.args.args:
                argument.annotation = ast.Name("object")
    source = imported(ast.unparse(tree), tmp_path / "reformatted.py", monkeypatch)
    report = patch(family.build(source))
    assert not doubted(report)
    assert not report.kept


def _set(path, make):
    def change(model):
        owner, _, name = path.rpartition(".")
        module = model.get_submodule(owner)
        value = make(functools.reduce(getattr, path.split("."), model))
        delattr(module, name)
        setattr(module, name, value)

    return change


def _untied(weight):
    return nn.Parameter(weight.detach().flip(0))


def _with_bias(layer):
    return nn.Linear(layer.in_features, layer.out_features)


# What an edited __init__ may have built, and the module that must then be left alone, if any.
OTHER_STRUCTURES = [
    (CDM, "head.weight", _untied, None),
    (CDM, "blocks.0.norm_cdm", lambda norm: nn.LayerNorm(24), None),
    (CDM, "blocks.0.norm_sx", lambda norm: nn.RMSNorm(24, 0.5), None),
    (CDM, "blocks.0.cdm.write_proj", _with_bias, None),
    (CDM, "blocks.0.cdm.eta", lambda layer: nn.Linear(24, 5), "blocks.0.cdm"),
    (CDM, "blocks.0.dropout", lambda dropout: nn.Tanh(), None),
    (CDM, "blocks.0.dropout", lambda dropout: torch.tanh, BLOCK),
    (CDM, "blocks.0.slot_xattn.scale", lambda scale: 7, None),
    (CDM, "blocks.0.self_attn.rope.cos", lambda cos: nn.Buffer(cos.flip(-1)), None),
    (CDM, "blocks.0.self_attn.rope.cos", nn.Parameter, "blocks.0.self_attn.rope"),
    (CONVEYER, "lm_head.weight", _untied, None),
    (CONVEYER, "lm_head", _with_bias, None),
    (CONVEYER, "final_norm", lambda norm: nn.LayerNorm(16), None),
    (CONVEYER, "blocks.0.norm1.eps", lambda eps: 0.5, None),
    (CONVEYER, "blocks.0.attn.qkv", _with_bias, None),
    (CONVEYER, "thought_cand", lambda layer: nn.Sequential(layer, nn.Tanh()), None),
    (CONVEYER, "front_slots", lambda slots: 3, ""),
    (CONVEYER, "rope.theta", lambda theta: 10.0, "rope"),
    (CONVEYER, "tau_schedule", nn.Parameter, ""),
    (
        FIELD,
        "coupler.pf_core.cfg",
        lambda cfg: type(cfg)(alpha=0.3, lambda_out=0.4, noise_eps=0),
        None,
    ),
    (FIELD, "coupler.gate.proj", _with_bias, None),
    (FIELD, "coupler.nti.offset_scale", lambda scale: 3.0, None),
]


@pytest.mark.parametrize(
    ("family", "path", "make", "left_alone"),
    OTHER_STRUCTURES,
    ids=[path for _, path, _, _ in OTHER_STRUCTURES],
)
def test_another_structure_is_honoured(edited, which, family, path, make, left_alone):
    model = family.build(edited(family, which))
    _set(path, make)(model)
    report = patched_alike(family, model)
    assert list(doubted(report)) == ([] if left_alone is None else [left_alone])


def test_tables_without_values_need_the_originals_init(edited, which):
    source = edited(
        CONVEYER, which, "** cfg.tau_gamma" if which == "original" else "**cfg.tau_gamma", "** 3"
    )
    with torch.device("meta"):
        model = CONVEYER.build(source)
    assert "its __init__ differs" in patch(model).left_alone[""]


def test_one_initial_slot_for_all_is_left_alone(model):
    model.blocks[0].cdm.slot_init = nn.Parameter(torch.zeros(1, 24))
    assert "not one row for each slot" in patch(model).left_alone[MEMORY]


def test_a_part_that_is_missing_is_named(model):
    del model.blocks[0].slot_xattn.scale
    assert "it has no scale" in patched_alike(CDM, model).left_alone["blocks.0.slot_xattn"]


def test_a_helper_replaced_at_run_time_is_noticed(edited, which, monkeypatch):
    source = edited(CONVEYER, which)
    helper = "apply_rope" if which == "original" else "turned"
    real = getattr(source, helper)
    monkeypatch.setattr(source, helper, functools.wraps(real)(lambda *args: 2 * real(*args)))
    monkeypatch.setattr(nn.functional, "silu", nn.functional.gelu)
    report = patched_alike(CONVEYER, CONVEYER.build(source))
    assert f"uses {helper}, which differs" in report.left_alone[ATTENTION]
    assert "uses a library function, which differs" in report.left_alone["blocks.0.ffn"]


def _doubling(method):
    @functools.wraps(method)
    def wrapper(*args):
        return 2 * method(*args)

    return wrapper


@pytest.mark.parametrize("decorator", [_doubling, torch.no_grad(), torch.autocast("cpu")])
def test_a_decorator_is_noticed(model, decorator):
    cls = type(model.blocks[0].ffn)
    cls.forward = decorator(cls.forward)
    assert list(patched_alike(CDM, model).left_alone) == ["blocks.0.ffn"]


def _override_in_a_subclass(memory):
    gates = type(memory).compute_gates
    subclassed(memory, compute_gates=lambda self, h: gates(self, h) * 2)


def _override_on_the_instance(memory):
    gates = memory.compute_gates
    memory.compute_gates = lambda h: gates(h) / 2


def _override_the_call(memory):
    subclassed(memory, __call__=lambda self, h: nn.Module.__call__(self, 2 * h))


def _replace_forward(memory):
    memory.forward = lambda h: type(memory).forward(memory, 2 * h)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (_override_in_a_subclass, "its compute_gates differs"),
        (_override_on_the_instance, "its compute_gates is replaced on the instance"),
        (_override_the_call, "it has a __call__ of its own"),
        (_replace_forward, "its forward is replaced on the instance"),
    ],
)
def test_an_override_is_left_alone_and_still_acts(model, change, reason):
    change(model.blocks[0].cdm)
    report = patched_alike(CDM, model)
    assert list(report.left_alone) == [MEMORY]
    assert reason in report.left_alone[MEMORY]
    assert "builds every token's slots" in str(report)


def test_additions_are_kept(model):
    subclassed(model, reset_parameters=lambda self: "mine", size=property(lambda self: self.width))
    model.width, model.device = 3, "cpu"
    assert "" in patched_alike(CDM, model).changed
    assert (model.reset_parameters(), model.size) == ("mine", 3)


def test_an_addition_that_would_hide_a_method_of_ours_is_not_overwritten(model):
    model.tie = "mine"
    assert "it has a tie of its own" in patched_alike(CDM, model).left_alone[""]


@pytest.mark.parametrize("force", [False, True])
def test_an_own_generate_is_kept_beside_our_forward(model, force):
    subclassed(model, generate_fast=lambda self, idx, max_new: "mine")
    report = patched_alike(CDM, model, force=force)
    assert "" in report.changed
    assert model.generate_fast(TOKENS, 1) == "mine"
    assert model.generate(TOKENS, 1, seed=0).shape == (2, 8)
    assert list(report.kept) == ["generate_fast"]
    assert not report.repairs


def test_conveyer_keeps_a_forward_that_was_added(edited, which):
    model = CONVEYER.build(edited(CONVEYER, which))
    subclassed(model, forward=lambda self, x: self.forward_causal_and_cache(x, 0)[0].sum())
    expected = model(TOKENS)
    assert list(patch(model).kept) == ["forward"]
    assert_close(model(TOKENS), expected)


def test_the_running_code_counts_and_not_its_file(edited, which, tmp_path):
    """The file is put right after the import, and the model still has the edit."""
    model = CDM.build(edited(CDM, which, "F.silu(", "F.relu("))
    file = tmp_path / "edited.py"
    file.write_text("# A new first line\n" + file.read_text().replace("F.relu(", "F.silu("))
    report = patched_alike(CDM, model)
    assert list(report.left_alone) == ["blocks.0.ffn"]
    assert "has changed since it was imported" in report.left_alone["blocks.0.ffn"]


def _without_source(source, monkeypatch, old="", new=""):
    """Each function gets another docstring, so that it is not code which has been read before."""
    tree, module = ast.parse(text_of(source, old, new)), ModuleType("typed")
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            node.body.insert(0, ast.Expr(ast.Constant("Typed at a prompt.")))
    monkeypatch.setitem(sys.modules, "typed", module)
    exec(ast.unparse(tree), vars(module))
    return module


@pytest.mark.parametrize(
    ("family", "which"),
    [(CDM, "plain"), *((family, "original") for family in FAMILIES.values())],
    ids=lambda value: getattr(value, "name", value),
)
def test_code_without_source_needs_force(edited, family, which, monkeypatch):
    model = family.build(_without_source(edited(family, which), monkeypatch))
    report = patch(model)
    assert not report.changed
    assert "is not available" in report.left_alone[""]

    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.no_grad(), torch.autocast("cpu"):
        report = patch(model, force=True)
    assert not doubted(report)
    assert report.forced.keys() == report.changed.keys()
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(torch.equal(x, state[name]) for name, x in model.state_dict().items())
    unpatch(model)
    patched_alike(family, model, force=True)


@pytest.mark.parametrize(
    ("family", "old", "new", "name", "reason"),
    [
        (CDM, "opened * self.up(x)", "self.up(x) * opened", "blocks.0.ffn", None),
        (CDM, "opened * self.up(x)", "opened + self.up(x)", "blocks.0.ffn", "other results"),
        (CDM, "opened * self.up", "opened.detach() * self.up", "blocks.0.ffn", "other gradients"),
        (
            CDM,
            "opened * self.up",
            "(2 - self.training) * opened * self.up",
            "blocks.0.ffn",
            "resul",
        ),
        (CDM, "def forward(self, h)", "def forward(self, h, state=0)", MEMORY, "other arguments"),
        (CONVEYER, "x = x + read", "x = read + x", BLOCK, None),
        (CONVEYER, "first * cos - second", "first * cos + second", ATTENTION, "other results"),
        (FIELD, "logits[-1] = logits[-1] +", "logits[-1] = 1 * logits[-1] +", "", None),
        (FIELD, "+ 1e-3)", "+ 1)", "coupler.integrator", "other results"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_force_patches_what_passes_the_probe(edited, family, old, new, name, reason, device):
    model = family.build(edited(family, "plain", old, new)).to(device)
    assert name in patch(copy.deepcopy(model)).left_alone
    report = patch(model, force=True)
    if reason is None:
        assert list(report.forced) == [name]
        assert "Changed by force" in str(report)
    else:
        assert reason in report.left_alone[name]


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_the_probe_reaches_every_method_that_force_may_replace(family):
    ours = family.build(getattr(models, family.name))
    parts = [
        *ours.modules(),
        *models.CDMLanguageModelV3(models.CDMConfigV3(**small_cdm.sizes)).modules(),
    ]
    for kind in kinds_of(family.name):
        module = next(part for part in parts if type(part) is kind.ours)
        if "cos_cached" in kind.settings:
            module.cos_cached = torch.ones(1)
        for version in known_versions()[kind]:
            reached = {name for method in kind.probe(module) for name in version[method]}
            replaced = {name for name in version if hasattr(kind.ours, name)}
            expected = replaced - {"__init__", *kind.independent}
            assert {f"self.{name}" for name in expected} <= reached
