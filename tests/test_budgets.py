"""The most that each full-size step may ask of a GPU, as `bench.counting` counts it."""

from math import inf
from typing import NamedTuple

import pytest

from bench.counting.works import count

GB = 1e9


class Budget(NamedTuple):
    work: str
    options: dict  # for `count`
    launches: float = inf
    moved: float = inf
    peak: float = inf


BUDGETS = [
    Budget("cdm-training", {}, launches=450, moved=16 * GB),
    Budget("cdm-training", {"contender": "patched"}, launches=450),  # its caller keeps the logits
    Budget("cdm-training", {"optimizer": True}, peak=2.5 * GB),
    Budget("conveyer-training", {}, launches=3600, moved=30 * GB, peak=3 * GB),
    Budget("cdm-token", {}, launches=80),
    Budget("cdm-token", {"sampled": True}, launches=80),
    Budget("cdm-token", {"contender": "patched"}, launches=80),
    Budget("conveyer-token", {}, launches=105),
    Budget("n-transformer-step", {}, launches=60),
    Budget("n-transformer-step", {"B": 8}, launches=60),
    Budget("n-transformer-step", {"contender": "patched"}, launches=60),
    Budget("n-transformer-training", {"vocab_size": 50_000}, launches=1100, moved=18 * GB),
]


@pytest.mark.parametrize("budget", BUDGETS, ids=lambda budget: f"{budget.work} {budget.options}")
def test_a_step_keeps_to_its_budget(budget, request):
    if budget.options.get("contender") == "patched":
        request.getfixturevalue("originals")
    counted = count(budget.work, **budget.options)
    assert 0 < counted.total_launches <= budget.launches, counted.launches
    assert 0 < counted.total_moved <= budget.moved, counted.moved
    assert 0 < counted.peak_bytes <= budget.peak


def test_cdm_v3_costs_at_most_a_twentieth_more_than_v2():
    v2, v3 = (count("cdm-training", version=version) for version in (2, 3))
    assert v2.total_launches < v3.total_launches <= 1.05 * v2.total_launches
    assert v3.peak_bytes <= 1.05 * v2.peak_bytes
