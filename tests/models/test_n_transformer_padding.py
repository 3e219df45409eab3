"""A padded batch gives the N-Transformer the loss, gradients and logits of its real tokens."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from n_transformer_samples import plain_forward, state_of, wrapped
from parity import assert_all_close, unsettle
from small_models import small_n_transformer
from with_pytorch import check_replays, outcome

from slotfuse.testing import assert_close

LENGTH = 6


def with_known_start(model, batch):
    """Fixes the first field of each row, and returns them."""
    fields = torch.randn(batch, 12, 4, dtype=torch.float64)
    model.coupler.initial_state = lambda *_, **__: state_of(model.coupler, fields)
    return fields


def row_by_row(model, fields, tokens, targets, real):
    """The real tokens' logits and the loss, from each row alone with its padding cut out."""
    logits, summed, field_losses = [], 0, []
    for row in real.any(1).nonzero()[:, 0]:
        inputs = [x[row, real[row]][None] for x in (tokens, targets)]
        found, mean, field_loss = plain_forward(model, *inputs, fields[row][None])
        if count := (inputs[1] != -100).sum():
            summed = summed + mean * count
        logits.append(found[0])
        field_losses.append(field_loss)
    counted = (targets[real] != -100).sum()
    return torch.cat(logits), summed / counted + torch.stack(field_losses).mean()


def check_padding(model, real, masked):
    model = model.double()
    fields = with_known_start(model, len(real))
    tokens, targets = small_n_transformer.tokens(2, *real.shape)
    targets[0, 0] = -100  # a prompt, whose token is real
    tokens = tokens.where(real, torch.tensor([-100, 999, 3] * 2))
    options = {"attention_mask": real.long()} if masked else {}
    given_targets = targets if masked else targets.where(real, -100)

    actual = outcome(model, lambda: model(tokens, targets=given_targets, **options))
    expected = outcome(model, lambda: row_by_row(model, fields, tokens, targets, real)[1])
    assert_all_close(actual, expected, 1e-5)
    logits = model(tokens, attention_mask=real)["logits"][real]
    assert_close(logits, row_by_row(model, fields, tokens, targets, real)[0], 1e-5)


def up_to(*lengths):
    return torch.arange(LENGTH) < torch.tensor(lengths)[:, None]


@pytest.mark.parametrize("path", ["fused", "hooked coupler", "hooked losses"])
@pytest.mark.parametrize("padding", ["after the last target", "right", "left"])
def test_rows_longer_and_shorter_than_a_segment_and_an_empty_one(padding, path):
    model, real = small_n_transformer(), up_to(6, 4, 3, 2, 1, 0)
    if path != "fused":
        part = model.losses if path == "hooked losses" else model.coupler.pf_core
        part.register_forward_hook(lambda *_: None)
    check_padding(model, real.flip(1) if padding == "left" else real, padding in ("right", "left"))


@given(st.lists(st.booleans(), min_size=2 * LENGTH, max_size=2 * LENGTH))
def test_any_mask(marks):
    torch.manual_seed(0)
    check_padding(
        small_n_transformer(), torch.tensor([True] * LENGTH + marks).view(3, LENGTH), True
    )


def test_left_padding_does_not_shift_the_positions_of_a_hugging_face_model():
    check_padding(unsettle(wrapped(noise_eps=0.0)), up_to(6, 4, 2).flip(1), True)


@pytest.mark.parametrize("side", ["right", "left"])
def test_padded_labels_give_the_unpadded_losses_under_the_same_noise(side):
    model = small_n_transformer(noise_eps=0.1)
    tokens = small_n_transformer.tokens(2, 4)
    pads = small_n_transformer.tokens(2, 2)

    def padded(x, padding):
        return torch.cat([x, padding] if side == "right" else [padding, x], 1)

    torch.manual_seed(1)
    expected = model(tokens, tokens)
    torch.manual_seed(1)
    if side == "right":
        actual = model(padded(tokens, pads), padded(tokens, torch.full_like(pads, -100)))
    else:
        mask = padded(torch.ones_like(tokens), torch.zeros_like(pads))
        actual = model(padded(tokens, pads), padded(tokens, pads), attention_mask=mask)
    actual["logits"] = actual["logits"][:, :4] if side == "right" else actual["logits"][:, 2:]
    assert_all_close(actual, expected, 1e-5)


@pytest.mark.parametrize("hooked", [False, True])
def test_a_batch_of_nothing_but_padding_has_no_loss_and_no_gradient(hooked):
    model, tokens = small_n_transformer(), small_n_transformer.tokens(2, 4)
    if hooked:
        model.losses.register_forward_hook(lambda *_: None)
    found = outcome(model, lambda: model(tokens, targets=torch.full_like(tokens, -100)))
    assert not any(x.any() for x in found.values())


def test_a_replayed_step_follows_its_mask():
    model = small_n_transformer(noise_eps=0.1)
    tokens = small_n_transformer.tokens(2, LENGTH)
    real = up_to(2, 5).flip(1)

    def step():
        loss = model(tokens, targets=tokens, attention_mask=real)
        return loss, *torch.autograd.grad(loss, list(model.lm.parameters()))

    check_replays(step, real)
