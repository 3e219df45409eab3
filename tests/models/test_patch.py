"""`patch` on CDM, the original or else a plain one of the same layout, and on PyTorch's norm."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from cdm_samples import hook, lora, override, parametrize, random_tokens, small_model, wrap
from judging import assert_close
from parity import assert_all_close, gradients, recorded, unsettle
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import slotfuse
from bench.plain import cdm as plain_cdm
from slotfuse import patch, unpatch
from slotfuse.models import cdm
from slotfuse.models.cdm.folding import can_skip_slots, fold

PARTS = ["", ".cdm", ".self_attn", ".self_attn.rope", ".slot_xattn", ".ffn"]


@pytest.fixture(params=["plain", "original"])
def source(request):
    if request.param == "plain":
        return plain_cdm
    request.getfixturevalue("originals")
    import cdm_model_v2

    return cdm_model_v2


@pytest.fixture
def model(source):
    return small_model(source, n_layers=1, dropout=0.1)


def loss_of(model, tokens):
    torch.manual_seed(1)
    logits, aux_loss = model(tokens[:, :-1])
    return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()) + aux_loss


def patched_alike(model):
    """Patch `model`, check that its loss and gradients stay as they were, and return the report."""
    tokens = random_tokens(2, 9)
    before = loss_of(model, tokens)
    expected = gradients(model, before)
    report = patch(model)
    after = loss_of(model, tokens)
    assert_close(after, before)
    assert_all_close(gradients(model, after), expected)
    return report


def edit(module, **members):
    module.__class__ = type("Edited", (type(module),), members)


def test_equals_the_recording_before_and_after(source, device):
    recording = recorded("cdm")
    model = source.CDMLanguageModelV2(source.CDMConfigV2(**recording["config"]))
    model.load_state_dict(recording["model_state"])
    for change in patch, unpatch:
        change(model.to(device))
        loss = loss_of(model, recording["tokens"].to(device))
        assert_close(loss, recording["loss"])
        assert_all_close(gradients(model, loss), recording["gradients"])


def test_every_part_is_changed_and_the_block_folds(model):
    report = patched_alike(model)
    assert list(report.changed) == ["", *(f"blocks.0{part}" for part in PARTS)]
    assert not report.left_alone
    assert can_skip_slots(model.blocks[0])
    assert fold(model.blocks[0]) is not None
    assert type(model).generate_fast is cdm.CDMLanguageModelV2.generate
    assert "generate_fast no longer drops" in str(report)


def test_nothing_but_the_classes_changes(model):
    def held():
        return [*model.modules(), *model.state_dict(keep_vars=True).values()]

    before, values = held(), copy.deepcopy(model.state_dict())
    classes, random_state = [type(m) for m in model.modules()], torch.get_rng_state()
    model.blocks[0].ffn.eval()
    modes = [module.training for module in model.modules()]
    patch(model)
    assert all(old is new for old, new in zip(before, held(), strict=True))
    assert all(isinstance(m, cls) for m, cls in zip(model.modules(), classes, strict=True))
    assert_all_close(model.state_dict(), values, 0)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)
    assert [module.training for module in model.modules()] == modes

    patched = [type(module) for module in model.modules()]
    assert not patch(model).changed
    assert [type(module) for module in model.modules()] == patched
    assert len(unpatch(model)) == 7
    assert [type(module) for module in model.modules()] == classes
    assert unpatch(model) == []


def test_fifty_steps_with_an_existing_optimizer_follow_the_unpatched_model(model):
    batches, curves = random_tokens(5, 2, 9), []
    for trained in copy.deepcopy(model), model:
        optimizer, losses = torch.optim.AdamW(trained.parameters(), lr=3e-3), []
        if trained is model:
            patch(model)
        for step in range(50):
            optimizer.zero_grad()
            losses.append(loss_of(trained, batches[step % 5]))
            losses[-1].backward()
            optimizer.step()
        curves.append(torch.stack(losses))
    assert_close(*curves)
    assert curves[1][-5:].mean() < 0.7 * curves[1][:5].mean()


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_patched_and_has_its_own_weights(model, duplicate):
    original_class, tokens = type(model), random_tokens(2, 9)
    patch(model)
    twin, expected = duplicate(model), loss_of(model, tokens)
    unsettle(model)
    assert type(twin) is type(model)
    assert twin.head.weight is twin.embed.weight
    assert_close(loss_of(twin, tokens), expected, 0)
    unpatch(twin)
    assert type(twin) is original_class
    assert b"slotfuse" not in pickle.dumps(twin)


def test_blocks_inside_any_module(source):
    blocks = small_model(source).blocks
    holder = nn.ModuleDict(
        {"first": blocks[0], "rest": nn.Sequential(checkpoint_wrapper(blocks[1]))}
    )
    report = patch(holder)
    assert len(report.changed) == 2 * len(PARTS)
    assert all(isinstance(block, cdm.CDMBlockV2) for block in blocks)


def _after(method, then):
    """Edits `method` so that its result goes through ``then(self, result)``."""

    def change(module):
        base = getattr(type(module), method)

        def gates(self, h):
            return then(self, base(self, h))

        def forward(self, x):
            return then(self, base(self, x))

        edit(module, **{method: forward if method == "forward" else gates})

    return change


def _learned_scale(memory):
    memory.alpha = nn.Parameter(torch.ones(memory.K))
    _after("compute_gates", lambda self, gates: gates * self.alpha)(memory)


def _scale_of_one(memory):
    memory.warm_up = 1.0
    base = type(memory).compute_gates
    edit(memory, compute_gates=lambda self, h: base(self, h) * getattr(self, "warm_up", 1))


def _extra_argument(memory):
    base = type(memory).forward
    edit(memory, forward=lambda self, h, state=None: base(self, h))


def _record(self, gates):
    self.last_gates = gates.detach()
    return gates


def _mute_late_tokens(self, out):
    return out * (torch.arange(out.shape[1]) < 10)[:, None]


EDITS = {
    "rescaled gate": ("cdm", _after("compute_gates", lambda _, g: 0.99 * g), "other results"),
    "learned scale": ("cdm", _learned_scale, "other results"),
    "scale that is 1 for now": ("cdm", _scale_of_one, "uses self.warm_up"),
    "stopped gradient": ("cdm", _after("compute_gates", lambda _, g: g.detach()), "gradients"),
    "kept gates": ("cdm", _after("compute_gates", _record), "changes last_gates"),
    "extra argument": ("cdm", _extra_argument, "other arguments"),
    "training only": ("ffn", _after("forward", lambda m, y: y * (1 + m.training)), "results"),
    "evaluation only": ("ffn", _after("forward", lambda m, y: y * (2 - m.training)), "results"),
    "long inputs only": ("self_attn", _after("forward", _mute_late_tokens), "other results"),
    "instance forward": ("slot_xattn", lambda m: override(m, ""), "replaced on the instance"),
}


@pytest.mark.parametrize(("part", "change", "reason"), EDITS.values(), ids=EDITS)
def test_an_edited_part_is_left_alone_and_still_acts(model, part, change, reason):
    module = model.blocks[0].get_submodule(part)
    change(module)
    edited = type(module)
    report = patched_alike(model)
    assert list(report.left_alone) == [f"blocks.0.{part}"]
    assert reason in report.left_alone[f"blocks.0.{part}"]
    assert reason in str(report)
    assert type(module) is edited
    assert "blocks.0" in report.changed


def test_an_edited_block_keeps_its_forward_over_patched_parts(model):
    base = type(model.blocks[0]).forward
    edit(model.blocks[0], forward=lambda self, x, return_slots=False: base(self, 2 * x))
    report = patched_alike(model)
    assert "other results" in report.left_alone["blocks.0"]
    assert "blocks.0.cdm" in report.changed


def test_additions_that_the_forward_does_not_use_are_kept(model):
    edit(model, reset_parameters=lambda self: "mine", size=property(lambda self: self.width))
    model.width, model.device, model.cfg.shape = 3, "cpu", "a name that the forward uses otherwise"
    assert "" in patch(model).changed
    assert (model.reset_parameters(), model.size) == ("mine", 3)


@pytest.mark.parametrize(
    "name", ["cdm", "cdm.write_proj", "slot_xattn.k_proj", "self_attn.rope", "norm_sa"]
)
def test_a_hook_is_reported_and_not_bypassed(model, name):
    calls = []
    hook(model, f"blocks.0.{name}")
    model.blocks[0].get_submodule(name).register_forward_hook(lambda *_: calls.append(None))
    assert list(patch(copy.deepcopy(model)).called) == [f"blocks.0.{name}"]
    assert not calls
    patched_alike(model)


@pytest.mark.parametrize("change", [lora, wrap, parametrize])
def test_adapters_before_and_after_patching(model, change):
    change(model, "blocks.0.slot_xattn.q_proj")
    change(model, "blocks.0.slot_xattn.v_proj")
    unpatched, tokens = copy.deepcopy(model), random_tokens(2, 9)
    assert not patched_alike(model).left_alone
    for either in model, unpatched:
        change(either, "blocks.0.self_attn.k_proj")
    assert_close(loss_of(model, tokens), loss_of(unpatched, tokens))


@pytest.mark.parametrize(
    "setting",
    [
        torch.inference_mode,
        torch.no_grad,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
    ],
)
def test_the_callers_modes_do_not_matter(model, setting):
    with setting():
        assert not patch(model).left_alone


@pytest.mark.parametrize("target", [torch.bfloat16, torch.float64, "meta"])
def test_the_weights_dtype_and_device_do_not_matter(model, target):
    assert not patch(model.to(target)).left_alone


def test_unpatching_after_a_cast(model):
    patch(model)
    unpatch(model.bfloat16())
    assert model(random_tokens(2, 5))[0].dtype == torch.bfloat16


def test_a_patched_model_compiles_whole():
    torch.compiler.reset()
    model, tokens = small_model(plain_cdm, n_layers=1), random_tokens(2, 9)
    expected = model(tokens)[0]
    patch(model)
    assert_close(torch.compile(model, fullgraph=True, backend="eager")(tokens)[0], expected)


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


def test_the_report_groups_layers():
    text = str(patch(small_model(plain_cdm)))
    assert "  (model): CDMLanguageModelV2\n  blocks.* (2): CDMBlockV2\n" in text
    assert "found no part" in str(patch(nn.Linear(2, 2)))
    assert set(patch(small_model()).left_alone.values()) == {"it already runs slotfuse's code"}


def test_a_lookalike_is_left_alone():
    module = nn.Module()
    module.lm, module.coupler, module.losses = nn.Identity(), nn.Identity(), nn.Identity()
    assert "could not be probed" in patch(module).left_alone[""]
    assert type(module) is nn.Module


def test_bad_calls():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got dict"):
        patch({})
    model = small_model(plain_cdm, n_layers=1)
    patch(model)
    edit(model.blocks[0])
    with pytest.raises(ValueError, match=r"blocks\.0 has had its class changed again"):
        unpatch(model)
    assert isinstance(model, cdm.CDMLanguageModelV2)


def test_a_copy_with_its_own_targets_is_left_alone(model):
    base = type(model)

    def forward(self, idx, targets=None):
        logits, aux_loss = base.forward(self, idx)
        return (logits, aux_loss) if targets is None else logits.sum()

    edit(model, forward=forward)
    assert "other arguments" in patched_alike(model).left_alone[""]


def test_a_generate_that_stops_at_an_end_token_is_left_alone(model):
    base = type(model)

    def generate(self, idx, max_new, temperature=1.0, top_k=50):
        for _ in range(max_new):
            idx = base.generate(self, idx, 1, temperature, top_k)
            if (idx[:, -1] == 0).all():
                break
        return idx

    edit(model, generate=generate)
    assert "can leave a loop early" in patched_alike(model).left_alone[""]


@pytest.mark.parametrize("source", ["original"], indirect=True)
def test_an_override_that_passes_the_probe_is_kept(model):
    base = type(model)

    def generate(self, idx, max_new, temperature=1.0, top_k=50):
        return base.generate(self, idx, min(max_new, 5), temperature, top_k)

    edit(model, generate=generate)
    assert "" in patch(model).changed
    assert model.generate(random_tokens(1, 2), 9).shape == (1, 7)
