"""Conveyer's loss and generation honour a public method that a user has replaced."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from conveyer_samples import batch, plain_greedy, plain_loss, trained
from parity import assert_all_close
from small_models import small_conveyer
from with_pytorch import outcome

from slotfuse.models.conveyer import ConveyerDiffusionLM, RolloutSettings

EDITS = {
    "forward_belt": lambda out: replace(
        out, logits=-out.logits, slot0_logits=-out.slot0_logits, probs=out.probs.flip(1)
    ),
    "shift_belt_left": lambda belt: replace(belt, m_thought=-9 * belt.m_thought),
    "init_empty_belt": lambda belt: replace(belt, m_thought=-9 * belt.m_thought),
    "spawn_raw_dough": lambda spawns: (spawns[0], -9 * spawns[1]),
    "compose_dough_inputs": lambda x: -x,
    "get_slot_target_offsets": lambda offsets: 3 * offsets,
}


def override(model, name, edit):
    def method(self, *args, **kwargs):
        return edit(getattr(ConveyerDiffusionLM, name)(self, *args, **kwargs))

    model.__class__ = type("Edited", (type(model),), {name: method})
    return model


@pytest.mark.parametrize("name", EDITS)
def test_the_loss_follows_an_override(name):
    model, (tokens, targets) = small_conveyer(spawn_noise_std=0.0).eval(), batch(1)
    options = {"start_tick": 2, "prompt_lengths": torch.tensor([4])}
    before = trained(model, tokens, targets, RolloutSettings(ticks=3), **options)
    override(model, name, EDITS[name])
    actual = trained(model, tokens, targets, RolloutSettings(ticks=3), **options)
    assert actual["loss"] != before["loss"]
    assert_all_close(actual, outcome(model, lambda: plain_loss(model, tokens, targets, 2, [4], 3)))


@pytest.mark.parametrize("name", EDITS)
def test_generation_follows_an_override(name):
    model = override(small_conveyer().double(), name, EDITS[name])
    prompts = small_conveyer.tokens(2, 2)
    logits = []
    model.lm_head.register_forward_hook(lambda module, inputs, out: logits.append(out[0]))
    expected = plain_greedy(model, prompts[0].tolist(), 4)
    assert model.generate(prompts, 4, temperature=0)[0].tolist() == expected
    torch.testing.assert_close(logits[5:], logits[:5])


@pytest.mark.parametrize("name", ["prefill_prefix", "append_committed_token"])
def test_generation_attends_to_the_cache_of_an_override(name):
    def erased(cache):
        return replace(cache, v_cache=[values * torch.nan for values in cache.v_cache])

    with pytest.raises(RuntimeError, match="NaN"):
        override(small_conveyer(), name, erased).generate(small_conveyer.tokens(1, 2), 2)


def test_the_loss_takes_its_causal_logits_from_an_override():
    model, inputs = small_conveyer(), batch()
    expected = trained(model, *inputs)["loss"] + torch.tensor(23.0).log()
    causal = torch.nn.functional.cross_entropy(model(inputs[0]).transpose(1, 2), inputs[1])
    override(model, "forward_causal_and_cache", lambda pair: (0 * pair[0], pair[1]))
    torch.testing.assert_close(trained(model, *inputs)["loss"], (expected - causal).detach())


def test_an_override_that_changes_nothing_gets_the_authors_arguments_and_the_same_draws():
    model, inputs, prompts = small_conveyer(), batch(), small_conveyer.tokens(2, 3)
    expected, text = trained(model, *inputs), model.generate(prompts, 4, seed=1)
    seen = []

    def forward_belt(belt, kv_cache):
        seen.append({belt.tick, kv_cache.seq_len, kv_cache.k_cache[0].shape[2]})
        return ConveyerDiffusionLM.forward_belt(model, belt, kv_cache)

    model.forward_belt = forward_belt
    assert_all_close(trained(model, *inputs), expected)
    assert torch.equal(model.generate(prompts, 4, seed=1), text)
    assert [len(lengths) for lengths in seen] == [1] * (3 + 2 + 4)


def sliding_window(forward, x, layer_kv=None, attn_mask=None, **options):
    if layer_kv is not None and not options["return_new_kv"]:
        layer_kv, attn_mask = tuple(each[:, :, -2:] for each in layer_kv), None
    return forward(x, layer_kv=layer_kv, attn_mask=attn_mask, **options)


def centred(forward, x, **options):
    return forward(x if options["return_new_kv"] else x - 3 * x.mean(1, keepdim=True), **options)


@pytest.mark.parametrize("part", ["blocks.0", "blocks.0.attn"])
@pytest.mark.parametrize("edit", [sliding_window, centred])
def test_an_edited_block_sees_the_tokens_and_keys_of_the_public_methods(part, edit):
    model, (tokens, targets) = small_conveyer(spawn_noise_std=0.0).eval(), batch(1)
    module = model.get_submodule(part)
    module.forward = partial(edit, module.forward)
    options = {"start_tick": 3, "prompt_lengths": torch.tensor([4])}
    actual = trained(model, tokens, targets, RolloutSettings(ticks=3), **options)
    assert_all_close(actual, outcome(model, lambda: plain_loss(model, tokens, targets, 3, [4], 3)))
    expected = plain_greedy(model.double(), tokens[0, :2].tolist(), 6)
    assert model.generate(tokens[:, :2], 6, temperature=0)[0].tolist() == expected


def test_a_belt_pass_leaves_is_causal_to_the_blocks_own_default():
    model, seen = small_conveyer(), []
    model.blocks[0].register_forward_pre_hook(
        lambda module, inputs, options: seen.append("is_causal" in options), with_kwargs=True
    )
    cache = model.prefill_prefix(small_conveyer.tokens(1, 3))
    model.forward_belt(model.init_empty_belt(1, 3, model.m_init.device), cache)
    assert seen == [True, False]
