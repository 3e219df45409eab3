"""`patch` on the `GatedSlotAttention` layer of flash-linear-attention, where that is installed."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

import slotfuse
from slotfuse.testing import assert_close

source = pytest.importorskip("fla.layers.gsa")


def reference_op(*, state_v_first, cu_seqlens, **inputs):
    from fla.ops.gsa.naive import naive_recurrent_gsa

    return naive_recurrent_gsa(**inputs)


def norm_and_project(x, gain, shift, weight, bias, eps):
    return F.linear(F.rms_norm(x, gain.shape, gain, eps), weight, bias)


@pytest.fixture
def layers(monkeypatch):
    """FLA's layer on its reference, and a patched copy. PyTorch stands in for its other kernels."""
    plain = source.GatedSlotAttention(
        hidden_size=16, num_heads=4, num_kv_heads=2, num_slots=3, feature_map="relu", layer_idx=0
    )
    patched = copy.deepcopy(plain)
    report = slotfuse.patch(patched)
    assert report.changed == {"": "GatedSlotAttention"}, report
    for scope in (vars(source), type(patched).forward.__globals__):
        monkeypatch.setitem(scope, "rms_norm_linear", norm_and_project)
    for name in ("chunk_gsa", "fused_recurrent_gsa"):
        monkeypatch.setattr(source, name, reference_op)
    return plain, patched


@pytest.mark.parametrize("length", [5, 70], ids=["recurrent", "chunked"])
def test_outputs_and_gradients(layers, length):
    x, found = torch.randn(2, length, 16), []
    for layer in layers:
        out = layer(x)[0]
        found.append([out, *torch.autograd.grad(out.sin().sum(), list(layer.parameters()))])
    for expected, actual in zip(*found, strict=True):
        assert_close(actual, expected, 2e-5)


def test_a_padded_prompt_and_then_a_token_through_the_cache(layers):
    from fla.models.utils import Cache

    plain, patched = layers
    x, mask, cache = torch.randn(2, 6, 16), torch.ones(2, 6, dtype=torch.long), Cache()
    mask[1, :2] = 0
    patched(x[:, :5], mask[:, :5], cache, use_cache=True)
    out = patched(x[:, 5:], mask, cache, use_cache=True)[0]
    assert_close(out[0], plain(x[:1])[0][0, -1:], 2e-5)
    assert_close(out[1], plain(x[1:, 2:])[0][0, -1:], 2e-5)


def test_only_the_instance_changes_and_unpatch_undoes_it():
    layer, theirs = source.GatedSlotAttention(hidden_size=16, layer_idx=0), source.chunk_gsa
    slotfuse.patch(layer)
    assert source.chunk_gsa is theirs
    for each in (layer, pickle.loads(pickle.dumps(layer))):
        assert each.forward.__globals__["chunk_gsa"] is slotfuse.fla.chunk_gsa
    assert slotfuse.unpatch(layer) == [""]
    assert type(layer) is source.GatedSlotAttention


def test_more_slots_than_the_kernels_take_stay_with_fla():
    layer = source.GatedSlotAttention(hidden_size=16, num_slots=129, layer_idx=0)
    assert "it has 129 slots" in slotfuse.patch(layer).left_alone[""]
