"""What V3 adds to V2: a rate for each slot, and the load-balancing loss."""

import inspect
from dataclasses import asdict
from types import ModuleType

import pytest
import torch
from cdm_samples import Shapes, assert_same_loss, hook, lora, loss_from_logits, uncached
from parity import assert_all_close, gradients, recorded
from patch_samples import doubted
from small_models import small_cdm_v3
from torch.utils._pytree import tree_leaves

import slotfuse
from slotfuse.models import (
    CDMConfigV3,
    CDMLanguageModelV2,
    CDMLanguageModelV3,
    CheckpointError,
    cdm,
)
from slotfuse.testing import assert_close


@pytest.fixture
def original(originals):
    return pytest.importorskip("cdm_model_v3")


def recorded_model():
    recording = recorded("cdm_v3")
    model = CDMLanguageModelV3(CDMConfigV3(**recording["config"]))
    model.load_state_dict(recording["model_state"])
    return model, recording


def test_equals_the_recording(backend, device):
    model, recording = recorded_model()
    tokens = recording["tokens"].to(device)
    logits, aux_loss = model.to(device)(tokens[:, :-1])
    assert_close(logits, recording["logits"])
    assert_close(aux_loss, recording["aux_loss"])
    loss = model(tokens[:, :-1], targets=tokens[:, 1:])
    assert_close(loss, recording["loss"])
    assert_all_close(gradients(model, loss), recording["gradients"])


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda *_: None, ""),
        (hook, "blocks.0.cdm"),
        (hook, "blocks.1"),
        (lora, "blocks.0.cdm.route"),
    ],
)
@pytest.mark.parametrize("sizes", [{}, {"entropy_reg": 0.0}, {"lbl_coeff": 0.0}], ids=str)
def test_equals_the_original(original, sizes, change, name):
    ours, theirs = (small_cdm_v3(source, **sizes) for source in (cdm, original))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    change(ours, name)
    change(theirs, name)
    tokens, targets = small_cdm_v3.tokens(2, 3, 12)
    for loss in ours(tokens, targets=targets), loss_from_logits(ours, tokens, targets):
        assert_same_loss(ours, loss, theirs, loss_from_logits(theirs, tokens, targets))


def test_methods_of_the_parts_equal_the_originals(original):
    ours, theirs = (small_cdm_v3(source) for source in (cdm, original))
    x, state = torch.randn(2, 7, 24), torch.randn(2, 5, 24)
    calls = [
        lambda block: block(x),
        lambda block: block(x, return_slots=True),
        lambda block: block.cdm.compute_gates_and_route(x),
        lambda block: block.cdm.step(x[:, 0], state),
        lambda block: block.forward_step(x[:, :1], state, None, 0),
    ]
    for call in calls:
        results = (tree_leaves(call(model.blocks[0])) for model in (ours, theirs))
        for mine, other in zip(*results, strict=True):
            assert_close(mine, other)
    for probs in torch.randn(3, 7, 5).softmax(-1), torch.full((3, 7, 5), 0.2):
        assert_close(cdm.load_balancing_loss(probs), original.load_balancing_loss(probs))
    assert ours.get_alpha_stats() == theirs.get_alpha_stats()
    assert vars(CDMConfigV3()) == vars(original.CDMConfigV3())


def test_patch_gives_the_original_all_of_our_paths(original):
    ours = small_cdm_v3()
    theirs = small_cdm_v3(original)
    tokens, targets = small_cdm_v3.tokens(2, 2, 7)
    expected = gradients(theirs, loss_from_logits(theirs, tokens, targets))
    assert not doubted(slotfuse.patch(theirs))
    assert isinstance(theirs, CDMLanguageModelV3)
    assert_all_close(gradients(theirs, theirs(tokens, targets=targets)), expected)
    runs = []
    for model in ours, theirs:
        with Shapes() as shapes:
            model(tokens, targets=targets)
            model.generate_fast(tokens, 3, top_k=1)
        runs.append(shapes.seen)
    assert runs[0] == runs[1]
    slotfuse.unpatch(theirs)
    assert_all_close(gradients(theirs.train(), loss_from_logits(theirs, tokens, targets)), expected)


def test_force_knows_v3_without_its_source(original):
    source = ModuleType(original.__name__)
    exec(inspect.getsource(original), vars(source))
    model = small_cdm_v3(source)
    assert not doubted(slotfuse.patch(model, force=True))
    assert isinstance(model, CDMLanguageModelV3)


def test_cached_generation_is_exact(device):
    model, recording = recorded_model()
    tokens = model.to(device).generate_fast(recording["tokens"][:, :28].to(device), 16, top_k=1)
    assert_close(tokens, recording["greedy"])
    model.head.weight = torch.nn.Parameter(torch.randn_like(model.head.weight))
    prompt = tokens[0, :5]
    assert torch.equal(model.double().generate(prompt[None], 9, 0)[0], uncached(model, prompt, 9))


def test_the_terms_and_their_counts(device):
    model = small_cdm_v3().double().to(device)
    tokens, targets = small_cdm_v3.tokens(2, 3, 9, device=device)
    targets[0, 4:] = targets[1, :3] = -100
    whole = model(tokens, targets=targets, return_terms=True)
    assert (whole.n_targets, whole.counts["sequences"]) == (19, 3)
    assert whole.counts["wins"].sum(1).tolist() == [22, 22]
    assert_close(sum(whole.terms.values()), model(tokens, targets=targets), 1e-12)
    with pytest.raises(ValueError, match="return_terms=True needs targets"):
        model(tokens, return_terms=True)


def test_padding_enters_no_loss(device):
    model = small_cdm_v3().double().to(device)
    tokens, targets = small_cdm_v3.tokens(2, 2, 9, device=device)
    mask = torch.ones_like(tokens)
    mask[0, :3] = mask[1] = 0
    padded = model(tokens, targets=targets, attention_mask=mask)
    assert_same_loss(model, padded, model, model(tokens[:1, 3:], targets[:1, 3:]), 1e-9)
    assert model(tokens, targets=targets, attention_mask=0 * mask) == 0


def test_per_sample_gradients():
    model, (tokens, targets) = small_cdm_v3(), small_cdm_v3.tokens(2, 2, 1, 6)
    grad = torch.func.grad(lambda weights, *args: torch.func.functional_call(model, weights, args))
    actual = torch.vmap(grad, (None, 0, 0))(dict(model.named_parameters()), tokens, targets)
    expected = gradients(model, model(tokens[1], targets[1]))
    assert_all_close({name: rows[1] for name, rows in actual.items()}, expected)


def test_compiles_whole():
    torch.compiler.reset()
    model, (tokens, targets) = small_cdm_v3(dropout=0.2), small_cdm_v3.tokens(2, 2, 6)
    losses = []
    for run in model, torch.compile(model, fullgraph=True, backend="eager"):
        torch.manual_seed(1)
        losses.append(run(tokens, targets=targets))
    assert_same_loss(model, losses[0], model, losses[1])


def test_v5_has_the_authors_size_and_can_start_on_the_meta_device():
    with torch.device("meta"):
        v5 = CDMLanguageModelV3(CDMConfigV3(d_model=512, n_layers=12, d_ff=2048))
        model = small_cdm_v3()
    assert v5.param_count() == 85_728_652
    model.to_empty(device="cpu").reset_parameters()
    assert model.get_alpha_stats()["layer_1"]["slot_4"] == 0.6225


def test_a_checkpoint_in_the_authors_layout_opens_as_v3_only(tmp_path):
    model, path = small_cdm_v3(dropout=0.1), tmp_path / "model.pt"
    config = asdict(model.cfg) | {"architecture": "CDM_V3", "batch_size": 8, "lr": 3e-4}
    del config["dropout"]
    torch.save({"step": 1, "model_state": model.state_dict(), "config": config}, path)
    loaded = CDMLanguageModelV3.from_checkpoint(path)
    assert loaded.cfg == model.cfg
    assert_all_close(loaded.state_dict(), model.state_dict(), 0)
    with pytest.raises(CheckpointError, match=r"unexpected: blocks\.0\.cdm\.log_alpha"):
        CDMLanguageModelV2.from_checkpoint(path)
