"""Unpatched models of each family: the authors' where they are at hand, and plain ones always."""

import importlib.util
import inspect
import sys
from collections.abc import Callable
from contextlib import contextmanager
from importlib import import_module
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from parity import assert_all_close, gradients
from small_models import small_cdm, small_conveyer, small_n_transformer

from slotfuse import models, patch
from slotfuse.patching.families import kinds_of, known_versions
from slotfuse.patching.record import record
from slotfuse.testing import assert_close

TOKENS = torch.tensor([[3, 1, 4, 1, 5, 9, 2], [6, 5, 3, 5, 8, 9, 7]])


def _miss(logits, targets):
    return F.cross_entropy(logits.flatten(0, -2), targets.flatten())


def _cdm_loss(model):
    logits, aux_loss = model(TOKENS[:, :-1])
    return _miss(logits, TOKENS[:, 1:]) + aux_loss


def _belt_loss(model):
    logits, cache = model.forward_causal_and_cache(TOKENS, 2)
    loss, belt = _miss(logits[:, :-1], TOKENS[:, 1:]), model.init_empty_belt(2, 2, TOKENS.device)
    for tick in 2, 3, 4:
        out = model.forward_belt(belt, cache)
        loss = loss + _miss(out.logits, TOKENS[:, 1:])
        cache = model.append_committed_token(TOKENS[:, tick], cache)
        belt = model.shift_belt_left(out, tick)
    return loss


def _field_loss(model):
    """Of one row, since the original's rows affect each other."""
    return _miss(model(TOKENS[:1, :-1])["logits"], TOKENS[:1, 1:])


class Family(NamedTuple):
    name: str
    original: str
    plain: str
    build: Callable
    loss_through_the_authors_methods: Callable

    def loss(self, model):
        torch.manual_seed(1)
        return self.loss_through_the_authors_methods(model)

    def ours_like(self, model):
        """slotfuse's own model, with the weights of `model`."""
        ours = self.build(getattr(models, self.name))
        ours.load_state_dict(model.state_dict())
        return ours


def _cdm(source, **settings):
    return small_cdm(source, **{"n_layers": 1} | settings)


def _conveyer(source, **settings):
    torch.manual_seed(0)
    sizes = {"n_layers": 1, "max_seq_len": 32, "front_conveyer_slots": 2}
    sizes["belt_size"] = TOKENS.shape[1] - 1  # `_belt_loss` scores each slot on one of them
    return small_conveyer(source, **sizes | settings)


CDM = Family("cdm", "cdm_model_v2", "bench.plain.cdm", _cdm, _cdm_loss)
CONVEYER = Family("conveyer", "conveyer.model", "plain_conveyer", _conveyer, _belt_loss)
FIELD = Family(
    "n_transformer", "n_transformer", "plain_n_transformer", small_n_transformer, _field_loss
)
FAMILIES = {family.name: family for family in (CDM, CONVEYER, FIELD)}


@contextmanager
def known(family, source):
    """Makes `source` one more known version of `family`, as recording it would."""
    versions = record(family.name, source)
    added = [kind for kind in kinds_of(family.name) if kind.name in versions]
    for kind in added:
        known_versions()[kind].append(versions[kind.name])
    try:
        yield source
    finally:
        for kind in added:
            known_versions()[kind].pop()


@contextmanager
def source_of(family, which, request):
    """The Python module that holds the "plain" or the "original" classes, which `patch` knows."""
    if which == "original":
        request.getfixturevalue("originals")
        yield import_module(family.original)
    else:
        with known(family, import_module(family.plain)) as source:
            yield source


@pytest.fixture(params=FAMILIES.values(), ids=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(params=["plain", "original"])
def source(request, family):
    with source_of(family, request.param, request) as module:
        yield module


@pytest.fixture
def model(family, source):
    return family.build(source)


FIXTURES = family, source, model
"""Together they run a test on each family's plain model and on its original."""


def only(*families):
    return pytest.mark.parametrize("family", families, ids=[family.name for family in families])


def imported(text, path, monkeypatch):
    """The module that `text` gives when it is written to `path` and imported."""
    path.write_text(text, "utf-8")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, path.stem, module)
    spec.loader.exec_module(module)
    return module


def text_of(source, old="", new=""):
    text = inspect.getsource(source)
    assert old in text
    return text.replace(old, new) if old else text


def subclassed(module, **members):
    module.__class__ = type("Edited", (type(module),), members)


def outcome(family, model):
    loss = family.loss(model)
    return {"loss": loss.detach(), **gradients(model, loss)}


def assert_same_outcome(actual, expected):
    """Ours gives a zero gradient to some parameters that the original gives none."""
    assert_all_close({name: actual[name] for name in expected}, expected)
    for name in actual.keys() - expected.keys():
        assert_close(actual[name], torch.zeros_like(actual[name]), 0)


def patched_alike(family, model, **options):
    """Patch `model`, check that its loss and gradients stay as they were, and return the report."""
    expected = outcome(family, model)
    report = patch(model, **options)
    assert_same_outcome(outcome(family, model), expected)
    return report


def doubted(report):
    """The modules that were left alone, other than slotfuse's own and PyTorch's norms."""
    usual = "already runs slotfuse's code", "is as fast without a GPU"
    left_alone = report.left_alone.items()
    return {name: why for name, why in left_alone if not any(words in why for words in usual)}
