"""The most that each full-size step may ask of a GPU, as `bench.counting` counts it."""

from math import inf
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from bench.counting.gpu import counting_as_on_a_gpu
from bench.counting.works import count
from bench.workloads.model import Model
from slotfuse import gated_slot_attention

GB = 1e9


class Budget(NamedTuple):
    work: str
    options: dict  # for `count`
    launches: float = inf
    moved: float = inf
    peak: float = inf


BUDGETS = [
    Budget("cdm-training", {}, launches=450, moved=16 * GB),
    # The patched models run in their authors' loops, whose own losses are part of the count.
    Budget("cdm-training", {"contender": "patched"}, launches=450, moved=26.5 * GB, peak=5.5 * GB),
    Budget("cdm-training", {"optimizer": True}, peak=2.5 * GB),
    Budget("conveyer-training", {}, launches=3600, moved=30 * GB, peak=3 * GB),
    Budget("conveyer-training", {"contender": "patched"}, 6850, moved=45 * GB, peak=4.4 * GB),
    Budget("conveyer-training", {"contender": "patched", "dtype": "float32"}, launches=8100),
    Budget("cdm-token", {}, launches=80),
    Budget("cdm-token", {"sampled": True}, launches=80),
    Budget("cdm-token", {"contender": "patched"}, launches=80),
    Budget("conveyer-token", {}, launches=105),
    Budget("conveyer-token", {"sampled": True}, launches=105),
    Budget("n-transformer-step", {}, launches=60),
    Budget("n-transformer-step", {"B": 8}, launches=60),
    Budget("n-transformer-step", {"dtype": "bfloat16"}, launches=70),
    Budget("n-transformer-step", {"contender": "patched"}, launches=60),
    Budget("n-transformer-training", {"vocab_size": 50_000}, 1030, moved=11.1 * GB, peak=2.2 * GB),
]


@pytest.mark.parametrize("budget", BUDGETS, ids=lambda budget: f"{budget.work} {budget.options}")
def test_a_step_keeps_to_its_budget(budget, request):
    if budget.options.get("contender") == "patched":
        request.getfixturevalue("originals")
    counted = count(budget.work, **budget.options)
    assert 0 < counted.total_launches <= budget.launches, counted.launches
    assert 0 < counted.total_moved <= budget.moved, counted.moved
    assert 0 < counted.peak_bytes <= budget.peak


def test_conveyers_own_methods_keep_to_the_patched_models_budget():
    """The same loop over our class, so that this is held without the original too."""
    with mock.patch.object(Model, "variant", lambda self, _, ours: (ours, self.call_twin)):
        counted = count("conveyer-training")
    assert 3600 < counted.total_launches <= 6850
    assert counted.total_moved <= 45 * GB


@pytest.mark.parametrize("work", ["cdm-training", "conveyer-training"])
def test_with_targets_a_patched_model_costs_what_ours_does(work, originals):
    sizes, variant = {"B": 2, "n_layers": 2}, Model.variant
    with mock.patch.object(Model, "variant", lambda self, *x: (variant(self, *x)[0], self.call)):
        patched = count(work, "patched", **sizes)
    ours = count(work, **sizes)
    assert (patched.launches, patched.moved) == (ours.launches, ours.moved)


def test_cdm_v3_costs_at_most_a_twentieth_more_than_v2():
    v2, v3 = (count("cdm-training", version=version) for version in (2, 3))
    assert v2.total_launches < v3.total_launches <= 1.05 * v2.total_launches
    assert v3.peak_bytes <= 1.05 * v2.peak_bytes


@pytest.mark.parametrize(
    ("B", "T", "H", "D", "M", "peak_of_fla"),
    [(32, 256, 8, 48, 16, 121e6), (8, 4096, 16, 64, 16, 1074e6), (8, 2048, 4, 128, 64, 327e6)],
)
def test_gated_slot_attention_takes_half_the_memory_of_fla(B, T, H, D, M, peak_of_fla):
    """Above its inputs. FLA's peaks are those of `chunk_gsa` 0.6.2 on an H100."""
    q, d_out = (torch.empty(B, T, H, D, dtype=torch.bfloat16) for _ in range(2))
    k, v = (torch.empty(B, T, 4, D, dtype=torch.bfloat16) for _ in range(2))
    inputs = [x.requires_grad_() for x in (q, k, v, torch.zeros(B, T, M), torch.zeros(B, T, M))]
    with counting_as_on_a_gpu() as counting:
        counting.hold([*inputs, d_out])
        counting.restart()
        out = gated_slot_attention(*inputs, read_before_write=False)[0]
        torch.autograd.grad(out, inputs, d_out)
    above_inputs = counting.count.peak_bytes - sum(x.nbytes for x in (*inputs, d_out))
    assert 2 * q.nbytes < above_inputs <= peak_of_fla / 2


def test_a_patched_qwen_takes_under_half_the_launches_and_two_thirds_of_the_memory():
    sizes = {"num_hidden_layers": 2, "vocab_size": 8192}
    ours, original = (count("qwen3-training", who, **sizes) for who in ("ours", "original"))
    assert ours.total_launches < original.total_launches / 2
    assert ours.peak_bytes < original.peak_bytes * 2 / 3
