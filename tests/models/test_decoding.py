import numpy as np
import pytest
import torch
import torch.nn.functional as F

from slotfuse.cuda_graph import CapturedStep
from slotfuse.models.decoding import Generation, Sampler, can_capture, seeded

GREEDY = Sampler(0, None)


def count_on(generation):
    """Runs a model that predicts each token's successor modulo 100. Returns the steps taken."""
    steps = []

    def step():
        steps.append(None)
        return F.one_hot((generation.previous()[:, 0] + 1) % 100, 100).float()

    generation.run(step, capture=False)
    return len(steps)


def test_rows_continue_from_their_own_ends():
    prompts = torch.tensor([[5, -1, -1], [1, 7, 20]], dtype=torch.int32)
    generation = Generation(prompts, 2, GREEDY, vocab_size=100, prompt_lengths=torch.tensor([1, 3]))
    assert count_on(generation) == 2
    assert generation.tokens.tolist() == [[5, 6, 7, 0, 0], [1, 7, 20, 21, 22]]


def test_given_tokens_are_kept_and_do_not_end_a_row():
    prompts = torch.tensor([[1, 9, 3], [4, 0, 0]])
    generation = Generation(
        prompts, 4, GREEDY, vocab_size=100, prompt_lengths=[3, 1], end_token=9, lead_in=5
    )
    generation.tokens[1, 2], generation.given[1, 2] = 50, True
    assert count_on(generation) == 2 + 4
    assert generation.tokens.tolist() == [[1, 9, 3, 4, 5, 6, 7], [4, 5, 50, 51, 52, 9, 9]]


def test_stops_soon_after_every_row_has_ended():
    generation = Generation(torch.tensor([[28], [10]]), 500, GREEDY, vocab_size=100, end_token=30)
    assert count_on(generation) == 32
    assert generation.tokens[0].tolist() == [28, 29] + [30] * 499
    assert generation.tokens[1].tolist() == [*range(10, 30)] + [30] * 481


@pytest.mark.parametrize(("batch", "max_new"), [(2, 0), (0, 3)])
def test_nothing_to_do(batch, max_new):
    generation = Generation(torch.ones(batch, 4).long(), max_new, GREEDY, vocab_size=9, lead_in=2)
    assert count_on(generation) == 0
    assert generation.tokens.shape == (batch, 4 + max_new)


@pytest.mark.parametrize(("temperature", "top_k"), [(1.0, None), (0.5, 0), (2.0, 3), (1.0, 99)])
def test_samples_follow_the_tempered_softmax(device, temperature, top_k):
    logits = torch.tensor([0.5, -1.0, 2.0, 0.0, 1.0, -torch.inf], device=device)
    drawn = Sampler(temperature, top_k)(logits.expand(40000, -1))
    if top_k == 3:
        logits[[1, 3]] = -torch.inf
    expected, shares = (logits / temperature).softmax(-1), drawn.bincount(minlength=6) / 40000
    assert (shares - expected).abs().max() < 0.01
    assert not shares[expected == 0].any()


def test_a_seed_repeats_and_leaves_the_random_state(device):
    def draw(seed):
        with seeded(seed, device):
            return torch.rand(4, device=device).tolist()

    torch.manual_seed(5)
    expected = draw(None)
    torch.manual_seed(5)
    assert draw(1) == draw(1) != draw(2)
    assert draw(None) == expected == draw(5)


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
    sampler = Sampler(1.0, np.int64(1))
    generation = Generation(torch.tensor([[4]]), torch.tensor(2), sampler, vocab_size=100)
    count_on(generation)
    assert generation.tokens.tolist() == [[4, 5, 6]]


@pytest.mark.parametrize("sampler", [GREEDY, Sampler(1.0, 3)])
def test_nan_logits_raise(sampler):
    generation = Generation(torch.ones(2, 1).long(), 3, sampler, vocab_size=9)
    with pytest.raises(RuntimeError, match="the logits hold NaN"):
        generation.run(
            lambda: torch.zeros(2, 9).index_fill(1, torch.tensor(4), torch.nan), capture=False
        )


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"idx": torch.ones(3).long()}, "idx must have shape"),
        ({"idx": torch.ones(2, 0).long()}, "T must be at least 1"),
        ({"idx": torch.tensor([[1, 9]])}, r"tokens in \[0, 9\), got 9"),
        ({"max_new": -1}, "max_new must be"),
        ({"end_token": 9}, "end_token must be"),
        ({"prompt_lengths": [3]}, "prompt_lengths must be 2 integers from 1 to 3"),
        ({"prompt_lengths": [0, 3]}, "prompt_lengths must be"),
        ({"prompt_lengths": [1, 4]}, "prompt_lengths must be"),
        ({"prompt_lengths": [1.5, 2]}, "prompt_lengths must be"),
    ],
)
def test_bad_arguments(changed, message):
    arguments = {"idx": torch.ones(2, 3).long(), "max_new": 2, "sampler": GREEDY, "vocab_size": 9}
    with pytest.raises(ValueError, match=message):
        Generation(**arguments | changed)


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
