"""Ties and derived tables, through every loader."""

import copy
import pickle

import pytest
import torch
from loading_routes import assign, each_route
from parity import unsettle
from small_models import small_cdm

from slotfuse.models.small_transformer import SmallTransformer, SmallTransformerConfig
from slotfuse.nn import RMSNormRotary

pytestmark = pytest.mark.usefixtures("nan_filled_allocations")


def small_transformer():
    return unsettle(SmallTransformer(SmallTransformerConfig(29, 8, 1, 2, 8, 12)))


@each_route
def test_cdm_is_the_saved_model(load, tmp_path):
    saved, tokens = unsettle(small_cdm(n_layers=1)), small_cdm.tokens(2, 7)
    expected = saved(tokens)[0]
    model = load(lambda: small_cdm(n_layers=1), saved, tmp_path)
    assert model.head.weight is model.embed.weight
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert torch.equal(model(tokens)[0], expected)


@each_route
def test_rotary_tables_are_rebuilt(load, tmp_path):
    def build():
        return torch.nn.ModuleList([small_transformer(), RMSNormRotary(8, 16)])

    saved, tokens, q = unsettle(build()), small_cdm.tokens(2, 7), torch.randn(1, 5, 2, 8)
    expected = saved[0](tokens)[1], saved[1](q, q)[0]
    loaded = load(build, saved, tmp_path)
    assert torch.equal(loaded[0](tokens)[1], expected[0])
    assert torch.equal(loaded[1](q, q)[0], expected[1])


def test_a_model_that_was_untied_stays_so(tmp_path):
    saved, tokens = small_cdm(), small_cdm.tokens(2, 7)
    saved.head.weight = torch.nn.Parameter(torch.randn_like(saved.head.weight))
    for model in assign(small_cdm, saved, tmp_path), copy.deepcopy(saved).double().float():
        assert torch.equal(model(tokens)[0], saved(tokens)[0])


def test_assigning_keeps_a_frozen_tie_frozen():
    model = small_cdm().requires_grad_(False)
    model.load_state_dict(small_cdm().state_dict(), assign=True)
    assert not model.head.weight.requires_grad


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_keeps_its_tie(clone):
    model = clone(small_cdm())
    assert model.head.weight is model.embed.weight


def test_a_cast_leaves_a_model_on_the_meta_device():
    with torch.device("meta"):
        model, tokens = small_cdm().bfloat16(), torch.zeros(2, 5).long()
    assert model.blocks[0].self_attn.rope.cos.dtype == torch.float32
    assert model(tokens)[0].shape == (2, 5, 29)
