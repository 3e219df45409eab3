"""`return_terms=True` on the N-Transformer, and accumulating with `LossTerms`."""

import pytest
import torch
from n_transformer_samples import state_of
from parity import assert_all_close
from small_models import small_n_transformer
from with_pytorch import outcome

from slotfuse.nn import LossTerms


def uneven_batch():
    """Rows of 6, 2, 0 and 5 real tokens, of which 13 - 3 are scored."""
    tokens, targets = small_n_transformer.tokens(2, 4, 6)
    mask = torch.arange(6) < torch.tensor([6, 2, 0, 5])[:, None]
    targets[0, :3] = -100
    return tokens, targets, mask


def test_the_terms_are_the_authors_and_sum_to_the_loss():
    model, tokens, results = small_n_transformer(), small_n_transformer.tokens(2, 6), []
    for options in {}, {"return_terms": True}:
        torch.manual_seed(1)
        results.append(model(tokens, tokens, **options))
    authors, found = results
    assert found.terms == {"cross_entropy": authors["loss_llm"], "field": authors["loss_pf"]}
    assert found.loss == authors["loss"] == sum(found.terms.values())
    assert (found.n_targets, found.counts["field"]) == (10, 2)


@pytest.mark.parametrize("sizes", [[1, 3], [2, 1, 1]])
def test_uneven_batches_accumulate_to_the_whole(sizes):
    model, batch = small_n_transformer().double(), (*uneven_batch(), torch.randn(4, 12, 4).double())

    def terms(tokens, targets, mask, field):
        model.coupler.initial_state = lambda *_, **__: state_of(model.coupler, field)
        return model(tokens, targets=targets, attention_mask=mask, return_terms=True)

    def accumulated():
        parts = [terms(*part) for part in zip(*[x.split(sizes) for x in batch], strict=True)]
        totals = {name: sum(part.counts[name] for part in parts) for name in parts[0].counts}
        assert totals == {"cross_entropy": 10, "field": 3}
        return sum(part.share(totals) for part in parts)

    whole = outcome(model, lambda: terms(*batch).loss)
    assert_all_close(outcome(model, accumulated), whole, 1e-10)


def test_shares_leave_no_parameter_waiting_under_ddp(group_of_one):
    model = torch.nn.parallel.DistributedDataParallel(small_n_transformer())
    tokens = small_n_transformer.tokens(2, 5)
    for _ in range(2):
        found = model(tokens, targets=tokens, return_terms=True)
        found.share(found.counts).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize("total", [0, torch.tensor(0)])
def test_a_share_of_nothing_is_zero(total):
    zero = torch.zeros(())
    assert LossTerms(zero, {"a": zero}, {"a": torch.tensor(0)}).share({"a": total}) == 0


def test_bad_arguments_are_refused():
    model, tokens = small_n_transformer(), small_n_transformer.tokens(2, 5)
    with pytest.raises(ValueError, match="return_terms needs y or targets"):
        model(tokens, return_terms=True)
    with pytest.raises(ValueError, match=r"keys \['cross_entropy', 'field'\], got \['field'\]"):
        model(tokens, targets=tokens, return_terms=True).share({"field": 2})
