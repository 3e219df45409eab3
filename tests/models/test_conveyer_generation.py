"""`ConveyerDiffusionLM.generate`."""

from functools import partial

import pytest
import torch
from conveyer_samples import SWITCHES, original_of, plain_greedy
from hypothesis import given
from hypothesis import strategies as st
from parity import LoRA, recorded
from serving_samples import logits_of
from small_models import small_conveyer
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from slotfuse.models.conveyer import ConveyerConfig, ConveyerDiffusionLM
from slotfuse.testing import assert_close


def lively_model(**changes):
    """A random model would repeat one token, unless its attention outweighs its slots."""
    model = small_conveyer(**changes)
    with torch.no_grad():
        for block in model.blocks:
            block.attn.qkv.weight *= 3
    return model


def assert_greedy_is_plain(model, prompts, max_new=6):
    expected = [plain_greedy(model, prompt, max_new) for prompt in prompts.tolist()]
    assert model.generate(prompts, max_new, temperature=0).tolist() == expected


@pytest.mark.parametrize("switch", SWITCHES)
def test_greedy_equals_a_plain_loop_over_the_original(originals, device, switch):
    model = small_conveyer(**SWITCHES[switch]).to(device)
    prompts = small_conveyer.tokens(1, 15, device=device)
    original, logits = original_of(model), []
    for each in model, original:
        each.lm_head.register_forward_hook(lambda module, inputs, out: logits.append(out))
    expected = plain_greedy(original, prompts[0].tolist(), 5)
    assert model.generate(prompts, 5, top_k=1)[0].tolist() == expected
    assert_close(torch.cat(logits[12 + 5 :]), torch.cat(logits[: 12 + 5]))


def test_greedy_equals_the_recording(device):
    recording = recorded("conveyer")
    model = ConveyerDiffusionLM(ConveyerConfig(**recording["config"])).to(device)
    model.cfg.max_seq_len = 32
    model.load_state_dict(recording["model_state"])
    tokens = model.generate(recording["tokens"][:1].to(device), 10, temperature=0)
    assert tokens[0].tolist() == recording["greedy"]


def test_greedy_equals_the_uncached_path_on_each_backend(device, backend):
    assert_greedy_is_plain(
        lively_model(n_layers=1).to(device), small_conveyer.tokens(1, 2, device=device), 2
    )


@given(
    lengths=st.lists(st.integers(1, 16), min_size=1, max_size=3),
    fixed=st.dictionaries(st.integers(0, 5), st.integers(0, 22), max_size=3),
    end_token=st.none() | st.integers(0, 22),
    window=st.integers(1, 28),
    path=st.sampled_from(["fused", "a block is called", "the methods are called"]),
    causal=st.booleans(),
)
def test_each_row_equals_its_own_uncached_run(lengths, fixed, end_token, window, path, causal):
    torch.manual_seed(sum(lengths))
    model = lively_model(max_seq_len=window, causal_belt_only=causal).double()
    prompts = small_conveyer.tokens(len(lengths), 16)
    if path == "a block is called":
        model.blocks[0].register_forward_hook(lambda *_: None)
    if path == "the methods are called":
        model.forward_belt = partial(type(model).forward_belt, model)
    clamp = torch.tensor([fixed.get(index, -1) for index in range(6)])
    options = {"clamp_tokens": clamp, "clamp_mask": clamp >= 0, "end_token": end_token}
    tokens = model.generate(prompts, 6, temperature=0, prompt_lengths=lengths, **options)
    for row, prompt, length in zip(tokens.tolist(), prompts.tolist(), lengths, strict=True):
        text = plain_greedy(model, prompt[:length], 6, fixed)
        ends = [length + i for i in range(6) if text[length + i] == end_token and i not in fixed]
        text = text[: min(ends, default=22)]
        assert row == text + [end_token or 0] * (22 - len(text))


def test_a_row_that_ends_drops_its_later_clamped_tokens():
    model, prompts = lively_model(), small_conveyer.tokens(1, 3)
    options = {"clamp_tokens": torch.full((20,), 22), "clamp_mask": torch.arange(20) == 19}
    first = int(model.generate(prompts, 20, temperature=0, **options)[0, 3])
    tokens = model.generate(prompts, 20, temperature=0, end_token=first, **options)
    assert first != 22
    assert tokens[0, 3:].tolist() == [first] * 20


def test_sampling_follows_slot_0_with_temperature_and_top_k():
    model, prompt = lively_model(n_layers=1), small_conveyer.tokens(1, 1)
    belt = model.init_empty_belt(1, 1, "cpu", deterministic=True)
    best = model.forward_belt(belt, model.prefill_prefix(prompt)).slot0_logits[0].topk(4)
    expected = torch.zeros(23).scatter(0, best.indices, (best.values / 3).softmax(0))
    drawn = model.generate(prompt.expand(2000, 1), 1, 3.0, 4, deterministic_spawn=True)[:, 1]
    assert (drawn.bincount(minlength=23) / 2000 - expected).abs().max() < 0.04


def test_a_seed_repeats_and_the_model_keeps_its_mode():
    model, prompts = lively_model(dropout=0.5), small_conveyer.tokens(2, 3)
    state = torch.get_rng_state()
    first, again, other = (model.generate(prompts, 9, seed=seed) for seed in (1, 1, 2))
    assert torch.equal(torch.get_rng_state(), state)
    assert all(module.training for module in model.modules())
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(model.eval().generate(prompts, 9, seed=1), first)


def test_each_call_sees_the_weights_and_shapes_of_that_moment(device):
    model = lively_model().double().to(device)
    for shape in (1, 2), (1, 2), (2, 14):
        for parameter in model.parameters():
            parameter.data += 0.2 * torch.randn_like(parameter)
        assert_greedy_is_plain(model, small_conveyer.tokens(*shape, device=device))


def test_adapters_and_hooks_take_effect():
    model, prompts = lively_model().double(), small_conveyer.tokens(2, 14)
    before = model.generate(prompts, 6, temperature=0)
    model.lm_head = LoRA(model.lm_head)
    model.blocks[0].register_forward_hook(lambda module, inputs, out: (-out[0], out[1]))
    assert_greedy_is_plain(model, prompts)
    assert len(before[:, 14:].unique()) > 2
    assert not torch.equal(model.generate(prompts, 6, temperature=0), before)


def test_it_runs_under_autocast_in_bfloat16_and_in_inference_mode(device):
    model, prompts = small_conveyer().to(device), small_conveyer.tokens(8, 1, device=device)
    expected = model.generate(prompts, 6, temperature=0)
    with torch.inference_mode():
        assert torch.equal(model.generate(prompts, 6, temperature=0), expected)
    with torch.autocast(device.type, torch.bfloat16):
        mixed = model.generate(prompts, 6, temperature=0)
    for tokens in mixed, model.bfloat16().generate(prompts, 6, temperature=0):
        assert (tokens == expected)[:, 1:].float().mean() > 0.7


def test_a_text_that_outgrows_its_cache_goes_on_unchanged(monkeypatch):
    monkeypatch.setattr("slotfuse.nn.cache._LEAST_CAPACITY", 2)
    assert_greedy_is_plain(lively_model(max_seq_len=99).double(), small_conveyer.tokens(2, 2), 12)


@pytest.mark.parametrize("window", [8, 10**6])
def test_an_early_end_costs_the_same_whatever_max_new(window):
    model, prompt = lively_model(max_seq_len=window, n_layers=1), small_conveyer.tokens(1, 2)
    first = int(model.generate(prompt, 1, temperature=0)[0, 2])

    def flops(max_new):
        with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
            model.generate(prompt, max_new, temperature=0, end_token=first)
        return counter.get_total_flops()

    assert flops(2000) == flops(200)


def test_tokens_added_to_the_embedding_can_be_read_and_written():
    model = lively_model()
    model.tok_emb = torch.nn.Embedding(30, 16)
    model.lm_head.weight = model.tok_emb.weight
    prompts = torch.tensor([[29, 3, 25]])
    assert_greedy_is_plain(model, prompts)
    clamp = {"clamp_tokens": torch.tensor([28]), "clamp_mask": torch.tensor([True])}
    assert model.generate(prompts, 1, end_token=27, **clamp).tolist() == [[29, 3, 25, 28]]
    belt = model.shift_belt_left(model.forward_belt(model.init_empty_belt(1, 0, "cpu")), 0)
    assert_close(belt.probs.sum(-1), torch.ones(1, 7))


@pytest.mark.parametrize("slots", [1, 3, 5])
@pytest.mark.parametrize("through_methods", [False, True])
def test_a_shorter_belt(slots, through_methods):
    model, prompts = lively_model().double(), small_conveyer.tokens(2, 14)
    if through_methods:
        model.forward_belt = partial(type(model).forward_belt, model)
    whole = model.generate(prompts, 6, temperature=0)
    tokens = model.generate(prompts, 6, temperature=0, active_slots=slots)
    assert tokens.tolist() == [plain_greedy(model, row, 6, None, slots) for row in prompts.tolist()]
    assert not torch.equal(tokens, whole)
    with pytest.raises(ValueError, match="active_slots must be an int from 1 to 7, got 8"):
        model.stream(prompts, 6, active_slots=8)


def test_no_new_tokens_leaves_the_prompts():
    prompts = small_conveyer.tokens(2, 20)
    assert torch.equal(small_conveyer().generate(prompts, 0), prompts)


@pytest.mark.parametrize(
    ("tokens", "mask", "message"),
    [
        ([1, 2], None, "got only clamp_tokens"),
        ([1, 2, 3], [True] * 3, r"clamp_tokens must have shape \[B=1, max_new=2\]"),
        ([1, 23], [True] * 2, r"clamp_tokens must hold tokens in \[0, 23\), got 23"),
    ],
)
def test_bad_clamps_are_refused(tokens, mask, message):
    clamp = {"clamp_tokens": torch.tensor(tokens), "clamp_mask": mask and torch.tensor(mask)}
    with pytest.raises(ValueError, match=message):
        small_conveyer().generate(small_conveyer.tokens(1, 3), 2, **clamp)


def test_a_block_of_full_width(device):
    """On a CPU, matrices of this size take another library."""
    model = small_conveyer(d_model=512, d_ff=256, n_layers=1).to(device)
    prompt = small_conveyer.tokens(1, 1, device=device)
    belt = model.init_empty_belt(1, 1, device, deterministic=True)
    expected = model.forward_belt(belt, model.prefill_prefix(prompt)).slot0_logits
    assert_close(logits_of(model, prompt, 1)[0], expected)
