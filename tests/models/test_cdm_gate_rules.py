"""A user's own gate rule builds no slots, and keeps the cache if it looks at one token only."""

from types import MethodType

import pytest
import torch
import torch.nn.functional as F
from cdm_samples import Shapes, assert_same_loss, uncached
from parity import unsettle
from small_models import small_cdm

from slotfuse.models import cdm


def independent(memory, h):
    return memory.route(h).sigmoid()


def hard(memory, h):
    """One gate is exactly 1, and the gradient passes straight through."""
    soft = memory.route(h).softmax(-1)
    return F.one_hot(soft.argmax(-1), memory.K) + (soft - soft.detach())


def cumulative(memory, h):
    return memory.route(h).cumsum(1).sigmoid()


def by_position(memory, h):
    late = torch.arange(h.shape[1], device=h.device)[:, None] > 6
    return (memory.route(h) + 3 * late).sigmoid()


def with_rule(rule, version):
    if version == 2:
        model, name, method = small_cdm(), "compute_gates", rule
    else:
        model = unsettle(cdm.CDMLanguageModelV3(cdm.CDMConfigV3(**small_cdm.sizes)))
        name, method = "compute_gates_and_route", lambda m, h: (rule(m, h), m.route(h).softmax(-1))
    first, second = (block.cdm for block in model.blocks)
    first.__class__ = type("Own", (type(first),), {name: method})
    setattr(second, name, MethodType(method, second))
    return model


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    ("rule", "tolerance"), [(independent, 1e-4), (cumulative, 1e-4), (hard, 1e-3)]
)
def test_training_builds_no_slots(rule, tolerance, version, backend, device):
    model = with_rule(rule, version).to(device)
    tokens, targets = small_cdm.tokens(2, 2, 7, device=device)
    with Shapes() as run:
        loss = model(tokens, targets=targets)
    assert (2, 7, 5, 24) not in [shape for _, shape in run.seen]
    for block in model.blocks:
        block.cdm.register_forward_hook(lambda *_: None)
    assert_same_loss(model, loss, model, model(tokens, targets=targets), tolerance)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("rule", [independent, hard, cumulative, by_position])
def test_generation_is_exact_and_cached_if_it_can_be(rule, version):
    model, prompt = with_rule(rule, version).double(), small_cdm.tokens(4)
    model.head.weight = torch.nn.Parameter(torch.randn_like(model.head.weight))
    with Shapes() as run:
        tokens = model.generate(prompt[None], 7, temperature=0)
    assert torch.equal(tokens[0], uncached(model, prompt, 7))
    embedded = [shape[1] for op, shape in run.seen if op is torch.ops.aten.embedding.default]
    assert (embedded[-1] == 1) == (rule in (independent, hard))
