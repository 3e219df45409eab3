"""`return_terms=True` on the N-Transformer."""

import pytest
import torch
from small_models import small_n_transformer

from slotfuse.models import as_one_batch


def test_the_terms_are_the_authors_and_sum_to_the_loss():
    model, tokens, results = small_n_transformer(), small_n_transformer.tokens(2, 6), []
    for options in {}, {"return_terms": True}:
        torch.manual_seed(1)
        results.append(model(tokens, tokens, **options))
    authors, found = results
    assert found.terms == {"cross_entropy": authors["loss_llm"], "field": authors["loss_pf"]}
    assert found.loss == authors["loss"] == sum(found.terms.values())
    assert (found.n_targets, found.counts["sequences"]) == (10, 2)


def test_shares_leave_no_parameter_waiting_under_ddp(group_of_one):
    model = torch.nn.parallel.DistributedDataParallel(small_n_transformer())
    tokens = small_n_transformer.tokens(2, 5)
    for _ in range(2):
        (batch,) = as_one_batch(model, [{"x": tokens, "targets": tokens}])
        model(**batch, return_terms=True).loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_bad_arguments_are_refused():
    model, tokens = small_n_transformer(), small_n_transformer.tokens(2, 5)
    with pytest.raises(ValueError, match="return_terms needs y or targets"):
        model(tokens, return_terms=True)
