"""Cross-entropy straight from hidden states, without keeping the logits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slotfuse.nn.fusion import is_plain
from slotfuse.nn.padding import IGNORE_INDEX
from slotfuse.nn.projections import pack
from slotfuse.ops.arguments import INTEGERS, Arguments
from slotfuse.precision import wide_dtype, without_autocast

# Tokens are split into more chunks as the vocabulary grows. The count does not depend on B or T,
# so one compiled graph serves every shape.
_COLUMNS_PER_CHUNK = 4096
_MAX_CHUNKS = 8
# The weight's gradient sums over tokens before any mean or loss scale, so in float16 it is shrunk.
_FLOAT16_HEADROOM = 256


def head_cross_entropy(hidden: Tensor, head: nn.Linear, targets: Tensor) -> Tensor:
    """The mean cross-entropy of ``head(hidden)``, ``[..., V]``, against `targets`, ``[...]``.

    Targets of -100 are ignored; if all are, the loss and its gradients are 0. For a plain head
    without a bias, logits exist for a chunk of tokens at a time and none are kept.
    """
    check = Arguments("cross-entropy")
    check.tensor("hidden", hidden, "... D")
    check.tensor("targets", targets, "...", dtypes=INTEGERS)
    if not is_plain(head) or head.bias is not None:
        return cross_entropy(head(hidden), targets)
    weight, vocab = pack([head.weight]).weight, head.weight.shape[0]
    hidden, targets = hidden.flatten(0, -2).to(weight.dtype), targets.flatten().long()
    needs = [torch.is_grad_enabled() and x.requires_grad for x in (hidden, weight)]
    return _CrossEntropy.apply(hidden, weight, targets, vocab, *needs)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """As `head_cross_entropy`, from logits that exist already."""
    logits = logits.flatten(0, -2).to(wide_dtype(logits))
    return F.cross_entropy(logits, targets.flatten().long(), reduction="sum") / _counted(targets)


def _counted(targets: Tensor) -> Tensor:
    return (targets != IGNORE_INDEX).sum().clamp_min(1)


def _sum_over_chunks(
    hidden: Tensor, weight: Tensor, targets: Tensor, vocab: int, for_hidden: bool, for_weight: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The summed loss and the gradients asked for. Rows of `weight` past `vocab` are padding."""
    tokens, chunks = hidden.shape[0], min(-(-vocab // _COLUMNS_PER_CHUNK), _MAX_CHUNKS)
    headroom = _FLOAT16_HEADROOM if hidden.dtype == torch.float16 else 1
    losses, d_hidden, d_weight = [], [], None
    with without_autocast(hidden):
        for chunk in range(chunks):
            rows = slice(chunk * tokens // chunks, (chunk + 1) * tokens // chunks)
            counts = targets[rows, None] != IGNORE_INDEX  # [n, 1]
            wanted = targets[rows, None] * counts
            loss, d_logits = _score(hidden[rows], weight, wanted, vocab, for_hidden or for_weight)
            losses.append(torch.where(counts, loss, 0).sum())
            # Ignored rows are zeroed on the narrow side of each product.
            if d_logits is not None and for_hidden:
                d_hidden.append((d_logits @ weight) * counts)
            if d_logits is not None and for_weight:
                part = d_logits.T @ (hidden[rows] * (counts.to(hidden.dtype) / headroom))
                if d_weight is None:
                    d_weight = torch.zeros_like(part, dtype=loss.dtype)
                d_weight.add_(part, alpha=headroom)
            del d_logits  # or it would outlive the making of the next chunk's
    return torch.stack(losses).sum(), torch.cat(d_hidden) if for_hidden else None, d_weight


def _score(
    hidden: Tensor, weight: Tensor, wanted: Tensor, vocab: int, with_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    """Each row's loss, ``[n, 1]``, and its gradient in the logits."""
    logits, columns = F.linear(hidden, weight), torch.arange(weight.shape[0], device=weight.device)
    if weight.shape[0] > vocab:
        logits.masked_fill_(columns >= vocab, -torch.inf)
    log_probs = logits.log_softmax(-1, dtype=wide_dtype(logits))
    loss = -log_probs[:, :vocab].gather(1, wanted)
    if not with_gradient:
        return loss, None
    probs = log_probs.exp_()
    if torch.compiler.is_compiling():
        d_logits = probs - (columns == wanted).to(probs.dtype)  # fuses, where a scatter would not
    else:
        d_logits = probs.scatter_(1, wanted, torch.expm1(-loss))
    return loss, d_logits.to(hidden.dtype)


class _CrossEntropy(torch.autograd.Function):
    """Takes the gradients while each chunk's logits exist; the backward pass only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        vocab: int,
        for_hidden: bool,
        for_weight: bool,
    ) -> Tensor:
        total, d_hidden, d_weight = _sum_over_chunks(
            hidden, weight, targets, vocab, for_hidden, for_weight
        )
        count = _counted(targets)
        ctx.save_for_backward(d_hidden, d_weight, count)
        return total / count

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise RuntimeError(
                "the fused cross-entropy has no second derivative; for create_graph=True, "
                "compute the loss from the model's logits"
            )
        d_hidden, d_weight, count = ctx.saved_tensors
        scale = d_loss / count
        scaled = [None if d is None else d.to(scale.dtype) * scale for d in (d_hidden, d_weight)]
        return *scaled, None, None, None, None
