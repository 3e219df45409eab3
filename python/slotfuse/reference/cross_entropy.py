"""Reference for `linear_cross_entropy`: whole and differentiable, or a chunk at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from slotfuse import logit_chunks
from slotfuse.logit_chunks import Gradients
from slotfuse.precision import wide_dtype, without_autocast


def whole(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    ignore_index: int,
    mean: bool,
    dtype: torch.dtype,
) -> Tensor:
    """The loss from all the logits at once, which any transform of PyTorch can differentiate."""
    hidden, columns, weights = _read_targets(hidden, targets, ignore_index, weight.shape[0], dtype)
    with without_autocast(hidden):
        logits = F.linear(hidden, weight.to(dtype), None if bias is None else bias.to(dtype))
    picked = logits.log_softmax(-1, dtype=wide_dtype(logits)).gather(1, columns)
    total = _total(picked, weights)
    return total / weights.count_nonzero().clamp_min(1) if mean else total


def forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    ignore_index: int,
    mean: bool,
    dtype: torch.dtype,
    loss: Tensor,
    factor: Tensor,
    gradients: Gradients,
) -> None:
    """Fill `loss` and `gradients`. `factor` turns those into the gradients of `loss`."""
    vocabulary, lift = weight.shape[0], logit_chunks.lift(dtype)
    hidden, columns, weights = _read_targets(hidden, targets, ignore_index, vocabulary, dtype)
    picked = loss.new_empty(columns.shape)

    def score(logits: Tensor, rows: slice) -> None:
        logits[:, vocabulary:] = -torch.inf
        log_probs = logits.to(loss.dtype)
        torch.log_softmax(log_probs, -1, out=log_probs)
        torch.gather(log_probs, 1, columns[rows], out=picked[rows])
        if gradients.any_wanted:
            d_logits = log_probs.exp_().scatter_(1, columns[rows], picked[rows].expm1())
            torch.mul(d_logits, weights[rows] * lift, out=logits)

    tokens, width = hidden.shape
    # Beside 16-bit logits lies their float32 copy.
    row_bytes = vocabulary * (dtype.itemsize + (loss.itemsize if loss.dtype != dtype else 0))
    chunks = logit_chunks.count_chunks(tokens, width, row_bytes)
    logit_chunks.sweep(hidden, weight, bias, gradients, chunks, score)
    factor.fill_(1)
    if mean:
        factor /= weights.count_nonzero().clamp_min(1)
    loss.copy_(_total(picked, weights) * factor)
    factor /= lift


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
