"""Conveyer's methods share packed weights within an autocast region, and never beyond it."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from parity import assert_all_close, gradients
from small_models import small_conveyer
from torch.utils.checkpoint import checkpoint

import slotfuse
from slotfuse.models.conveyer.network import prepare
from slotfuse.nn.autocast_cache import AutocastCache

ROUNDING = 4 * torch.finfo(torch.float16).eps


@pytest.fixture
def model(device):
    with slotfuse.use_backend("kernel"):
        yield small_conveyer(n_layers=1, belt_size=4, spawn_noise_std=0.0).to(device)


@pytest.fixture
def mixed(device):
    return lambda **options: torch.autocast(device.type, torch.float16, **options)


def packed(model):
    return getattr(prepare(model, packed=False).blocks[0].weights.gate_and_up, "weight", None)


def without_sharing():
    return mock.patch.object(AutocastCache, "of", return_value=None)


def loss_of_ticks(model, ticks=1):
    belt, loss = model.init_empty_belt(1, 2, model.m_init.device), 0
    for tick in range(2, 2 + ticks):
        out = model.forward_belt(belt)
        belt, loss = model.shift_belt_left(out, tick), loss + out.logits.float().square().mean()
    return loss


def test_a_copy_lasts_as_long_as_autocasts_own(model, mixed):
    with mixed():
        first = packed(model)
        with mixed():
            assert packed(model) is first
        assert packed(model) is first
        torch.clear_autocast_cache()
        second = packed(model)
        assert second is not first
    second = weakref.ref(second)
    gc.collect()
    assert second() is None
    with mixed(cache_enabled=False):
        assert packed(model) is not packed(model)


def test_the_next_region_sees_an_edit_that_leaves_no_trace(model, mixed):
    with mixed():
        before = packed(model)
    model.blocks[0].ffn.w_up.weight.data.zero_()
    with mixed():
        assert before.chunk(2)[1].any()
        assert not packed(model).chunk(2)[1].any()


def test_what_autocast_would_read_afresh_is_not_kept(model, mixed):
    up = model.blocks[0].ffn.w_up
    assert packed(model) is None
    with mixed():
        first = packed(model)
        with torch.no_grad():
            assert packed(model) is None
        up.weight = torch.nn.Parameter(torch.zeros_like(up.weight))
        assert packed(model) is not first
        up.requires_grad_(False)
        assert packed(model) is None
        up.register_forward_hook(lambda *_: None)
        assert prepare(model, packed=False).blocks[0].weights is None


def test_a_view_of_a_flat_buffer_is_read_afresh_as_autocast_reads_it(model, mixed):
    up = model.blocks[0].ffn.w_up
    shape, flat = up.weight.shape, up.weight.detach().flatten().clone()
    del up.weight
    up.weight = flat.view(shape).requires_grad_()  # as `functional_call` puts it there
    with mixed():
        before = loss_of_ticks(model)
        flat.zero_()
        assert loss_of_ticks(model) != before


def test_the_gradients_are_those_of_calling_the_layers(model, mixed):
    with mixed():
        shared = loss_of_ticks(model, 2)
    with mixed(), without_sharing():
        called = loss_of_ticks(model, 2)
    assert_all_close(gradients(model, shared), gradients(model, called), ROUNDING)


def test_each_loss_of_a_region_has_a_backward_pass_of_its_own(model, mixed):
    with mixed():
        first, second = loss_of_ticks(model), loss_of_ticks(model)
        recomputed = checkpoint(loss_of_ticks, model, use_reentrant=False)
    found = []
    for loss in first, second, recomputed:
        model.zero_grad()
        loss.backward()
        found.append({n: x.grad for n, x in model.named_parameters() if x.grad is not None})
    assert_all_close(found[1], found[0], 0)
    assert_all_close(found[2], found[0], ROUNDING)
