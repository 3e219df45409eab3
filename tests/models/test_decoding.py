"""The generation loop, on a model that counts."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st

from slotfuse.cuda_graph import CapturedStep
from slotfuse.models.decoding import Decoder, Generates, Sampler, seeded
from slotfuse.models.decoding.sampling import shortlist
from slotfuse.nn.fusion import can_capture


class Counting(Decoder):
    def __init__(self, model, text):
        self.model, self.text = model, text

    def start(self, workspace, saved):
        pass

    def step(self):
        self.model.steps += 1
        return F.one_hot((self.text.newest()[:, 0] + 1) % 100, 100).float()


class Counter(Generates):
    """Predicts each token's successor modulo 100."""

    steps = 0

    def _vocabulary_size(self):
        return 100

    def _decoder(self, text, sampler):
        return Counting(self, text)


def count_on(rows, max_new, **options):
    return Counter().generate(torch.as_tensor(rows), max_new, 0, **options).tolist()


def test_rows_continue_from_their_own_ends():
    prompts = torch.tensor([[5, -1, -1], [1, 7, 20]], dtype=torch.int32)
    tokens = count_on(prompts, 2, prompt_lengths=torch.tensor([1, 3]))
    assert tokens == [[5, 6, 7, 0, 0], [1, 7, 20, 21, 22]]


@pytest.mark.parametrize("ends", [[9, 22], (9, 22), np.array([9, 22]), torch.tensor([9, 22])])
def test_a_row_keeps_the_end_token_that_it_drew_and_none_in_its_prompt_counts(ends):
    tokens = count_on([[9, 7], [9, 20], [22, 30]], 4, end_token=ends)
    assert tokens == [[9, 7, 8, 9, 9, 9], [9, 20, 21, 22, 9, 9], [22, 30, 31, 32, 33, 34]]


@pytest.mark.parametrize("batch", [1, 3])
def test_the_two_outputs_of_max_have_the_same_strides_as_a_gpu_demands(batch, monkeypatch):
    monkeypatch.setattr(torch, "max", spy := Mock(wraps=torch.max))
    tokens = Counter().generate(torch.ones(batch, 2, dtype=torch.long), 3)
    outputs = [call.kwargs["out"] for call in spy.call_args_list]
    assert [best.stride() == new.stride() for best, new in outputs] == [True] * 3
    assert tokens.is_contiguous()


def test_stops_soon_after_every_row_has_ended(device):
    model, prompts = Counter(), torch.tensor([[28], [10]], device=device)
    tokens = model.generate(prompts, 500, 0, end_token=30)
    assert model.steps == (20 if device.type == "cpu" else 32)
    assert tokens[0].tolist() == [28, 29] + [30] * 499
    assert tokens[1].tolist() == [*range(10, 30)] + [30] * 481
    assert torch.equal(
        torch.stack([*model.stream(prompts, 500, 0, end_token=30)], 1), tokens[:, 1:21]
    )


def test_a_stream_computes_nothing_ahead():
    model = Counter()
    stream = model.stream(torch.tensor([[3]]), 9, 0)
    assert model.steps == 0
    next(stream).zero_()  # the caller's own copy
    assert (next(stream).tolist(), model.steps) == ([5], 2)


@pytest.mark.parametrize(("batch", "max_new"), [(2, 0), (0, 3)])
def test_nothing_to_do(batch, max_new):
    model, prompts = Counter(), torch.ones(batch, 4).long()
    assert model.generate(prompts, max_new).shape == (batch, 4 + max_new)
    assert list(model.stream(prompts, max_new)) == []
    assert model.steps == 0


@pytest.mark.parametrize(("temperature", "top_k"), [(1.0, None), (0.5, 0), (2.0, 3), (1.0, 99)])
def test_samples_follow_the_tempered_softmax(device, temperature, top_k):
    logits = torch.tensor([0.5, -1.0, 2.0, 0.0, 1.0, -torch.inf], device=device)
    drawn = Sampler(temperature, top_k)(logits.expand(40000, -1))
    if top_k == 3:
        logits[[1, 3]] = -torch.inf
    expected, shares = (logits / temperature).softmax(-1), drawn.bincount(minlength=6) / 40000
    assert (shares - expected).abs().max() < 0.01
    assert not shares[expected == 0].any()


@given(st.floats(0.2, 3), st.integers(0, 40), st.floats(0.01, 0.99), st.integers(0, 99))
def test_the_tokens_that_may_be_drawn_are_those_of_transformers(temperature, top_k, top_p, seed):
    logits = torch.randn(3, 30, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    expected = transformers.TopKLogitsWarper(top_k or 30)(None, logits / temperature)
    expected = transformers.TopPLogitsWarper(top_p)(None, expected)
    scores = Sampler(temperature, top_k, top_p).scores(logits)
    assert torch.equal(scores.isfinite(), expected.isfinite())


@pytest.mark.parametrize("size", [2048, 50257])
def test_a_shortlist_holds_the_largest_logits(size, device):
    logits = torch.randn(3, size, device=device)
    logits[1], logits[2] = logits[1].sort().values, logits[2].round()
    assert torch.equal(shortlist(logits, 50).topk(50).values, logits.topk(50).values)


def test_processors_see_rows_that_are_padded_on_the_left_with_their_first_token():
    seen = []

    def skip_one(tokens, logits):
        seen.append(tokens.tolist())
        tokens.zero_()
        return logits.roll(1, -1)

    tokens = count_on([[5, 8, 0], [1, 7, 20]], 2, prompt_lengths=[2, 3], logits_processor=skip_one)
    assert tokens == [[5, 8, 10, 12, 0], [1, 7, 20, 22, 24]]
    assert seen == [[[5, 5, 8], [1, 7, 20]], [[5, 5, 8, 10], [1, 7, 20, 22]]]


def test_a_seeded_block_repeats_and_leaves_the_random_state(device):
    def draw(seed):
        with seeded(seed, device):
            return torch.rand(4, device=device).tolist()

    torch.manual_seed(5)
    assert draw(1) == draw(1) != draw(2)
    assert torch.rand(4, device=device).tolist() == draw(5)


def test_only_known_code_is_captured():
    class Foreign(torch.nn.Linear):
        def forward(self, x):
            return x

    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    assert can_capture(model)
    with model[0].register_forward_hook(print):
        assert not can_capture(model)
    assert not can_capture(model.append(Foreign(2, 2)))
    gated = {"fused_methods": ("compute_gates",), "compute_gates": Foreign.forward}
    assert not can_capture(type("Gated", (torch.nn.Linear,), gated)(2, 2))


def test_numpy_and_tensor_integers_count_as_integers():
    tokens = Counter().generate(torch.tensor([[4]]), torch.tensor(2), 1.0, np.int64(1))
    assert tokens.tolist() == [[4, 5, 6]]


@pytest.mark.parametrize("top_k", [1, 3])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda _, x: x.index_fill(1, torch.tensor(4), torch.nan), "the logits hold NaN"),
        (lambda _, x: x - torch.inf, "no token can be drawn"),
    ],
)
def test_logits_without_a_pick_raise(top_k, spoil, message):
    with pytest.raises(RuntimeError, match=message):
        next(Counter().stream(torch.ones(2, 1).long(), 3, 1.0, top_k, logits_processor=spoil))


def test_an_error_keeps_in_the_conversation_only_what_the_caller_has_got():
    def fail_after_7(tokens, logits):
        return logits if tokens[0, -1] < 7 else 1 / 0

    model = Counter()
    cache = model.new_cache()
    model.generate(torch.tensor([[1]]), 1, 0, cache=cache)
    options = {"cache": cache, "logits_processor": fail_after_7}
    with pytest.raises(ZeroDivisionError):
        model.generate(torch.tensor([[5]]), 9, 0, **options)
    assert cache.tokens[0].tolist() == [1, 2]
    with pytest.raises(ZeroDivisionError):
        list(model.stream(torch.tensor([[5]]), 9, 0, **options))
    assert cache.tokens[0].tolist() == [1, 2, 5, 6, 7]


def test_a_cache_serves_one_model_one_batch_size_and_one_call_at_a_time():
    model, prompts = Counter(), torch.ones(2, 1).long()
    cache = model.new_cache()
    model.generate(prompts, 1, cache=cache)
    with pytest.raises(ValueError, match="another model"):
        Counter().generate(prompts, 1, cache=cache)
    with pytest.raises(ValueError, match="a batch of 2 rows, but idx has 1"):
        model.generate(prompts[:1], 1, cache=cache)
    with pytest.raises(RuntimeError, match="in use"):
        model.generate(
            prompts,
            1,
            cache=cache,
            logits_processor=lambda *_: model.stream(prompts, 1, cache=cache),
        )
    assert list(map(len, cache.tokens)) == [2, 2]


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"idx": torch.ones(3).long()}, "idx must have shape"),
        ({"idx": torch.ones(2, 0).long()}, "T must be at least 1"),
        ({"idx": torch.tensor([[1, 100]])}, r"tokens in \[0, 100\), got 100"),
        ({"max_new": -1}, "max_new must be"),
        ({"end_token": [3, 100]}, "end_token must be"),
        ({"prompt_lengths": [3]}, "prompt_lengths must be 2 integers from 1 to 3"),
        ({"prompt_lengths": [0, 3]}, "prompt_lengths must be"),
        ({"prompt_lengths": [1, 4]}, "prompt_lengths must be"),
        ({"prompt_lengths": [1.5, 2]}, "prompt_lengths must be"),
        ({"end_token": "."}, "end_token must be an int"),
        ({"top_p": 1.5}, "top_p must be from 0 to 1"),
        ({"top_p": float("nan")}, "top_p must be from 0 to 1"),
        ({"seed": 0.5}, "seed must be an int"),
        ({"cache": {}}, "cache must come from new_cache"),
        ({"logits_processor": [3]}, "logits_processor must be a function"),
        ({"top_q": 1}, "top_q"),
    ],
)
def test_bad_arguments_are_refused_before_a_stream_is_read(changed, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Counter().stream(**{"idx": torch.ones(2, 3).long(), "max_new": 2} | changed)


def test_a_processor_must_return_logits():
    with pytest.raises(ValueError, match=r"must return logits \[1, 100\], got NoneType"):
        count_on([[1]], 1, logits_processor=lambda *_: None)


@pytest.mark.parametrize("temperature", [-1, float("nan"), float("inf")])
def test_bad_temperature(temperature):
    with pytest.raises(ValueError, match="temperature must be"):
        Sampler(temperature, 5)


def test_every_call_of_a_captured_step_is_one_step(device):
    total = torch.zeros(2, device=device)
    step = CapturedStep(lambda x: 2 * total.add_(x), device, warmup=2)
    results = [step(torch.full((2,), float(n), device=device))[0].item() for n in range(1, 6)]
    assert results == [2, 6, 12, 20, 30]


@pytest.mark.gpu
def test_a_replay_runs_no_python_draws_anew_and_refuses_another_shape():
    calls, x = [], torch.zeros(4, device="cuda")

    def noisy(x):
        calls.append(None)
        return x + torch.rand_like(x)

    step = CapturedStep(noisy, x.device, warmup=1)
    assert len({tuple(step(x).tolist()) for _ in range(5)}) == 5
    assert len(calls) == 2
    with pytest.raises(ValueError, match="captured for"):
        step(x[:1])
