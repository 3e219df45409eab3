"""Reference for `linear_cross_entropy`: whole and differentiable, or a chunk at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from slotfuse import logit_chunks
from slotfuse.backend import can_read
from slotfuse.logit_chunks import LossCall, LossGradients
from slotfuse.precision import as_dtype, wide_dtype, without_autocast


def whole(call: LossCall) -> Tensor:
    """The loss from all the logits at once, which any transform of PyTorch can differentiate."""
    hidden, weight, bias, targets, ignore_index, mean, dtype = call
    hidden, columns, weights = _read_targets(hidden, targets, ignore_index, weight.shape[0], dtype)
    with without_autocast(hidden):
        logits = F.linear(hidden, weight.to(dtype), None if bias is None else bias.to(dtype))
    picked = logits.log_softmax(-1, dtype=wide_dtype(logits)).gather(1, columns)
    total = _total(picked, weights)
    return total / weights.count_nonzero().clamp_min(1) if mean else total


def forward(call: LossCall, loss: Tensor, factor: Tensor, gradients: LossGradients) -> None:
    """Fill `loss` and `gradients`. `factor` turns those into the gradients of `loss`."""
    hidden, weight, bias, targets, ignore_index, mean, dtype = call
    (vocabulary, width), d_hidden, kept = weight.shape, gradients.hidden, None
    known = are_all_scored(targets, vocabulary, ignore_index)
    if not known and can_read(targets):  # leave the ignored tokens out
        kept = (targets.reshape(-1) != ignore_index).nonzero()[:, 0]
        hidden, targets = hidden.reshape(-1, width)[kept], targets.reshape(-1)[kept]
        known = _are_known_columns(targets, vocabulary)
        if d_hidden is not None:
            gradients = gradients._replace(hidden=d_hidden.new_empty(hidden.shape))

    if known:
        hidden, columns = as_dtype(hidden.reshape(-1, width), dtype), targets.reshape(-1, 1).long()
        share = 1 / columns.shape[0] if mean else 1
        torch.mul(_sweep(hidden, weight, bias, columns, None, gradients).sum(), -share, out=loss)
        factor.fill_(share / logit_chunks.lift(dtype))
    else:
        hidden, columns, weights = _read_targets(hidden, targets, ignore_index, vocabulary, dtype)
        total = _total(_sweep(hidden, weight, bias, columns, weights, gradients), weights)
        factor.fill_(1).div_(weights.count_nonzero().clamp_min(1) if mean else 1)
        torch.mul(total, factor, out=loss)
        factor /= logit_chunks.lift(dtype)
    if kept is not None and d_hidden is not None and gradients.hidden is not None:
        d_hidden.zero_().index_copy_(0, kept, gradients.hidden)


def _sweep(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    columns: Tensor,
    weights: Tensor | None,
    gradients: LossGradients,
) -> Tensor:
    """Fill `gradients`, and return the log-probability of each token's column."""
    vocabulary, wide, lift = weight.shape[0], wide_dtype(hidden), logit_chunks.lift(hidden.dtype)
    picked = hidden.new_empty(columns.shape, dtype=wide)

    def score(logits: Tensor, rows: slice) -> None:
        if logits.shape[1] > vocabulary:
            logits[:, vocabulary:] = -torch.inf
        log_probs, wanted, found = as_dtype(logits, wide), columns[rows], picked[rows]
        torch.log_softmax(log_probs, -1, out=log_probs)
        torch.gather(log_probs, 1, wanted, out=found)
        if gradients.any_wanted:
            torch.softmax(log_probs, -1, out=log_probs)  # on some CPUs twice as fast as `exp`
            d_logits = log_probs.scatter_(1, wanted, found.expm1())
            if weights is not None or lift != 1:
                d_logits *= lift if weights is None else weights[rows] * lift
            logits.copy_(d_logits)  # which does nothing if they are one tensor

    # Beside 16-bit logits lies their float32 copy.
    row_bytes = vocabulary * sum(dtype.itemsize for dtype in {hidden.dtype, wide})
    chunks = logit_chunks.count_chunks(hidden.shape[0], hidden.shape[1], row_bytes)
    logit_chunks.sweep(hidden, weight, bias, gradients, chunks, score)
    return picked


def are_all_scored(targets: Tensor, vocabulary: int, ignore_index: int) -> bool:
    """Whether the host sees at a glance that every target is valid, and that none is ignored."""
    return not 0 <= ignore_index < vocabulary and _are_known_columns(targets, vocabulary)


def _are_known_columns(targets: Tensor, vocabulary: int) -> bool:
    """Whether the host can see that there are targets, and that none is outside the vocabulary."""
    if not can_read(targets) or targets.numel() == 0:
        return False
    least, most = targets.aminmax()
    return least.item() >= 0 and most.item() < vocabulary


def _read_targets(
    hidden: Tensor, targets: Tensor, ignore_index: int, vocabulary: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """For each token its hidden state, a column that is safe to read, and its weight in the loss.

    An ignored token gets a state and a weight of 0. A target outside the vocabulary weighs NaN.
    """
    targets = targets.reshape(-1, 1).long()
    scored, columns = targets != ignore_index, targets.clamp(0, vocabulary - 1)
    weights = torch.where(columns == targets, 1.0, torch.nan).float().where(scored, 0)
    return hidden.reshape(-1, hidden.shape[-1]).to(dtype).where(scored, 0), columns, weights


def _total(picked: Tensor, weights: Tensor) -> Tensor:
    """The summed loss. What an ignored token picked may be -inf."""
    return (-picked * weights).where(weights != 0, 0).sum()
