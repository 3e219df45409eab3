"""Reference for `usage_loss`."""

from torch import Tensor

from slotfuse.precision import wide_dtype


def usage_loss(gates: Tensor, real: Tensor) -> Tensor:
    counted = real[..., None, None]
    return loss_of_totals(gates.to(wide_dtype(gates)).where(counted, 0).sum(1), counted.sum(1))


def loss_of_totals(totals: Tensor, tokens: Tensor) -> Tensor:
    """The loss from the gates' sums, ``[N, L, M]``, over so many tokens, ``[N, 1, 1]``."""
    share = totals / totals.sum(-1, keepdim=True).add(tokens.clamp_min(1), alpha=1e-8)
    return (share * (share + 1e-12).log()).sum(-1)
