"""Kernels for `logits_loss` and `linear_cross_entropy`, whose products are in `logit_chunks`.

For a token with logits z and the target t::

    loss     = log(sum(exp(z))) - z[t]
    d_logits = softmax(z) - onehot(t)
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from slotfuse import logit_chunks
from slotfuse.logit_chunks import LossCall, LossGradients
from slotfuse.triton_kernels.launch import ceil_div, launch, padded, row_view, triton_dtype, view
from slotfuse.triton_kernels.rows import load_rows, store_rows
from slotfuse.triton_kernels.tuning import RowTiles, tile_rule

_VECTOR_BYTES = 16  # what a thread loads at once
_TOTAL_TILE = 4096
_LOG2_E = tl.constexpr(1.4426950408889634)
_LOWEST = tl.constexpr(-3e38)  # a maximum that starts at -inf would meet a logit of -inf in a NaN


@triton.jit(do_not_specialize=["n_rows", "ignore_index"])
def _prepare_kernel(
    hidden: tl.tuple,
    targets: tl.tuple,
    operand_out: tl.tensor,
    n_rows: tl.tensor,
    ignore_index: tl.tensor,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """Cast the hidden states. An ignored token's may hold anything, and becomes 0."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    target = tl.load(targets[0] + rows * targets[1], mask=rows < n_rows, other=0)
    scored = (rows < n_rows) & (target != ignore_index)
    for start in range(0, D, COLS):
        cols = start + tl.arange(0, COLS)
        tile = load_rows(hidden[0] + rows * hidden[1], hidden[2], scored, cols, D)
        store_rows(operand_out + rows * D, rows < n_rows, cols, D, tile)


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    """`tl.exp`, without the instructions that it spends on results below 1e-38."""
    return tl.exp2(x * tl.full((), _LOG2_E, x.dtype))


@triton.jit(do_not_specialize=["first_row", "ignore_index"])
def _score_kernel(
    logits: tl.tensor,
    targets: tl.tuple,
    losses_out: tl.tensor,
    d_logits_out: tl.tensor | None,
    d_loss: tl.tensor | None,
    first_row: tl.tensor,
    ignore_index: tl.tensor,
    V: tl.constexpr,
    COLUMNS: tl.constexpr,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
    LIFT: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """One program takes a token's loss, and its row's gradient, which may overwrite the logits.

    The gradient is multiplied by LIFT, or by `d_loss` if there is one.
    """
    TILE: tl.constexpr = LANES * VECTOR
    LAST: tl.constexpr = (V - 1) // TILE * TILE  # tiles before this column need no mask
    token = first_row + tl.program_id(0).to(tl.int64)
    row_start = tl.program_id(0).to(tl.int64) * COLUMNS
    row = logits + row_start
    cols = tl.arange(0, LANES)[:, None] * VECTOR + tl.arange(0, VECTOR)[None, :]
    target = tl.load(targets[0] + token * targets[1])
    if target == ignore_index:
        tl.store(losses_out + token, 0)
        if d_logits_out is not None:
            for start in range(0, COLUMNS, TILE):
                tl.store(d_logits_out + row_start + start + cols, 0, mask=start + cols < COLUMNS)
    else:
        known = (target >= 0) & (target < V)
        column = tl.where(known, target, 0).to(tl.int32)
        picked = tl.load(row + column).to(WIDE)

        # Each lane keeps its own maximum and sum, so that threads meet only after the loop.
        last = tl.load(row + LAST + cols, mask=LAST + cols < COLUMNS, other=0).to(WIDE)
        last = tl.where(LAST + cols < V, last, -float("inf"))  # as a mask, V would split vectors
        peaks = tl.maximum(tl.max(last, 1), _LOWEST)
        sums = tl.sum(_exp(last - peaks[:, None]), 1)
        for start in range(0, LAST, TILE):
            tile = tl.load(row + start + cols).to(WIDE)
            higher = tl.maximum(peaks, tl.max(tile, 1))
            sums = sums * _exp(peaks - higher) + tl.sum(_exp(tile - higher[:, None]), 1)
            peaks = higher
        peak = tl.max(peaks, 0)
        total = tl.where(known, tl.sum(sums * _exp(peaks - peak), 0), float("nan"))
        tl.store(losses_out + token, tl.log(total) + (peak - picked))

        if d_logits_out is not None:
            lift = tl.full((), LIFT, WIDE) if d_loss is None else tl.load(d_loss)
            d_row, share = d_logits_out + row_start, lift / total
            tl.debug_barrier()  # every thread has read `picked`
            tl.store(d_row + LAST + cols, _exp(last - peak) * share, mask=LAST + cols < COLUMNS)
            # From the end, since what was read last is likeliest to be in the cache still.
            for step in range(0, LAST, TILE):
                at = LAST - TILE - step + cols
                tl.store(d_row + at, _exp(tl.load(row + at).to(WIDE) - peak) * share)
            tl.debug_barrier()  # the target's entry is written a second time, by another thread
            tl.store(d_row + column, _exp(picked - peak) * share - lift)


@triton.jit(do_not_specialize=["n_rows", "ignore_index"])
def _total_kernel(
    losses: tl.tensor,
    targets: tl.tuple,
    loss_out: tl.tensor,
    factor_out: tl.tensor,
    n_rows: tl.tensor,
    ignore_index: tl.tensor,
    MEAN: tl.constexpr,
    LIFT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    sums = tl.zeros((TILE,), losses.dtype.element_ty)
    counts = tl.zeros((TILE,), tl.int32)
    for start in range(0, n_rows, TILE):
        rows = start + tl.arange(0, TILE).to(tl.int64)
        sums += tl.load(losses + rows, mask=rows < n_rows, other=0)
        target = tl.load(targets[0] + rows * targets[1], mask=rows < n_rows, other=0)
        counts += ((rows < n_rows) & (target != ignore_index)).to(tl.int32)
    divisor = tl.full((), 1, sums.dtype)
    if MEAN:
        divisor = tl.maximum(tl.sum(counts, 0), 1).to(sums.dtype)
    tl.store(loss_out, tl.sum(sums, 0) / divisor)
    tl.store(factor_out, 1 / (divisor * LIFT))


@triton.jit(do_not_specialize=["size"])
def _scale_kernel(
    gradient: tl.tensor,
    factor: tl.tensor,
    d_loss: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(tl.int64) * TILE
    at = start + tl.arange(0, TILE)
    scale = tl.load(factor) * tl.load(d_loss)
    if start + TILE <= size:  # without a mask, whole vectors move whatever the size is
        tl.store(out + at, tl.load(gradient + at) * scale)
    else:
        tl.store(out + at, tl.load(gradient + at, mask=at < size) * scale, mask=at < size)


class Chunking(NamedTuple):
    chunks: int


class ScoreTiles(NamedTuple):
    vectors: int  # that each thread loads at a time
    warps: int


@tile_rule("linear_cross_entropy chunks", chunks=(1, 2, 3, 4, 8, 16))
def _chunking(tokens: int, width: int, row_bytes: int) -> Chunking:
    return Chunking(logit_chunks.count_chunks(tokens, width, row_bytes))


@tile_rule("linear_cross_entropy", vectors=(1, 2, 4), warps=(4, 8, 16, 32))
def _score_tiles(row_bytes: int) -> ScoreTiles:
    """Long rows get many warps, so that few rows are in flight and each is reread from L2."""
    return ScoreTiles(vectors=1, warps=min(max(padded(row_bytes) // 4096, 4), 32))


@tile_rule("linear_cross_entropy copies", elements=(1024, 2048, 4096), warps=(4, 8))
def _copy_tiles() -> RowTiles:
    return RowTiles(elements=2048, warps=4)


def forward(call: LossCall, loss: Tensor, factor: Tensor, gradients: LossGradients) -> None:
    """Fill `loss` and `gradients`. `factor` turns those into the gradients of `loss`."""
    hidden, weight, bias, targets, ignore_index, mean, dtype = call
    targets = targets.reshape(-1)
    tokens, (vocabulary, width) = targets.numel(), weight.shape
    columns, lift = logit_chunks.padded_vocabulary(weight, dtype), logit_chunks.lift(dtype)
    losses = loss.new_empty(tokens)

    def score(logits: Tensor, rows: slice) -> None:
        d_logits = logits if gradients.any_wanted else None
        _score(logits, targets, ignore_index, vocabulary, losses, d_logits, None, rows.start, lift)

    operand = _prepare(hidden, targets, ignore_index, dtype)
    chunks = _chunking(tokens, width, columns * dtype.itemsize).chunks
    logit_chunks.sweep(operand, weight, bias, gradients, chunks, score)
    _total(losses, targets, ignore_index, loss, factor, mean, lift)


def score_logits(
    logits: Tensor, targets: Tensor, ignore_index: int, mean: bool, loss: Tensor, factor: Tensor
) -> None:
    """Fill `loss` with the loss of `logits`, and `factor` with each token's part in it."""
    targets, losses = targets.reshape(-1), loss.new_empty(targets.numel())
    _score(logits.contiguous(), targets, ignore_index, logits.shape[-1], losses)
    _total(losses, targets, ignore_index, loss, factor, mean, 1.0)


def differentiate_logits(
    logits: Tensor, targets: Tensor, ignore_index: int, d_loss: Tensor, d_logits: Tensor
) -> None:
    """Fill `d_logits`, which is dense. `d_loss` is the gradient of each token's own loss."""
    targets, losses = targets.reshape(-1), d_loss.new_empty(targets.numel())
    _score(logits.contiguous(), targets, ignore_index, logits.shape[-1], losses, d_logits, d_loss)


def _score(
    logits: Tensor,
    targets: Tensor,
    ignore_index: int,
    vocabulary: int,
    losses: Tensor,
    d_logits: Tensor | None = None,
    d_loss: Tensor | None = None,
    first_row: int = 0,
    lift: float = 1.0,
) -> None:
    columns, itemsize = logits.shape[-1], logits.dtype.itemsize
    tiles = _score_tiles(columns * itemsize)
    launch(
        _score_kernel,
        logits.numel() // columns,
        logits.device,
        logits,
        view(targets),
        losses,
        d_logits,
        d_loss,
        first_row,
        ignore_index,
        V=vocabulary,
        COLUMNS=columns,
        LANES=32 * tiles.warps * tiles.vectors,
        VECTOR=_VECTOR_BYTES // itemsize,
        LIFT=lift,
        WIDE=triton_dtype(losses.dtype),
        num_warps=tiles.warps,
    )


def _total(
    losses: Tensor,
    targets: Tensor,
    ignore_index: int,
    loss: Tensor,
    factor: Tensor,
    mean: bool,
    lift: float,
) -> None:
    arguments = losses, view(targets), loss, factor, len(losses), ignore_index
    options = {"MEAN": mean, "LIFT": lift, "TILE": _TOTAL_TILE, "num_warps": 16}
    launch(_total_kernel, 1, losses.device, *arguments, **options)


def _prepare(hidden: Tensor, targets: Tensor, ignore_index: int, dtype: torch.dtype) -> Tensor:
    tokens, width, tiles = targets.numel(), hidden.shape[-1], _copy_tiles()
    operand = hidden.new_empty(tokens, width, dtype=dtype)
    cols = min(padded(width), tiles.elements)
    rows = tiles.elements // cols
    launch(
        _prepare_kernel,
        ceil_div(tokens, rows),
        hidden.device,
        row_view(hidden),
        view(targets),
        operand,
        tokens,
        ignore_index,
        D=width,
        ROWS=rows,
        COLS=cols,
        num_warps=tiles.warps,
    )
    return operand


def scale(gradient: Tensor, factor: Tensor, d_loss: Tensor, out: Tensor) -> None:
    """``out = gradient * factor * d_loss``, rounded once. `out` is dense."""
    size, tiles = out.numel(), _copy_tiles()
    arguments = gradient.contiguous(), factor, d_loss, out, size
    programs = ceil_div(size, tiles.elements)
    launch(
        _scale_kernel, programs, out.device, *arguments, TILE=tiles.elements, num_warps=tiles.warps
    )
