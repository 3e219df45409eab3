"""Context parallelism for the scans: ranks hold stretches of T and exchange boundary states.

A stretch turns a state s into ``decay * s + own``. Every rank gathers each stretch's pair, folds
those before its own into its initial state, and then scans its stretch as usual.
"""

from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from slotfuse.precision import wide_dtype, without_autocast


def exchange_states(
    write: Tensor,
    kept: Tensor,
    tokens: list[Tensor],
    initial: list[Tensor] | None,
    group: dist.ProcessGroup,
) -> tuple[list[Tensor], list[Tensor]]:
    """The states entering this rank's stretch, and those after the last rank's.

    Args:
        write: ``[B, T, S, M]``, where S is 1 or G.
        kept: ``[B, T + 1, S, M]``, what the stretch's end keeps of the state before each token.
        tokens: each ``[B, T, G, D]``.
        initial: one ``[B, M, G, D]`` for each of `tokens`, the same on every rank.
    """
    dtype = wide_dtype(write, kept, *tokens, *(initial or ()))
    widths = [x.shape[-1] for x in tokens]
    weights = (write * kept[:, 1:]).to(dtype).permute(0, 2, 3, 1)  # [B, S, M, T]
    with without_autocast(write):
        own = torch.cat([weights @ x.transpose(1, 2).to(dtype) for x in tokens], -1)  # [B,G,M,D]
    decay = kept[:, 0, :, :, None].expand(*own.shape[:3], 1)
    stretches = _AllGather.apply(torch.cat([decay, own], -1).transpose(1, 2), group)

    states = [
        torch.zeros_like(stretches[0, ..., 1:]) if initial is None else torch.cat(initial, -1)
    ]
    for stretch in stretches.unbind():
        states.append(stretch[..., :1] * states[-1] + stretch[..., 1:])
    # Indexing the stack ties rank 0 to the gather too, so that all ranks meet in its backward.
    boundaries = torch.stack(states)
    entering, final = boundaries[dist.get_rank(group)], boundaries[-1]
    return list(entering.split(widths, -1)), [x.contiguous() for x in final.split(widths, -1)]


class _AllGather(torch.autograd.Function):
    """Stacks every rank's tensor. Each rank's gradient is summed over all ranks' uses of it."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        gathered = [local.new_empty(local.shape) for _ in range(dist.get_world_size(group))]
        dist.all_gather(gathered, local.contiguous(), group=group)
        return torch.stack(gathered)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled():
            raise RuntimeError("a scan split over a process group has no second derivative")
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return total[dist.get_rank(ctx.group)], None
