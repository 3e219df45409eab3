"""Cross-entropy straight from hidden states, without keeping the logits."""

from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slotfuse.nn.fusion import is_plain
from slotfuse.nn.padding import IGNORE_INDEX
from slotfuse.nn.projections import pack, product_dtype
from slotfuse.ops.arguments import INTEGERS, Arguments
from slotfuse.precision import wide_dtype, without_autocast
from slotfuse.torch_internals import in_forward_mode, in_function_transform, running_checkpoint

# Tokens are split into more chunks as the vocabulary grows. The count does not depend on B or T,
# so one compiled graph serves every shape.
_COLUMNS_PER_CHUNK = 4096
_MAX_CHUNKS = 8
# A float16 sum over this many tokens' gradients is safe for hidden states up to 64.
_FLOAT16_SAFE_TOKENS = 1024


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = IGNORE_INDEX,
    reduction: Literal["mean", "sum"] = "mean",
) -> Tensor:
    """The cross-entropy of ``F.linear(hidden, weight, bias)`` against `targets`.

    `hidden` is ``[..., D]``, `weight` ``[V, D]`` and `targets` ``[...]``. If every target is
    `ignore_index`, the loss and its gradients are 0. Logits exist for a chunk of tokens at a time
    and none are kept, except under `torch.func` and forward-mode differentiation.
    """
    check = Arguments("linear_cross_entropy")
    check.tensor("hidden", hidden, "... D")
    check.tensor("weight", weight, "V D")
    check.tensor("targets", targets, "...", dtypes=INTEGERS)
    check.optional("bias", bias, "V")
    check.at_least(1, "V")
    if reduction not in ("mean", "sum"):
        raise ValueError(f"{check.op}: reduction must be 'mean' or 'sum', got {reduction!r}")

    targets = targets.reshape(-1, 1).long()
    scored = targets != ignore_index
    hidden = hidden.reshape(-1, check["D"]).to(product_dtype(weight)).where(scored, 0)
    wanted = targets.where(scored, 0)
    if not torch.compiler.is_compiling() and (in_function_transform() or in_forward_mode()):
        log_probs = F.linear(hidden, weight, bias).log_softmax(-1, dtype=wide_dtype(hidden))
        total = -log_probs.gather(1, wanted).where(scored, 0).sum()
    else:
        inputs = hidden, weight, bias
        needs = [torch.is_grad_enabled() and x is not None and x.requires_grad for x in inputs]
        total = _SummedLoss.apply(*inputs, wanted, scored, *needs)
    return total if reduction == "sum" else total / scored.sum().clamp_min(1)


def head_cross_entropy(hidden: Tensor, head: nn.Linear, targets: Tensor) -> Tensor:
    """The mean cross-entropy of ``head(hidden)``: fused for a plain head, or else by calling it."""
    if is_plain(head):
        return linear_cross_entropy(hidden, head.weight, targets, bias=head.bias)
    return cross_entropy(head(hidden), targets)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """As `head_cross_entropy`, from logits that exist already."""
    logits = logits.flatten(0, -2).to(wide_dtype(logits))
    total = F.cross_entropy(logits, targets.flatten().long(), reduction="sum")
    return total / (targets != IGNORE_INDEX).sum().clamp_min(1)


class _Operands(NamedTuple):
    """What the chunks read, in the dtype of the product and with the vocabulary padded."""

    hidden: Tensor  # [n, D], 0 where a token is not scored
    weight: Tensor  # [padded V, D]
    bias: Tensor | None  # [padded V], -inf in the padding
    wanted: Tensor  # [n, 1], each token's target
    scored: Tensor  # [n, 1]


class _Sums(NamedTuple):
    """The summed loss, and those of its gradients that were asked for."""

    loss: Tensor
    gradients: list[Tensor | None]  # for hidden, weight and bias


class _SummedLoss(torch.autograd.Function):
    """Takes the gradients while each chunk's logits exist, so the backward pass only scales them.

    In float16 the small gradients would round to zero before a loss scale arrives. There the
    backward pass makes the logits again, and scales their gradient before it rounds it.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        wanted: Tensor,
        scored: Tensor,
        for_hidden: bool,
        for_weight: bool,
        for_bias: bool,
    ) -> Tensor:
        ctx.vocab, ctx.needs = weight.shape[0], (for_hidden, for_weight, for_bias)
        ctx.waits_for_scale = hidden.dtype == torch.float16
        operands = _Operands(hidden, *_padded_head(weight, bias), wanted, scored)
        if ctx.waits_for_scale:
            ctx.save_for_backward(*operands)
            return _sum_over_chunks(operands, ctx.vocab, (False, False, False)).loss
        sums = _sum_over_chunks(operands, ctx.vocab, ctx.needs)
        ctx.save_for_backward(*sums.gradients)
        return sums.loss

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise RuntimeError(
                "the fused cross-entropy has no second derivative; for create_graph=True, "
                "compute the loss from the model's logits"
            )
        gradients = ctx.saved_tensors
        if ctx.waits_for_scale:
            operands = _Operands(*gradients)
            # Without a loss scale, still lift the gradients as far as their sums allow.
            safe = (_FLOAT16_SAFE_TOKENS / operands.scored.sum()).clamp_max(1)
            scale = d_loss.abs().maximum(safe)
            gradients = _sum_over_chunks(operands, ctx.vocab, ctx.needs, scale).gradients
            d_loss = d_loss / scale
        scaled = [None if d is None else d.to(d_loss.dtype) * d_loss for d in gradients]
        return *scaled, None, None, None, None, None


def _padded_head(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The head at an aligned width. A bias of -inf hides the padding without editing the logits."""
    vocab, padded = weight.shape[0], pack([weight]).weight
    if bias is None and padded.shape[0] == vocab:
        return padded, None
    bias = padded.new_zeros(vocab) if bias is None else bias.to(padded.dtype)
    return padded, F.pad(bias, (0, padded.shape[0] - vocab), value=-torch.inf)


def _sum_over_chunks(
    operands: _Operands, vocab: int, needs: tuple[bool, bool, bool], scale: Tensor | None = None
) -> _Sums:
    """`needs` says which gradients to take, and `scale` multiplies them."""
    hidden, weight, bias, wanted, scored = operands
    for_hidden, for_weight, for_bias = needs
    tokens, chunks = hidden.shape[0], min(-(-vocab // _COLUMNS_PER_CHUNK), _MAX_CHUNKS)
    wide = wide_dtype(hidden)
    losses, d_hidden = [], []
    d_weight = weight.new_zeros(vocab, weight.shape[1], dtype=wide) if for_weight else None
    d_bias = weight.new_zeros(vocab, dtype=wide) if for_bias else None
    with without_autocast(hidden):
        for chunk in range(chunks):
            rows = slice(chunk * tokens // chunks, (chunk + 1) * tokens // chunks)
            log_probs = F.linear(hidden[rows], weight, bias).log_softmax(-1, dtype=wide)
            losses.append(-log_probs[:, :vocab].gather(1, wanted[rows]))
            if any(needs):
                d_logits = _logits_gradient(log_probs, wanted[rows], losses[-1])
                d_logits = (d_logits if scale is None else d_logits * scale).to(hidden.dtype)
                if for_hidden:
                    d_hidden.append(d_logits @ weight)
                if d_weight is not None:
                    d_weight += (d_logits.T @ hidden[rows])[:vocab]
                if d_bias is not None:
                    d_bias += d_logits.where(scored[rows], 0).sum(0, dtype=wide)[:vocab]
                del d_logits
            del log_probs  # or it would outlive the making of the next chunk's
    loss = torch.cat(losses).where(scored, 0).sum()
    return _Sums(loss, [torch.cat(d_hidden) if for_hidden else None, d_weight, d_bias])


def _logits_gradient(log_probs: Tensor, wanted: Tensor, loss: Tensor) -> Tensor:
    """The probabilities, less 1 at the target. This may overwrite `log_probs`."""
    # The compiler fuses this form, and a selective checkpoint may be holding on to `log_probs`.
    if torch.compiler.is_compiling() or running_checkpoint() is not None:
        columns = torch.arange(log_probs.shape[1], device=log_probs.device)
        return torch.where(columns == wanted, torch.expm1(-loss), log_probs.exp())
    return log_probs.exp_().scatter_(1, wanted, torch.expm1(-loss))
