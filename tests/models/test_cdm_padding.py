"""A padded batch gives the loss and gradients of its real tokens, whatever the padding holds."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from cdm_samples import Shapes, assert_same_loss
from hypothesis import given
from hypothesis import strategies as st
from small_models import small_cdm
from with_pytorch import check_compiles_once, check_replays

from slotfuse.models.cdm import marginal_entropy_loss
from slotfuse.nn import documents
from slotfuse.testing import assert_close

JUNK = st.sampled_from([0, 3, -100, -1, 10**6])


def loss_of_each_alone(model, sequences):
    """The training loss of ``(tokens, targets)`` pairs, from each one's own logits."""
    sequences = [pair for pair in sequences if len(pair[0])]
    outputs = [model(tokens[None]) for tokens, _ in sequences]
    logits = torch.cat([logits[0] for logits, _ in outputs])
    aux_loss = sum(aux for _, aux in outputs) / len(outputs)
    return F.cross_entropy(logits, torch.cat([targets for _, targets in sequences])) + aux_loss


@given(st.lists(st.integers(0, 9), min_size=1, max_size=3).filter(lambda n: max(n) > 2), JUNK)
def test_padding_follows_the_last_target(device, lengths, junk):
    model = small_cdm(n_layers=1).to(device).double()
    tokens, targets = small_cdm.tokens(2, len(lengths), 9, device=device)
    for row, length in enumerate(lengths):
        targets[row, : length // 2] = -100  # a prompt, whose tokens are real
        tokens[row, length:], targets[row, length:] = junk, -100
    alone = [(tokens[row, :n], targets[row, :n]) for row, n in enumerate(lengths)]
    loss = model(tokens, targets=targets)
    assert_same_loss(model, loss, model, loss_of_each_alone(model, alone), 1e-8)


@given(
    st.lists(st.booleans(), min_size=18, max_size=18).filter(lambda marks: sum(marks) > 4),
    JUNK,
    st.sampled_from([torch.bool, torch.long, torch.float32]),
)
def test_a_mask_marks_padding_anywhere(device, marks, junk, dtype):
    model = small_cdm(n_layers=1).to(device).double()
    real = torch.tensor(marks, device=device).view(2, 9)
    tokens, targets = small_cdm.tokens(2, 2, 9, device=device).masked_fill(~real, junk)
    alone = [(tokens[row, real[row]], targets[row, real[row]]) for row in range(2)]
    loss = model(tokens, targets=targets, attention_mask=real.to(dtype))
    assert_same_loss(model, loss, model, loss_of_each_alone(model, alone), 1e-8)

    logits, aux_loss = model(tokens, attention_mask=real.to(dtype))
    assert_close(F.cross_entropy(logits[real], targets[real]) + aux_loss, loss, 1e-8)


@pytest.mark.parametrize("with_mask", [False, True])
@pytest.mark.parametrize("offsets", [[0, 5, 5, 12], [0, 5, 12, 42], [0, 5, 42]], ids=str)
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_a_packed_row_with_a_padded_tail(device, offsets, with_mask, as_on_a_gpu, monkeypatch):
    if as_on_a_gpu:
        monkeypatch.setattr(documents, "can_read", lambda _: False)
    model = small_cdm(n_layers=1).to(device).double()
    tokens, targets = small_cdm.tokens(2, 1, 42, device=device)  # the tail is longer than max_len
    tokens[0, 12:], targets[0, 12:] = -7, 3 if with_mask else -100
    mask = (torch.arange(42, device=device) < 12)[None] if with_mask else None
    cu_seqlens = torch.tensor(offsets, dtype=torch.int32, device=device)
    loss = model(tokens, targets=targets, attention_mask=mask, cu_seqlens=cu_seqlens)
    alone = [(tokens[0, a:b], targets[0, a:b]) for a, b in itertools.pairwise([0, 5, 12])]
    assert_same_loss(model, loss, model, loss_of_each_alone(model, alone), 1e-8)


def test_each_packed_document_is_as_if_alone():
    model, (tokens, targets) = small_cdm(n_layers=1).double(), small_cdm.tokens(2, 1, 14)
    targets[0, [4, 5, 12, 13]] = -100
    loss = model(tokens, targets=targets, cu_seqlens=torch.tensor([0, 6, 14]))
    real = [(tokens[0, a:b], targets[0, a:b]) for a, b in [(0, 4), (6, 12)]]
    assert_same_loss(model, loss, model, loss_of_each_alone(model, real), 1e-8)


def test_a_mask_moves_the_offsets_of_packed_documents():
    model, tokens = small_cdm(n_layers=1).double(), small_cdm.tokens(1, 10)
    real = torch.tensor([[0, 0, 1, 1, 1, 0, 1, 1, 0, 1]]).bool()
    logits, aux_loss = model(tokens, attention_mask=real, cu_seqlens=torch.tensor([1, 6, 10]))
    expected = model(tokens[real][None], cu_seqlens=torch.tensor([0, 3, 6]))
    assert_close(logits[real], expected[0][0], 1e-9)
    assert_close(aux_loss, expected[1], 1e-9)


def test_nothing_but_padding_gives_zero():
    model, tokens = small_cdm(n_layers=1), small_cdm.tokens(2, 5)
    loss = model(tokens, targets=torch.full_like(tokens, -100))
    assert not any(x.any() for x in (loss, *torch.autograd.grad(loss, list(model.parameters()))))


@pytest.mark.parametrize("offsets", [[0, 5, 9], [2, 5, 10], [0, 13, 14]], ids=str)
def test_offsets_must_cover_the_real_tokens_in_short_documents(offsets):
    tokens = small_cdm.tokens(1, offsets[-1] + (offsets[-1] == 9))
    with pytest.raises(ValueError, match="cu_seqlens must rise from 0 to T"):
        small_cdm(n_layers=1)(tokens, targets=tokens, cu_seqlens=torch.tensor(offsets))


def test_a_block_refuses_a_document_longer_than_max_len():
    block, x = small_cdm(n_layers=1).blocks[0], torch.randn(1, 15, 24)
    for call in block, block.self_attn, lambda *args, **more: block(*args, True, **more):
        with pytest.raises(ValueError, match=r"at most max_len=12, got \[0, 2, 15\]"):
            call(x, cu_seqlens=torch.tensor([0, 2, 15]))


def test_a_mask_of_another_shape_is_refused():
    tokens = small_cdm.tokens(2, 5)
    with pytest.raises(ValueError, match=r"attention_mask must have shape \[B=2, T=5\]"):
        small_cdm(n_layers=1)(tokens, attention_mask=torch.ones(2, 4))


def test_the_host_reads_no_mask():
    model, (tokens, targets) = small_cdm(n_layers=1), small_cdm.tokens(2, 2, 6)
    mask = torch.tensor([[0, 0, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0]])
    check_replays(lambda: [model(tokens, targets=targets, attention_mask=mask)], mask)


@pytest.mark.slow
def test_a_mask_compiles():
    mask = torch.tensor([[0, 0, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0]])
    check_compiles_once(small_cdm(n_layers=1), [small_cdm.tokens(2, 7)], attention_mask=mask)


def test_the_packed_entropy_loss_is_linear_in_memory():
    gates, offsets = torch.rand(1, 4000, 3, requires_grad=True), torch.arange(0, 4001, 4)
    with Shapes() as run:
        loss = marginal_entropy_loss(gates, offsets)
        loss.backward()
    assert max(shape.numel() for _, shape in run.seen) <= gates.numel()
    assert_close(loss, marginal_entropy_loss(gates.view(1000, 4, 3)))


@pytest.mark.parametrize("mask", [[0, 0, -1e9], [0, 0, -torch.inf], [1, 2, 0]])
def test_an_additive_mask_or_document_numbers_are_refused(mask):
    with pytest.raises(ValueError, match="attention_mask must be from 0 to 1"):
        small_cdm(n_layers=1)(small_cdm.tokens(1, 3), attention_mask=torch.tensor([mask]))
