"""`as_one_batch`: the losses and gradients of several batches add up to those of one."""

import os
from dataclasses import replace
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from conveyer_samples import SHORT
from hypothesis import given, settings
from hypothesis import strategies as st
from n_transformer_samples import state_of
from parity import assert_all_close, gradients
from small_models import small_cdm, small_cdm_v3, small_conveyer, small_n_transformer
from with_pytorch import check_compiles_once, fully_sharded, outcome, world_of_one

from slotfuse.models import as_one_batch

QUIET = replace(SHORT, ticks=4, longest_prompt=4, corrupt_ticks=0.0)
TOKENS = {"cdm": "idx", "cdm-v3": "idx", "conveyer": "tokens", "n-transformer": "x"}
each_model = pytest.mark.parametrize("name", TOKENS)


def model_without_noise(name):
    torch.manual_seed(0)
    if name == "conveyer":
        return small_conveyer(n_layers=1, spawn_noise_std=0.0).double()
    if name != "n-transformer":
        return (small_cdm if name == "cdm" else small_cdm_v3)().double()
    model, field = small_n_transformer().double(), torch.randn(1, 12, 4).double()
    model.coupler.initial_state = lambda B, **_: state_of(model.coupler, field.repeat(B, 1, 1))
    return model


def batch_of(name, lengths, on_the_left=False):
    """Rows of these lengths, padded to the longest, in which some tokens have no target."""
    width = max(*lengths, 1)
    tokens, targets = torch.randint(11, (2, len(lengths), width))
    mask = torch.arange(width) < torch.tensor(lengths)[:, None]
    batch = {TOKENS[name]: tokens, "targets": targets.where(torch.rand(mask.shape) < 0.8, -100)}
    batch["attention_mask"] = mask.flip(1) if on_the_left else mask
    return batch | ({"rollout": QUIET} if name == "conveyer" else {})


def joined(batches):
    """One batch of all their rows, with their draws and without their totals."""
    width, whole = max(x["targets"].shape[1] for x in batches), {}
    for key, value in batches[0].items():
        if torch.is_tensor(value) and value.dim() == 2:
            padded = [
                torch.nn.functional.pad(x[key], (0, width - x[key].shape[1])) for x in batches
            ]
            whole[key] = torch.cat(padded)
        elif key != "totals":
            whole[key] = torch.cat([x[key] for x in batches]) if key == "prompt_lengths" else value
    return whole


@each_model
@settings(max_examples=8)
@given(
    rows=st.lists(st.lists(st.integers(0, 12), min_size=1, max_size=3), min_size=2, max_size=3),
    on_the_left=st.booleans(),
)
def test_the_shares_add_up_to_the_whole(name, rows, on_the_left):
    model = model_without_noise(name)
    batches = as_one_batch(model, [batch_of(name, lengths, on_the_left) for lengths in rows])
    whole = model(**joined(batches), return_terms=True)
    parts = [model(**batch, return_terms=True) for batch in batches]
    for term, value in whole.terms.items():
        torch.testing.assert_close(sum(x.terms[term] for x in parts), value, rtol=1e-10, atol=1e-12)
    for key, count in whole.counts.items():
        assert torch.equal(batches[0]["totals"][key], count)
        assert torch.equal(sum(x.counts[key] for x in parts), count)
    actual, expected = (gradients(model, x) for x in (sum(x.loss for x in parts), whole.loss))
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize(("rows", "start"), [([[12, 9], [2]], 6), ([[1], [3], [2]], 1)])
def test_conveyers_batches_may_end_before_the_start_or_the_last_tick(rows, start):
    model = model_without_noise("conveyer")
    batches = [batch_of("conveyer", lengths) | {"start_tick": start} for lengths in rows]
    batches = [x | {"prompt_lengths": torch.ones_like(x["tokens"][:, 0])} for x in batches]
    whole = outcome(model, lambda: model(**joined(batches)))
    actual = outcome(model, lambda: sum(model(**x) for x in as_one_batch(model, batches)))
    assert_all_close(actual, whole, 1e-10)


def test_packed_documents_count_as_sequences():
    model, (tokens, targets) = model_without_noise("cdm-v3"), torch.randint(11, (2, 1, 20))

    def packed(*offsets):
        span, offsets = slice(offsets[0], offsets[-1]), torch.tensor(offsets) - offsets[0]
        return {"idx": tokens[:, span], "targets": targets[:, span], "cu_seqlens": offsets}

    batches = as_one_batch(model, [packed(0, 2, 2, 5, 9), packed(9, 20)])
    actual = outcome(model, lambda: sum(model(**batch) for batch in batches))
    assert_all_close(actual, outcome(model, lambda: model(**packed(0, 2, 5, 9, 20))), 1e-10)


def test_the_authors_labels_accumulate_too():
    model, tokens = model_without_noise("n-transformer"), torch.randint(11, (3, 6))
    labels = tokens.where(torch.arange(6) < torch.tensor([[6], [2], [4]]), -100)
    parts = zip(tokens.split(2), labels.split(2), strict=True)
    batches = as_one_batch(model, [{"x": x, "y": y} for x, y in parts])
    actual = outcome(model, lambda: sum(model(**batch)["loss"] for batch in batches))
    assert_all_close(actual, outcome(model, lambda: model(tokens, labels)["loss"]), 1e-10)


def test_the_pass_that_counts_wins_sees_the_same_dropout_and_costs_no_gradient():
    model = small_cdm_v3(dropout=0.5)
    model.blocks[0].ffn.up.register_forward_hook(lambda *_: None)  # so autocast casts its weight
    with torch.autocast("cpu", torch.bfloat16):
        batches = as_one_batch(model, [batch_of("cdm-v3", [12, 9]), batch_of("cdm-v3", [11])])
        parts = [model(**batch, return_terms=True) for batch in batches]
    assert torch.equal(sum(part.counts["wins"] for part in parts), batches[0]["totals"]["wins"])
    sum(part.loss for part in parts).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize("name", ["cdm", "conveyer", "n-transformer"])
def test_the_other_models_are_counted_without_a_pass(name):
    model = model_without_noise(name)
    model.register_forward_pre_hook(lambda *_: pytest.fail("the model was called"))
    assert as_one_batch(model, [batch_of(name, [9, 3])])[0]["totals"]["targets"] > 0


@each_model
@pytest.mark.parametrize("options", [{}, {"prompt": 5}])
def test_a_subclass_that_scores_fewer_targets_is_counted_as_it_runs(name, options):
    model = model_without_noise(name)

    class SkipsThePrompt(type(model)):
        def forward(self, *, targets, prompt=3, **others):
            in_prompt = torch.arange(targets.shape[1]) < prompt
            return super().forward(targets=targets.masked_fill(in_prompt, -100), **others)

    model.__class__ = SkipsThePrompt
    batches = as_one_batch(model, [batch_of(name, x) | options for x in ([12, 4], [8])])
    torch.testing.assert_close(sum(model(**x) for x in batches), model(**joined(batches)))


@pytest.mark.parametrize("name", ["cdm-v3", "conveyer"])
def test_a_sharded_model_accumulates(name):
    model = model_without_noise(name)
    batches = [batch_of(name, [12, 4]), batch_of(name, [7])]

    def accumulated():
        torch.manual_seed(1)
        return sum(model(**batch) for batch in as_one_batch(model, batches))

    expected = accumulated()
    with world_of_one():
        fully_sharded(model, model.blocks)
        torch.testing.assert_close(accumulated(), expected)


@pytest.mark.slow
def test_a_share_compiles_whole():
    model, texts = small_cdm_v3(n_layers=1), [torch.randint(11, (2, 7))]
    totals = as_one_batch(model, [batch_of("cdm-v3", [12, 12])])[0]["totals"]
    check_compiles_once(model, texts, "eager", totals=totals)


def run_rank(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(minutes=3), 2, rank)
    for name in "cdm-v3", "conveyer":
        model = model_without_noise(name)
        wrapped, everyones = torch.nn.parallel.DistributedDataParallel(model), [None, None]
        torch.manual_seed(rank)
        own = [batch_of(name, x) for x in ([[2], [3, 1]], [[12, 5], [8]])[rank]]
        batches = as_one_batch(wrapped, own, group=dist.group.WORLD)
        for batch in batches:
            (2 * wrapped(**batch)).backward()
        dist.all_gather_object(everyones, batches)
        actual = {key: parameter.grad for key, parameter in model.named_parameters()}
        whole = model(**joined([*everyones[0], *everyones[1]]))
        assert_all_close(actual, gradients(model, whole), 1e-9)
    dist.barrier()
    dist.destroy_process_group()


def test_the_batches_of_two_processes_are_one_batch(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), nprocs=2)


@each_model
def test_totals_must_be_the_models_own(name):
    model = model_without_noise(name)
    (batch,) = as_one_batch(model, [batch_of(name, [9])])
    calls = {
        r"totals must have the keys \['targets', .*got \['rows'\]": {"totals": {"rows": 2}},
        r"totals\['targets'\] must have shape \[\], got \[2\]": {
            "totals": batch["totals"] | {"targets": [1, 2]}
        },
        "totals needs (y or )?targets": {"targets": None},
    }
    for message, changes in calls.items():
        with pytest.raises(ValueError, match=message):
            model(**batch | changes)


@each_model
def test_a_batch_must_be_a_dict_with_targets(name):
    model, batch = model_without_noise(name), batch_of(name, [9])
    for batches in [{TOKENS[name]: batch[TOKENS[name]]}], [batch | {"targets": None}]:
        with pytest.raises(ValueError, match=r"needs (y or )?targets"):
            as_one_batch(model, batches)
    for batches in batch, [tuple(batch.values())]:
        with pytest.raises(TypeError, match=r"each of batches must be a dict .*got (str|tuple)"):
            as_one_batch(model, batches)


def test_bad_arguments_are_refused():
    model, batch = model_without_noise("conveyer"), batch_of("conveyer", [9])
    calls = {
        "at least one batch": [],
        "needs targets, got None": [{"tokens": batch["tokens"]}],
        "need one rollout": [batch, batch | {"rollout": SHORT}],
        "start_tick must be an int from 1 to 9, got 10": [batch | {"start_tick": 10}],
    }
    for message, batches in calls.items():
        with pytest.raises(ValueError, match=message):
            as_one_batch(model, batches)
    with pytest.raises(ValueError, match="totals needs the start_tick and the prompt_lengths"):
        model(**batch, totals=as_one_batch(model, [batch])[0]["totals"])
    with pytest.raises(TypeError, match=r"must be a language model of slotfuse\.models"):
        as_one_batch(torch.nn.Linear(2, 2), [batch])
