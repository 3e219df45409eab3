"""`patch` keeps an edited gate rule, and still gives its model the slot-free path and the cache."""

import copy
import pickle

import pytest
import torch
from cdm_samples import Shapes, uncached
from patch_samples import (
    CDM,
    TOKENS,
    assert_same_outcome,
    imported,
    outcome,
    patched_alike,
    source_of,
    subclassed,
    text_of,
)
from small_models import small_cdm, small_cdm_v3

from slotfuse import patch, unpatch

RULES = {"plain": "self.route(h).softmax(-1) * self.eta(h).sigmoid()", "original": "w * eta"}
MEMORY = "blocks.0.cdm"


@pytest.fixture(params=RULES)
def with_rule(request, tmp_path, monkeypatch):
    """Builds a model from a copy of the file in which `compute_gates` returns something else."""
    with source_of(CDM, request.param, request) as source:

        def build(rule):
            text = text_of(source, f"return {RULES[request.param]}", f"return {rule}")
            return CDM.build(imported(text, tmp_path / "edited.py", monkeypatch))

        yield build


@pytest.mark.parametrize(
    ("rule", "cached"),
    [
        ("torch.sigmoid(self.route(h))", True),
        ("(2 * self.route(h)).softmax(-1).square()", True),
        ("self.route(h).cumsum(1).sigmoid()", False),
    ],
)
@pytest.mark.parametrize("force", [False, True])
def test_an_edited_rule_is_kept_and_builds_no_slots(with_rule, rule, cached, force):
    model = with_rule(rule)
    report = patched_alike(CDM, model, force=force)
    assert list(report.kept) == [f"{MEMORY}.compute_gates"]
    assert not report.left_alone
    assert not report.forced
    assert_same_outcome(outcome(CDM, pickle.loads(pickle.dumps(model))), outcome(CDM, model))
    with Shapes() as run:
        model(TOKENS)
    assert (*TOKENS.shape, small_cdm.sizes["K"], small_cdm.sizes["d_model"]) not in [
        shape for _, shape in run.seen
    ]

    with Shapes() as run:
        text = model.double().generate(TOKENS[:1, :3], 4, temperature=0)
    embedded = [shape[1] for op, shape in run.seen if op is torch.ops.aten.embedding.default]
    assert (embedded[-1] == 1) == cached
    assert torch.equal(text[0], uncached(model, TOKENS[0, :3], 4))


@pytest.mark.parametrize(
    ("rule", "reason"),
    [
        ("self.route(h).tanh()", "not always from 0 to 1"),
        ("1.1 * self.route(h).softmax(-1)", "not always from 0 to 1"),
        ("self.eta(h).sigmoid().expand(-1, -1, self.K)[:1]", "not one number for each token"),
    ],
)
def test_a_rule_that_ours_cannot_take_is_left_alone(with_rule, rule, reason):
    assert reason in patch(with_rule(rule)).left_alone[MEMORY]


@pytest.mark.parametrize("scale", [-1, 3])
def test_gates_that_leave_their_range_later_are_refused_with_the_way_out(with_rule, scale):
    model = with_rule("self.route(h).sigmoid() * getattr(self, 'scale', 1)").eval()
    original = copy.deepcopy(model)
    patch(model)
    model.blocks[0].cdm.scale = original.blocks[0].cdm.scale = scale
    with pytest.raises(ValueError, match=r"from 0 to 1.*slotfuse\.unpatch"):
        model(TOKENS)
    unpatch(model.blocks[0].cdm)
    assert_same_outcome(outcome(CDM, model), outcome(CDM, original))


def test_a_rule_of_v3_that_calls_the_authors_is_kept(originals):
    source = pytest.importorskip("cdm_model_v3")
    model = small_cdm_v3(source)
    rule = source.CompetitiveDockingMemoryV3.compute_gates_and_route
    subclassed(model.blocks[0].cdm, compute_gates_and_route=lambda self, h: rule(self, 2 * h))
    assert list(patched_alike(CDM, model).kept) == [f"{MEMORY}.compute_gates_and_route"]
