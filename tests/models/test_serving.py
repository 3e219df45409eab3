"""Streams and conversations, for every model."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from replaying import replaying
from serving_samples import (
    MODELS,
    VOCABULARY,
    around,
    cdm,
    conveyer,
    logits_of,
    n_transformer,
    tokens,
)
from torch.nn.utils.rnn import pad_sequence
from torch.utils._python_dispatch import TorchDispatchMode

from slotfuse.models.decoding import conversation
from slotfuse.models.small_transformer import SmallTransformer, SmallTransformerConfig
from slotfuse.testing import assert_close


@pytest.fixture(params=MODELS)
def model(request, device):
    return MODELS[request.param]().to(device)


class Products(TorchDispatchMode):
    """Counts the linear layers' multiplications. PyTorch's own counter would hook every module."""

    total = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            self.total += args[-2].numel() * args[-1].shape[1]
        return op(*args, **kwargs or {})


def flops(work):
    with Products() as products:
        work()
    return products.total


def test_a_stream_gives_the_tokens_of_generate_at_its_cost(model, device):
    arguments, options = (tokens(2, 4, device=device), 6, 2.0), {"top_p": 0.9, "seed": 1}
    streamed = torch.stack(list(model.stream(*arguments, **options)), 1)
    assert torch.equal(streamed, model.generate(*arguments, **options)[:, 4:])
    model.cpu()  # a graph's operators would not be counted
    cost = flops(lambda: model.generate(arguments[0].cpu(), 6))
    assert 0 < flops(lambda: list(model.stream(arguments[0].cpu(), 6))) == cost


def test_between_tokens_the_caller_has_its_own_modes_and_random_state(model, device):
    prompts = tokens(2, 4, device=device)
    expected = model.generate(prompts, 4, 2.0, seed=1)[:, 4:]
    model.train()
    streams = [model.stream(prompts, 9, 2.0, seed=1) for _ in range(2)]
    training, state = model.training, torch.get_rng_state()
    for column in expected.T:
        with torch.autocast(device.type, torch.bfloat16), torch.inference_mode():
            assert torch.equal(next(streams[0]), column)
        assert torch.equal(next(streams[1]), column)
        assert torch.is_grad_enabled()
        assert all(module.training == training for module in model.modules())
    del streams
    assert torch.is_grad_enabled()
    assert torch.equal(torch.get_rng_state(), state)


def test_threads_generate_at_once(model, device):
    prompts = tokens(2, 4, device=device)

    def generate(seed):
        return model.train(False).generate(prompts, 8, 2.0, seed=seed).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(generate, range(8))) == list(map(generate, range(8)))


def test_the_processors_of_transformers_work_as_they_are(model, device):
    prompts, banned = torch.tensor([[1, 2, 3], [4, 9, 9]], device=device), [0, 5]
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(5.0),
            transformers.SuppressTokensLogitsProcessor(banned, device),
            transformers.NoRepeatNGramLogitsProcessor(1),
        ]
    )
    batch = model.generate(prompts, 5, 0, prompt_lengths=[3, 1], logits_processor=processors)
    for row, length in zip(batch, (3, 1), strict=True):
        assert len({*row[: length + 5].tolist(), *banned}) == length + 5 + len(banned)
        alone = model.generate(row[None, :length], 5, 0, logits_processor=processors)
        assert torch.equal(alone[0], row[: length + 5])


def assert_turns_equal_whole_texts(model, turns, end_token=None):
    """`turns` holds the rows' prompt lengths and `max_new`."""
    cache = model.new_cache()
    texts = [[] for _ in turns[0][0]]
    for lengths, max_new in turns:
        lengths = [
            length if text else max(length, 1) for length, text in zip(lengths, texts, strict=True)
        ]
        prompts = tokens(len(lengths), max(lengths))
        options = {"prompt_lengths": lengths, "end_token": end_token, "cache": cache}
        if not max_new:
            model.generate(prompts, 0, **options)
        found = logits_of(model, prompts, max_new, **options) if max_new else None
        for row, text in enumerate(texts):
            text += prompts[row, : lengths[row]].tolist()
            if max_new:
                expected = logits_of(model, torch.tensor([text]), max_new, end_token=end_token)
                assert_close(found[: len(expected), row], expected[:, 0], 1e-5)
                text += expected[:, 0].argmax(-1).tolist()
        assert [row.tolist() for row in cache.tokens] == texts


TURNS = st.lists(
    st.tuples(st.lists(st.integers(0, 14), min_size=2, max_size=2), st.integers(0, 4)),
    min_size=2,
    max_size=3,
)


@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=6)
@given(turns=TURNS, ends=st.booleans())
def test_a_conversation_equals_one_call_on_each_whole_text(name, turns, ends):
    torch.manual_seed(len(turns))
    assert_turns_equal_whole_texts(
        MODELS[name](), turns, [*range(0, VOCABULARY, 2)] if ends else None
    )


def with_parametrized_block(build):
    model = build()
    layer = next(x for x in model.blocks[0].modules() if isinstance(x, torch.nn.Linear))
    torch.nn.utils.parametrizations.weight_norm(layer)
    return model


def with_small_transformer():
    coupler = n_transformer().coupler.cfg
    config = SmallTransformerConfig(coupler.vocab_size, coupler.d, 1, 1, 8, max_len=8)
    return n_transformer(SmallTransformer(config))


OTHER_PATHS = {
    "cdm by modules": lambda: with_parametrized_block(cdm),
    "conveyer by modules": lambda: with_parametrized_block(conveyer),
    "llama": lambda: around("llama"),
    "a sliding window": lambda: around("mistral", sliding_window=4),
    "a recurrent state": lambda: around("mamba"),
    "a language model without a cache": n_transformer,
    "a language model with a window": with_small_transformer,
}


@pytest.mark.parametrize("build", (MODELS | OTHER_PATHS).values(), ids=list(MODELS | OTHER_PATHS))
def test_a_long_conversation_from_growing_caches_and_replayed_steps(build, monkeypatch):
    monkeypatch.setattr("slotfuse.nn.cache._LEAST_CAPACITY", 2)
    turns = [([2, 5], 4), ([14, 0], 3), ([1, 3], 5), ([2, 2], 3)]
    with replaying():
        assert_turns_equal_whole_texts(build(), turns, end_token=[1, 4, 7])


@pytest.mark.parametrize("build", [cdm, lambda: around("llama")])
def test_a_turn_costs_no_more_after_a_longer_text(build):
    def second_turn(length):
        model = build()
        model.generate(tokens(1, 1), 1)  # transformers sets up its hooks
        model.generate(
            tokens(2, length), 2, prompt_lengths=[length, 1], cache=(cache := model.new_cache())
        )
        return flops(lambda: model.generate(tokens(2, 3), 2, prompt_lengths=[1, 3], cache=cache))

    assert second_turn(3) == second_turn(15) > 0


def test_conveyer_encodes_only_a_new_turn_and_only_the_rows_whose_window_moves(monkeypatch):
    model, encoded = conveyer(), []
    cache = model.new_cache()
    model.generate(tokens(2, 18), 2, prompt_lengths=[18, 4], cache=cache)
    model.dough_norm.register_forward_hook(lambda _, args, out: encoded.append(out.shape[:2]))
    model.generate(tokens(2, 0), 1, cache=cache)  # the hook is a change, so this starts over
    encoded.clear()
    model.generate(tokens(2, 1), 9, cache=cache)
    assert len([shape for shape in encoded if shape not in ((2, 1), (2, model.belt_size))]) == 1
    assert [rows for rows, _ in encoded].count(1) == 1


def test_an_open_stream_ends_at_the_next_turn_and_a_copy_forks(model, device):
    cache, prompts = model.new_cache(), tokens(2, 5, device=device)
    stream = model.stream(prompts, 9, 0, cache=cache)
    text = torch.cat([prompts, torch.stack([next(stream), next(stream)], 1), prompts[:, :2]], 1)
    model.generate(prompts[:, :2], 0, cache=cache)
    assert next(stream, None) is None
    expected = logits_of(model, text, 3)
    for each in copy.deepcopy(cache), cache:
        assert_close(logits_of(model, prompts[:, :0], 3, cache=each), expected, 1e-5)


def test_a_conversation_follows_weights_that_change_between_turns(model, device):
    cache = model.new_cache()
    for _ in range(2):
        model.generate(tokens(2, 8, device=device), 1, cache=cache)
    for parameter in model.parameters():
        parameter.data.neg_()
    text = pad_sequence(cache.tokens, batch_first=True)
    assert_close(logits_of(model, text[:, :0], 2, cache=cache), logits_of(model, text, 2), 1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    "edit",
    [
        lambda x: x.flip(0),
        lambda x: x.flip(1),
        lambda x: x.T,
        lambda x: -x,
        lambda x: x.where(x != 1, x.nextafter(2 * x)),
    ],
    ids=["rows", "columns", "transpose", "signs", "last bit"],
)
def test_a_change_of_weights_is_noticed_though_their_sum_stays(edit, dtype, device, monkeypatch):
    monkeypatch.setattr(conversation, "_CPU_PIECE", 3)
    layer = torch.nn.Linear(2, 2, device=device, dtype=dtype)
    layer.weight.data.copy_(torch.tensor([[1, 2.0**70], [-(2.0**70), -1]]))
    before = conversation.checksums(layer)
    assert conversation.checksums(copy.deepcopy(layer)) == before
    layer.weight.data.copy_(edit(layer.weight.data.clone()))
    assert conversation.checksums(layer) != before


@pytest.mark.parametrize("build", [n_transformer, lambda: around("gpt2"), lambda: around("llama")])
def test_the_n_transformer_draws_from_the_logits_of_a_whole_pass(build, monkeypatch):
    monkeypatch.setattr("slotfuse.models.n_transformer.generation._MOST_LOGITS", 1)
    model, prompts = build(), tokens(2, 3)
    found = logits_of(model, prompts, 7, prompt_lengths=[3, 1])
    for row, length in enumerate([3, 1]):
        text = torch.cat([prompts[row, :length], found[:, row].argmax(-1)])
        expected = [model(text[None, : length + step])["logits"][0, -1] for step in range(7)]
        assert_close(found[:, row], torch.stack(expected), 1e-5)


def test_a_hook_changes_none_of_the_draws_of_a_seed(model, device):
    prompts = tokens(2, 3, device=device)
    expected = model.generate(prompts, 6, 9.0, seed=0)
    next(model.children()).register_forward_hook(lambda *_: None)
    assert torch.equal(model.generate(prompts, 6, 9.0, seed=0), expected)
