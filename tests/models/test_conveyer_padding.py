"""A padded batch gives Conveyer the loss and gradients of its real tokens."""

from dataclasses import replace

import pytest
import torch
from conveyer_samples import SHORT, batch, trained
from hypothesis import given
from hypothesis import strategies as st
from parity import assert_all_close
from small_models import small_conveyer

from slotfuse.models.conveyer import RolloutSettings
from slotfuse.models.conveyer.rollout import draw
from slotfuse.testing import assert_close


def spread(rows, mask, fill):
    """Each row's entries where its `mask` is true, and `fill` elsewhere."""
    return torch.full(mask.shape, fill).masked_scatter(mask, torch.cat(rows))


@given(
    lengths=st.lists(st.integers(1, 12), min_size=1, max_size=3),
    layout=st.sampled_from(["right, unmarked", "right", "left", "scattered"]),
    fill=st.sampled_from([0, 22, -100, 10**6]),
)
def test_padding_changes_neither_the_loss_nor_its_gradients(lengths, layout, fill):
    torch.manual_seed(sum(lengths))
    model = small_conveyer(n_layers=1).double()
    texts = [small_conveyer.tokens(length + 1) for length in lengths]
    tokens, targets = [text[:-1] for text in texts], [text[1:] for text in texts]
    tight = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    expected = trained(model, spread(tokens, tight, 5), spread(targets, tight, -100))

    mask = torch.arange(20) < torch.tensor(lengths)[:, None]
    mask = {"left": mask.flip(1), "scattered": mask[:, torch.randperm(20)]}.get(layout, mask)
    if layout == "right, unmarked":
        actual = trained(model, spread(tokens, mask, fill), spread(targets, mask, -100))
    else:
        padded = spread(tokens, mask, fill), spread(targets, mask, fill)
        actual = trained(model, *padded, attention_mask=mask.long())
    actual, expected = ({k: v for k, v in x.items() if v.any()} for x in (actual, expected))
    assert_all_close(actual, expected, 1e-9)


def test_logits_under_a_mask_are_those_of_the_real_tokens():
    model, tokens = small_conveyer(), small_conveyer.tokens(2, 6)
    mask = torch.tensor([[0, 0, 1, 1, 1, 1], [1, 0, 1, 1, 0, 0]], dtype=torch.bool)
    logits = model(tokens.where(mask, -100), attention_mask=mask)
    for row in range(2):
        assert_close(logits[row, mask[row]], model(tokens[row, mask[row]][None])[0])


def test_a_token_without_a_target_inside_a_row_is_still_read():
    model, (tokens, targets) = small_conveyer(), batch(1)
    targets[:, :4] = -100
    changed = tokens.clone()
    changed[0, 0] = (tokens[0, 0] + 1) % 23
    assert trained(model, tokens, targets)["loss"] != trained(model, changed, targets)["loss"]


def test_the_draws_stay_within_the_real_tokens():
    model, lengths = small_conveyer(d_model=4), torch.tensor([30, 9, 2])
    draws = [draw(model, lengths, RolloutSettings()) for _ in range(300)]
    starts = torch.stack([each.start for each in draws])
    prompts = torch.stack([each.prompt_lengths for each in draws])
    assert starts.unique().tolist() == list(range(1, 30 - 16 - 3 + 1))
    assert (prompts.amin(0).tolist(), prompts.amax(0).tolist()) == ([6, 6, 2], [30, 9, 2])


def test_every_step_of_a_mostly_padded_batch_trains_the_belt():
    model, (tokens, targets) = small_conveyer(n_layers=1), batch(1, 40)
    targets[:, 10:] = -100
    for _ in range(10):
        loss = model(tokens, targets, rollout=replace(SHORT, longest_prompt=2))
        assert torch.autograd.grad(loss, model.thought_gate.bias)[0].any()


@pytest.mark.parametrize("kind", [int, torch.tensor])
@pytest.mark.parametrize("start", [0, 9, 13])
def test_a_start_outside_the_real_tokens_is_refused(kind, start):
    model, (tokens, targets) = small_conveyer(n_layers=1), batch(1)
    targets[:, 8:] = -100
    assert model(tokens, targets, rollout=SHORT, start_tick=kind(8)).isfinite()
    with pytest.raises(ValueError, match=f"start_tick must be .*from 1 to .*got {start}"):
        model(tokens, targets, start_tick=kind(start))
