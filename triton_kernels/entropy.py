"""Kernels for `usage_loss`. A program takes one layer of one sequence.

::

    share = totals / size        size = sum(totals) + 1e-8 tokens
    loss  = sum(share log(share + 1e-12))
"""

import triton
import triton.language as tl
from torch import Tensor

from slotfuse.precision import wide_dtype
from slotfuse.triton_kernels.launch import launch, padded, triton_dtype, view
from slotfuse.triton_kernels.tiles import head_matrix, load_tile, store_tile

_TILE_ELEMENTS = 4096


@triton.jit
def _is_real(real: tl.tuple, sample: tl.tensor, rows: tl.tensor, T: tl.tensor) -> tl.tensor:
    return tl.load(real[0] + sample * real[1] + rows.to(tl.int64) * real[2], rows < T, 0)[:, None]


@triton.jit(do_not_specialize=["T", "L"])
def _kernel(
    gates: tl.tuple,
    real: tl.tuple,
    d_loss: tl.tuple | None,
    out: tl.tuple,
    T: tl.tensor,
    L: tl.tensor,
    M: tl.constexpr,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """`out` is the loss, or given `d_loss` the gradient of the gates."""
    sample, layer = (tl.program_id(0) // L).to(tl.int64), (tl.program_id(0) % L).to(tl.int64)
    own, slots = head_matrix(gates, sample, 0, layer), tl.arange(0, SLOTS)
    sums, tokens = tl.zeros((ROWS, SLOTS), WIDE), tl.zeros((ROWS, 1), tl.int32)
    for start in range(0, T, ROWS):
        rows = start + tl.arange(0, ROWS)
        counts = _is_real(real, sample, rows, T) != 0
        sums += tl.where(counts, load_tile(own, rows, T, slots, M).to(WIDE), 0)
        tokens += counts.to(tl.int32)
    totals = tl.sum(sums, 0)  # [M]
    size = tl.sum(totals) + tl.full((), 1e-8, WIDE) * tl.maximum(tl.sum(tokens), 1)
    share = totals / size
    lifted = share + tl.full((), 1e-12, WIDE)
    if d_loss is None:
        tl.store(out[0] + sample * out[1] + layer * out[2], tl.sum(share * tl.log(lifted)))
    else:
        d_share = tl.log(lifted) + share / lifted
        upstream = tl.load(d_loss[0] + sample * d_loss[1] + layer * d_loss[2])
        d_totals = (d_share - tl.sum(share * d_share)) * (upstream / size)
        for start in range(0, T, ROWS):
            rows = start + tl.arange(0, ROWS)
            d_gates = tl.where(_is_real(real, sample, rows, T) != 0, d_totals[None, :], 0)
            store_tile(head_matrix(out, sample, 0, layer), rows, T, slots, M, d_gates)


def run(gates: Tensor, real: Tensor, d_loss: Tensor | None, out: Tensor) -> None:
    batch, length, layers, slots = gates.shape
    launch(
        _kernel,
        batch * layers,
        gates.device,
        *map(view, (gates, real, d_loss, out)),
        length,
        layers,
        M=slots,
        ROWS=max(_TILE_ELEMENTS // padded(slots), 1),
        SLOTS=padded(slots),
        WIDE=triton_dtype(wide_dtype(gates)),
        num_warps=8,
    )
