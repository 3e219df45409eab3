"""Kernels for `read_slots`. A program serves the logits x of one slot.

With p = softmax(x / temperature), s = softmax(x) and e = softmax(earlier):

    pull = d_probs - d_entropy log p
    d_x  = p (pull - p . pull) / temperature + d_cross_entropy (s - onehot) + d_divergence (s - e)

Each kernel walks the row twice, first for its sums. A row that fits one tile is loaded only once,
since the compiler then merges the two walks' loads.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from slotfuse.reference.read_slots import LOWEST_LOGIT
from slotfuse.triton_kernels.launch import launch, padded, view
from slotfuse.triton_kernels.tuning import RowTiles, tile_rule

_LOWEST = tl.constexpr(LOWEST_LOGIT)


@triton.jit
def _locate(S: tl.tensor) -> tl.tuple:
    row = tl.program_id(0)
    return row.to(tl.int64), ((row // S).to(tl.int64), (row % S).to(tl.int64))


@triton.jit
def _start(view: tl.tuple, place: tl.tuple) -> tl.tensor:
    return view[0] + place[0] * view[1] + place[1] * view[2]


@triton.jit
def _load_logits(
    view: tl.tuple, place: tl.tuple, cols: tl.tensor, inside: tl.tensor, WIDE: tl.constexpr
) -> tl.tensor:
    """Part of a row, with the lowest logit in place of -inf and outside the row."""
    x = tl.load(_start(view, place) + cols.to(tl.int64) * view[3], inside, -float("inf")).to(WIDE)
    return tl.where(x < _LOWEST, tl.full((), _LOWEST, WIDE), x)


@triton.jit
def _store_row(out: tl.tensor, cols: tl.tensor, V: tl.constexpr, values: tl.tensor) -> None:
    tl.store(out + cols, values.to(out.dtype.element_ty), mask=cols < V)


@triton.jit
def _sums(
    view: tl.tuple, place: tl.tuple, coldness: tl.tensor, V: tl.constexpr, COLS: tl.constexpr
) -> tl.tuple:
    """A row's peak, and the log of its sum of `exp(x - peak)`, and of that tempered."""
    peak = tl.full((), _LOWEST, coldness.dtype)
    total, tempered = tl.zeros_like(peak), tl.zeros_like(peak)
    for start in range(0, V, COLS):
        cols = start + tl.arange(0, COLS)
        x = _load_logits(view, place, cols, cols < V, coldness.dtype)
        old, peak = peak, tl.maximum(peak, tl.max(x))
        total = total * tl.exp(old - peak) + tl.sum(tl.exp(x - peak))
        tempered *= tl.exp((old - peak) * coldness)
        tempered += tl.sum(tl.exp((x - peak) * coldness))
    return peak, tl.log(total), tl.log(tempered)


@triton.jit(do_not_specialize=["S", "F"])
def _forward_kernel(
    logits: tl.tuple,
    temperatures: tl.tuple,
    targets: tl.tuple | None,
    earlier: tl.tuple | None,
    probs_out: tl.tensor,
    losses_out: tl.tensor,
    sums_out: tl.tensor,
    S: tl.tensor,
    F: tl.tensor,
    V: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    WIDE: tl.constexpr = sums_out.dtype.element_ty
    row, place = _locate(S)
    coldness = 1 / tl.load(temperatures[0] + place[1] * temperatures[1]).to(WIDE)
    peak, log_sum, tempered_sum = _sums(logits, place, coldness, V, COLS)
    zero = tl.zeros_like(peak)
    earlier_peak, earlier_sum, entropy, divergence, cross_entropy = zero, zero, zero, zero, zero
    if earlier is not None:
        if place[1] < F:
            earlier_peak, earlier_sum, _unused = _sums(earlier, place, coldness, V, COLS)
    if targets is not None:
        target = tl.load(_start(targets, place))
        known = (target >= 0) & (target < V)
        wanted = _load_logits(logits, place, target, known, WIDE)
        cross_entropy = tl.where(known, log_sum - (wanted - peak), float("nan"))

    for start in range(0, V, COLS):
        cols = start + tl.arange(0, COLS)
        x = _load_logits(logits, place, cols, cols < V, WIDE) - peak
        log_probs = x * coldness - tempered_sum
        probs = tl.exp(log_probs)
        _store_row(probs_out + row * V, cols, V, probs)
        if targets is not None:
            entropy -= tl.sum(probs * log_probs)
        if earlier is not None:
            if place[1] < F:
                y = _load_logits(earlier, place, cols, cols < V, WIDE) - earlier_peak - earlier_sum
                divergence += tl.sum(tl.exp(y) * (y - (x - log_sum)))

    losses = cross_entropy, entropy, divergence
    sums = peak, log_sum, tempered_sum, earlier_peak, earlier_sum
    if targets is not None:
        for index in tl.static_range(3):
            tl.store(losses_out + 3 * row + index, losses[index])
    for index in tl.static_range(5):
        tl.store(sums_out + 5 * row + index, sums[index])


@triton.jit
def _pull(
    log_probs: tl.tensor,
    d_probs: tl.tuple | None,
    d_entropy: tl.tensor,
    place: tl.tuple,
    cols: tl.tensor,
    V: tl.constexpr,
) -> tl.tensor:
    # Where p is 0, a loss scale could make this product infinite.
    pull = -d_entropy * tl.maximum(log_probs, -1000)
    if d_probs is not None:
        pointers = _start(d_probs, place) + cols.to(tl.int64) * d_probs[3]
        pull += tl.load(pointers, cols < V, 0).to(pull.dtype)
    return pull


@triton.jit(do_not_specialize=["S", "F"])
def _backward_kernel(
    logits: tl.tuple,
    temperatures: tl.tuple,
    targets: tl.tuple | None,
    earlier: tl.tuple | None,
    sums: tl.tensor,
    d_probs: tl.tuple | None,
    d_losses: tl.tuple | None,
    d_logits_out: tl.tensor,
    probs_out: tl.tensor | None,
    S: tl.tensor,
    F: tl.tensor,
    V: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    WIDE: tl.constexpr = sums.dtype.element_ty
    row, place = _locate(S)
    coldness = 1 / tl.load(temperatures[0] + place[1] * temperatures[1]).to(WIDE)
    sums += 5 * row
    peak, log_sum, tempered_sum = tl.load(sums), tl.load(sums + 1), tl.load(sums + 2)
    d_entropy, mean_pull = tl.zeros_like(peak), tl.zeros_like(peak)
    if d_losses is not None:
        upstream, target = _start(d_losses, place), tl.load(_start(targets, place))
        d_cross_entropy, d_entropy = tl.load(upstream), tl.load(upstream + d_losses[3])
        d_divergence = tl.load(upstream + 2 * d_losses[3], place[1] < F, 0)

    for start in range(0, V, COLS):
        cols = start + tl.arange(0, COLS)
        x = _load_logits(logits, place, cols, cols < V, WIDE) - peak
        log_probs = x * coldness - tempered_sum
        mean_pull += tl.sum(
            tl.exp(log_probs) * _pull(log_probs, d_probs, d_entropy, place, cols, V)
        )

    for start in range(0, V, COLS):
        cols = start + tl.arange(0, COLS)
        x = _load_logits(logits, place, cols, cols < V, WIDE) - peak
        log_probs = x * coldness - tempered_sum
        probs = tl.exp(log_probs)
        d_x = probs * (_pull(log_probs, d_probs, d_entropy, place, cols, V) - mean_pull) * coldness
        if d_losses is not None:
            raw = tl.exp(x - log_sum)
            d_x += d_cross_entropy * (raw - (cols == target).to(WIDE))
            if earlier is not None:
                if place[1] < F:
                    y = _load_logits(earlier, place, cols, cols < V, WIDE) - tl.load(sums + 3)
                    d_x += d_divergence * (raw - tl.exp(y - tl.load(sums + 4)))
        _store_row(d_logits_out + row * V, cols, V, d_x)
        if probs_out is not None:
            _store_row(probs_out + row * V, cols, V, probs)


@tile_rule("read_slots", elements=(1024, 2048, 4096, 8192), warps=(2, 4, 8, 16))
def _tiles(vocabulary: int, wide: torch.dtype) -> RowTiles:
    elements = min(padded(vocabulary, 32), 16384 // wide.itemsize)
    return RowTiles(elements, max(elements // 512, 1))


def _launch(kernel: Any, inputs: tuple[Any, ...], sums: Tensor, *args: Any) -> None:
    logits, _, _, earlier = inputs
    batch, slots, vocabulary = logits.shape
    tiles, front = _tiles(vocabulary, sums.dtype), 0 if earlier is None else earlier.shape[1]
    arguments = *map(view, inputs), *args, slots, front
    options = {"V": vocabulary, "COLS": tiles.elements, "num_warps": tiles.warps}
    launch(kernel, batch * slots, logits.device, *arguments, **options)


def forward(inputs: tuple[Any, ...], probs: Tensor, losses: Tensor, sums: Tensor) -> None:
    _launch(_forward_kernel, inputs, sums, probs, losses, sums)


def backward(
    inputs: tuple[Any, ...],
    sums: Tensor,
    d_probs: Tensor | None,
    d_losses: Tensor | None,
    d_logits: Tensor,
    probs: Tensor | None,
) -> None:
    _launch(_backward_kernel, inputs, sums, sums, view(d_probs), view(d_losses), d_logits, probs)
