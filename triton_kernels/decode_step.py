"""The kernel of `decode_step`.

Each row has a program for every query head, which attends over the cache, and one for every group
of heads, which reads the slots and then writes them. A program takes the new key and value from its
registers, so none reads what another writes. One query is too few rows for a tensor core.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from slotfuse.triton_kernels.launch import Constants, launch, triton_dtype, view
from slotfuse.triton_kernels.tiles import head_matrix, load_tile, store_tile
from slotfuse.triton_kernels.tuning import RowTiles, tile_rule


@dataclass(frozen=True, eq=False)
class DecodeSettings(Constants):
    """The sizes of a call, and in lower case those of its tiles."""

    H: int
    G: int
    D: int
    M: int
    width: int  # covers D
    slots: int  # covers M
    step: int  # how many cached tokens a program takes at a time
    wide: tl.dtype


@triton.jit
def _load_head(heads: tl.tuple, head: tl.tensor, cols: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """`heads[head, cols]`, and zero in the lanes beyond D."""
    pointers = heads[0] + tl.cast(head, tl.int64) * heads[1] + cols.to(tl.int64) * heads[2]
    return tl.load(pointers, mask=tl.arange(0, S.width) < S.D, other=0).to(S.wide)


@triton.jit
def _store_row(matrix: tl.tuple, row: tl.tensor, x: tl.tensor, count: tl.tensor) -> None:
    """`matrix[row, :count] = x[:count]`"""
    cols = tl.arange(0, x.shape[0]).to(tl.int64)
    pointers = matrix[0] + tl.cast(row, tl.int64) * matrix[1] + cols * matrix[2]
    tl.store(pointers, x.to(matrix[0].dtype.element_ty), mask=cols < count)


@triton.jit
def _rotated(heads: tl.tuple, head: tl.tensor, phases: tl.tuple, S: tl.constexpr) -> tl.tensor:
    cols = tl.arange(0, S.width)
    other = _load_head(heads, head, (cols + S.D // 2) % S.D, S)
    turned = tl.where(cols < S.D // 2, -other, other)
    return _load_head(heads, head, cols, S) * phases[0] + turned * phases[1]


@triton.jit
def _attend_over_cache(
    qkv: tl.tuple, out: tl.tuple, attention: tl.tuple, place: tl.tuple, S: tl.constexpr
) -> None:
    cos, sin, positions, keys, values = attention
    sample, head, room = place
    cols, group = tl.arange(0, S.width), head // (S.H // S.G)
    keys, values = head_matrix(keys, sample, 0, group), head_matrix(values, sample, 0, group)
    given = tl.load(positions[0] + sample * positions[1])
    inside = (given >= 0) & (given < room)
    position = tl.where(inside, given, 0).to(tl.int32)

    pairs = cols % (S.D // 2)
    phases = _load_head(cos, position, pairs, S), _load_head(sin, position, pairs, S)
    q = _rotated(qkv, head, phases, S) * tl.full((), S.D**-0.5, S.wide)
    k = _rotated(qkv, S.H + group, phases, S).to(keys[0].dtype.element_ty).to(S.wide)
    v = _load_head(qkv, S.H + S.G + group, cols, S)

    # A running softmax that starts from the token itself, so its peak is never -inf.
    peak, total, mixed = tl.sum(q * k), tl.full((), 1, S.wide), v
    for start in range(0, position, S.step):
        rows = start + tl.arange(0, S.step)
        earlier_k = load_tile(keys, rows, position, cols, S.D).to(S.wide)
        earlier_v = load_tile(values, rows, position, cols, S.D).to(S.wide)
        logits = tl.where(rows < position, tl.sum(earlier_k * q[None, :], 1), -float("inf"))
        new_peak = tl.maximum(peak, tl.max(logits))
        weights, keep = tl.exp(logits - new_peak), tl.exp(peak - new_peak)
        mixed = mixed * keep + tl.sum(weights[:, None] * earlier_v, 0)
        peak, total = new_peak, total * keep + tl.sum(weights)
    _store_row(out, head, tl.where(inside, mixed / total, float("nan")), S.D)

    stored = tl.where(inside, tl.where(head % (S.H // S.G) == 0, S.D, 0), 0)
    _store_row(keys, position, k, stored)
    _store_row(values, position, v, stored)


@triton.jit
def _softmax(logits: tl.tensor, S: tl.constexpr) -> tl.tensor:
    logits = tl.where(tl.arange(0, S.slots) < S.M, logits, -float("inf"))
    weights = tl.exp(logits - tl.max(logits))
    return weights / tl.sum(weights)


@triton.jit
def _read_and_write_slots(
    qkv: tl.tuple, out: tl.tuple, memory: tl.tuple, place: tl.tuple, S: tl.constexpr
) -> None:
    route, eta, rates, frozen, keys, values, gates = memory
    sample, group = place
    cols, slots = tl.arange(0, S.width), tl.arange(0, S.slots).to(tl.int64)
    keys, values = head_matrix(keys, sample, 0, group), head_matrix(values, sample, 0, group)
    old_k = load_tile(keys, slots, S.M, cols, S.D).to(S.wide)
    old_v = load_tile(values, slots, S.M, cols, S.D).to(S.wide)
    k = _load_head(qkv, S.H + group, cols, S)
    v = _load_head(qkv, S.H + S.G + group, cols, S)

    logits = tl.load(route[0] + sample * route[1] + slots * route[2], mask=slots < S.M, other=0)
    intensity = tl.sigmoid(tl.load(eta[0] + sample * eta[1]).to(S.wide))
    write = _softmax(logits.to(S.wide), S) * intensity
    _store_row(gates, sample, write, tl.where(group == 0, S.M, 0))
    if rates is not None:
        rate_logits = tl.load(rates[0] + slots * rates[1], mask=slots < S.M, other=0)
        write *= tl.sigmoid(rate_logits.to(S.wide))
    if frozen is not None:
        write = tl.where(tl.load(frozen[0] + sample * frozen[1]), 0, write)

    for member in range(S.H // S.G):
        head = group * (S.H // S.G) + member
        q = _load_head(qkv, head, cols, S) * tl.full((), S.D**-0.5, S.wide)
        probs = _softmax(tl.sum(old_k * q[None, :], 1), S)
        _store_row(out, head, tl.sum(probs[:, None] * old_v, 0), S.D)

    tl.debug_barrier()  # another warp may have to load what this one stores
    store_tile(keys, slots, S.M, cols, S.D, old_k + write[:, None] * (k[None, :] - old_k))
    store_tile(values, slots, S.M, cols, S.D, old_v + write[:, None] * (v[None, :] - old_v))


@triton.jit
def _half(x: tl.tuple, sample: tl.tensor, half: tl.constexpr) -> tl.tuple:
    """`x[sample, half]`"""
    return x[0] + sample * x[1] + tl.cast(half, tl.int64) * x[2], x[3], x[4]


@triton.jit(do_not_specialize=["room"])
def _step_kernel(
    qkv: tl.tuple,
    cos: tl.tuple,
    sin: tl.tuple,
    positions: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    route: tl.tuple,
    eta: tl.tuple,
    rates: tl.tuple | None,
    frozen: tl.tuple | None,
    slot_keys: tl.tuple,
    slot_values: tl.tuple,
    gates: tl.tuple,
    out: tl.tuple,
    room: tl.tensor,
    S: tl.constexpr,
) -> None:
    sample, job = (tl.program_id(0) // (S.H + S.G)).to(tl.int64), tl.program_id(0) % (S.H + S.G)
    if job < S.H:
        _attend_over_cache(
            _half(qkv, sample, 0), _half(out, sample, 0),
            (cos, sin, positions, keys, values), (sample, job, room), S,
        )  # fmt: skip
    else:
        _read_and_write_slots(
            _half(qkv, sample, 1), _half(out, sample, 1),
            (route, eta, rates, frozen, slot_keys, slot_values, gates), (sample, job - S.H), S,
        )  # fmt: skip


@tile_rule("decode_step", elements=(4096, 8192, 16384, 32768), warps=(4, 8, 16))
def _tiles() -> RowTiles:
    """There are few programs, so they are bound by latency, which long steps hide."""
    return RowTiles(16384, 8)


@cache
def _settings(heads: int, slots_shape: tuple[int, ...], elements: int, wide: Any) -> DecodeSettings:
    slots, groups, size = slots_shape
    width, covered = triton.next_power_of_2(size), triton.next_power_of_2(slots)
    step = max(elements // width, 1)
    return DecodeSettings(heads, groups, size, slots, width, covered, step, triton_dtype(wide))


def step(qkv: Tensor, attention: tuple[Any, ...], memory: tuple[Any, ...], out: Tensor) -> None:
    """The two tuples are those of `_attend_over_cache` and `_read_and_write_slots`."""
    (cos, _, _, keys, _), (*_, slot_values, gates) = attention, memory
    batch, _, heads, _ = out.shape
    programs = batch * (heads + keys.shape[2])
    tiles = _tiles()
    settings = _settings(heads, tuple(slot_values.shape[1:]), tiles.elements, gates.dtype)
    views = [None if x is None else view(x) for x in (qkv, *attention, *memory, out)]
    room = min(keys.shape[1], cos.shape[0])
    launch(_step_kernel, programs, qkv.device, *views, room, S=settings, num_warps=tiles.warps)
