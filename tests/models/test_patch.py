"""`patch` on unedited models of all three families, and on PyTorch's norm."""

import copy

import pytest
import torch
from cdm_samples import hook, lora, parametrize, wrap
from parity import assert_all_close, gradients, recorded, unsettle
from patch_samples import (
    CDM,
    CONVEYER,
    FIELD,
    FIXTURES,
    TOKENS,
    doubted,
    only,
    patched_alike,
    subclassed,
)
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import slotfuse
from slotfuse import patch, unpatch
from slotfuse.models import cdm
from slotfuse.nn.fusion import is_plain
from slotfuse.patching.families import kinds_of, known_versions
from slotfuse.testing import assert_close

CDM_PARTS = ["", ".cdm", ".self_attn", ".self_attn.rope", ".slot_xattn", ".ffn"]


family, source, model = FIXTURES


only_the_original = pytest.mark.parametrize("source", ["original"], indirect=True)


def test_every_kind_has_a_recorded_version():
    assert all(known_versions().values())


def test_every_part_is_recognised_and_gives_the_same_results(family, model):
    report = patched_alike(family, model)
    assert not doubted(report)
    assert (report.kept, report.forced, report.called) == ({}, {}, {})
    kinds = {kind.ours for kind in kinds_of(family.name)}
    for name, ours in family.ours_like(model).named_modules():
        if type(ours) in kinds and "norm" not in name:
            assert is_plain(model.get_submodule(name), type(ours)), name


def test_the_model_is_never_run_and_nothing_but_the_classes_changes(model):
    def held():
        return [*model.modules(), *model.state_dict(keep_vars=True).values()]

    def names():
        return [{*vars(module), *dict(module.named_buffers())} for module in model.modules()]

    before, values, attributes = held(), copy.deepcopy(model.state_dict()), names()
    classes, random_state = [type(m) for m in model.modules()], torch.get_rng_state()
    next(model.children()).eval()
    modes = [module.training for module in model.modules()]
    with nn.modules.module.register_module_forward_hook(lambda *_: pytest.fail("it ran")):
        changed = patch(model).changed
    assert all(old is new for old, new in zip(before, held(), strict=True))
    assert all(isinstance(m, cls) for m, cls in zip(model.modules(), classes, strict=True))
    assert_all_close(model.state_dict(), values, 0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert [module.training for module in model.modules()] == modes

    patched = [type(module) for module in model.modules()]
    assert not patch(model).changed
    assert [type(module) for module in model.modules()] == patched
    assert unpatch(model) == list(changed)
    assert [type(module) for module in model.modules()] == classes
    assert names() == attributes
    assert unpatch(model) == []


def test_an_existing_optimizer_follows_the_unpatched_model(family, model):
    curves = []
    for trained in copy.deepcopy(model), model:
        optimizer, losses = torch.optim.SGD(trained.parameters(), lr=3e-3), []
        if trained is model:
            patch(model)
        for _ in range(10):
            optimizer.zero_grad()
            losses.append(family.loss(trained))
            losses[-1].backward()
            optimizer.step()
        curves.append(torch.stack(losses))
    assert_close(*curves)
    assert curves[1][-1] < curves[1][0]


def test_it_gains_our_loss(family, model):
    patch(model)
    losses = []
    for either in model, family.ours_like(model):
        torch.manual_seed(1)
        losses.append(either(TOKENS, targets=TOKENS))
    assert_close(*losses)


@pytest.mark.parametrize(
    "setting",
    [torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")],
)
def test_the_callers_modes_do_not_matter(model, setting):
    with setting():
        assert not doubted(patch(model))


@pytest.mark.parametrize(
    "targets", [[torch.bfloat16], [torch.half, torch.double], ["meta"]], ids=str
)
def test_the_weights_dtype_and_device_do_not_matter(model, targets):
    for target in targets:
        model.to(target)
    assert not doubted(patch(model))


@only(CDM)
def test_cdm_equals_the_recording_before_and_after(source, device):
    recording = recorded("cdm")
    model = source.CDMLanguageModelV2(source.CDMConfigV2(**recording["config"]))
    model.load_state_dict(recording["model_state"])
    tokens = recording["tokens"].to(device)
    for change in patch, unpatch:
        change(model.to(device))
        logits, aux_loss = model(tokens[:, :-1])
        loss = nn.functional.cross_entropy(logits.transpose(1, 2), tokens[:, 1:]) + aux_loss
        assert_close(loss, recording["loss"])
        assert_all_close(gradients(model, loss), recording["gradients"])


@only(CDM)
def test_the_report_groups_layers(source):
    text = str(patch(CDM.build(source, n_layers=2)))
    assert "  (model): CDMLanguageModelV2\n  blocks.* (2): CDMBlockV2\n" in text
    assert "generate_fast no longer drops" in text
    assert "found no part" in str(patch(nn.Linear(2, 2)))
    assert set(patch(CDM.build(cdm)).left_alone.values()) == {"it already runs slotfuse's code"}


@only(CDM)
def test_blocks_inside_any_module(source):
    blocks = CDM.build(source, n_layers=2).blocks
    holder = nn.ModuleList([blocks[0], nn.Sequential(checkpoint_wrapper(blocks[1]))])
    assert len(patch(holder).changed) == 2 * len(CDM_PARTS)
    assert all(isinstance(block, cdm.CDMBlockV2) for block in blocks)


@only(CDM)
@pytest.mark.parametrize("name", ["cdm", "cdm.write_proj", "self_attn.rope", "norm_sa"])
def test_a_hook_is_reported_and_not_bypassed(model, name):
    hook(model, f"blocks.0.{name}")
    assert list(patched_alike(CDM, model).called) == [f"blocks.0.{name}"]


@only(CDM)
@pytest.mark.parametrize("change", [lora, wrap, parametrize])
def test_adapters_before_and_after_patching(model, change):
    change(model, "blocks.0.slot_xattn.q_proj")
    change(model, "blocks.0.slot_xattn.v_proj")
    unpatched = copy.deepcopy(model)
    assert not patched_alike(CDM, model).left_alone
    for either in model, unpatched:
        change(either, "blocks.0.self_attn.k_proj")
    assert_close(CDM.loss(model), CDM.loss(unpatched))


@only(CDM, CONVEYER)
def test_unpatching_after_a_cast(family, model):
    expected = family.loss(copy.deepcopy(model).bfloat16())
    patch(model)
    unpatch(model.bfloat16())
    assert_close(family.loss(model), expected, 0)


@only(CDM)
@pytest.mark.parametrize("source", ["plain"], indirect=True)
def test_a_patched_model_compiles_whole(model):
    torch.compiler.reset()
    expected = model(TOKENS)[0]
    patch(model)
    assert_close(torch.compile(model, fullgraph=True, backend="eager")(TOKENS)[0], expected)


@only(CONVEYER)
@only_the_original
@pytest.mark.parametrize(
    "settings",
    [
        {"dropout": 0.2, "grad_checkpointing": True},
        {"causal_belt_only": True, "use_thought_highway": False},
        {"use_elastic_planning": False, "spawn_noise_std": 0.0},
        {"belt_size": 1},
        {"front_conveyer_slots": 9},
        {"max_seq_len": 32768, "rope_theta": 5e5},
    ],
    ids=str,
)
def test_conveyer_is_recognised_with_any_setting(source, settings):
    assert not patch(CONVEYER.build(source, **settings)).left_alone


@only(CONVEYER)
def test_conveyer_gains_generation_and_its_repair(model):
    ours, far = CONVEYER.ours_like(model), torch.tensor([3000])
    assert "rotary angles" in str(patch(model))
    assert torch.equal(model.generate(TOKENS, 5, seed=1), ours.generate(TOKENS, 5, seed=1))
    assert_close(model.bfloat16().rope.get_cos_sin(far)[0], ours.rope.get_cos_sin(far)[0])


@only(FIELD)
@only_the_original
@pytest.mark.parametrize("settings", [{"d": 4}, {"J": 2, "K": 1}], ids=str)
def test_the_n_transformer_is_repaired_until_unpatched(source, settings):
    model = FIELD.build(source, **settings)
    assert "passing labels" in str(patch(model))
    assert model.double()(TOKENS, TOKENS)["loss"].isfinite()
    unpatch(model.float())
    with pytest.raises((RuntimeError, StopIteration)):
        model(TOKENS, TOKENS)


@only(FIELD)
@pytest.mark.parametrize("part", ["gate", "pf_core"])
def test_a_hook_in_the_coupler_still_runs_for_every_token(model, part):
    calls = []
    model.coupler.get_submodule(part).register_forward_hook(lambda *_: calls.append(None))
    assert list(patch(model).called) == [f"coupler.{part}"]
    model(TOKENS)
    assert len(calls) == TOKENS.shape[1]


def test_torch_norms_are_swapped_where_the_kernel_runs(device):
    class Shifted(nn.RMSNorm):
        def forward(self, x):
            return super().forward(x) + 1

    model = nn.Sequential(nn.RMSNorm(6), nn.RMSNorm((3, 6), 1e-3, False), Shifted(6))
    model, x = unsettle(model).to(device), torch.randn(2, 3, 6, device=device)
    expected = model(x)
    assert bool(patch(copy.deepcopy(model)).changed) == (device.type == "cuda")
    with slotfuse.use_backend("kernel"):
        report = patch(model)
        actual = model(x)
    assert (list(report.changed), list(report.left_alone)) == (["0", "1"], ["2"])
    assert_close(actual, expected)
    assert_all_close(gradients(model, actual[0, 0, 0]), gradients(model, expected[0, 0, 0]))
    assert unpatch(model) == ["0", "1"]
    assert type(model[0]) is nn.RMSNorm


@pytest.mark.parametrize("force", [False, True])
def test_a_lookalike_is_left_alone(force):
    module = type("Lookalike", (nn.Module,), {})()
    module.lm, module.coupler, module.losses = nn.Identity(), nn.Identity(), nn.Identity()
    assert "does not have the original's methods" in patch(module, force=force).left_alone[""]
    assert type(module).__bases__ == (nn.Module,)


@only(CDM)
def test_bad_calls(model):
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got dict"):
        patch({})
    with pytest.raises(TypeError, match="force must be True or False, got 'no'"):
        patch(model, force="no")
    patch(model)
    subclassed(model.blocks[0])
    with pytest.raises(ValueError, match=r"blocks\.0 has had its class changed again"):
        unpatch(model)
    assert isinstance(model, cdm.CDMLanguageModelV2)


def test_a_patched_model_streams_and_holds_a_conversation(model):
    slotfuse.patch(model)
    prompts, cache = torch.randint(3, (2, 3)), model.new_cache()
    streamed = torch.stack([*model.stream(prompts, 2, top_p=0.9, seed=1, cache=cache)], 1)
    first = model.generate(prompts, 2, top_p=0.9, seed=1)
    assert torch.equal(streamed, first[:, 3:])
    second = model.generate(prompts[:, :1], 1, cache=cache)
    assert torch.equal(torch.stack(cache.tokens), torch.cat([first, second], 1))
