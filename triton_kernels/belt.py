"""Kernels for `belt_shift`. A row is one slot of one sample, in both channels.

Every zone is a case of one blend, with ``x[S]`` the spawn::

    x'[i] = moves x[i+1] + (1 - moves) held

                   moves      held
    i >= F         p[i]       x[i]
    i = F-1, m     p[F]       expand
    otherwise      1

The backward pass gathers: slot i takes from outputs i-1 and i. Its program covers the whole row,
so the sum that gives ``d_p[i]`` needs no second pass.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from slotfuse.precision import wide_dtype
from slotfuse.triton_kernels.launch import View, ceil_div, launch, padded, triton_dtype, view
from slotfuse.triton_kernels.rows import dense_view, load_rows, store_rows, vector_length
from slotfuse.triton_kernels.tuning import RowTiles, tile_rule


@triton.jit
def _locate(n_rows: tl.tensor, S: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """This program's rows, their samples and slots, and whether they exist."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    samples = (rows.to(n_rows.dtype) // S).to(tl.int64)  # dividing is much faster in 32 bits
    return rows, samples, rows - samples * S, rows < n_rows


@triton.jit
def _per_slot(x: tl.tuple, samples: tl.tensor, slots: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """[R]: `x[samples, slots]`, and zero where not `wanted`."""
    return tl.load(x[0] + samples * x[1] + slots * x[2], mask=wanted, other=0)


@triton.jit
def _load(
    x: tl.tuple,
    samples: tl.tensor,
    slots: tl.tensor,
    wanted: tl.tensor,
    cols: tl.tensor,
    D: tl.constexpr,
    WIDE: tl.constexpr,
) -> tl.tensor:
    """[R, C]: `x[samples, slots, cols]`, and zero where not `wanted`."""
    return load_rows(x[0] + samples * x[1] + slots * x[2], x[3], wanted, cols, D).to(WIDE)


@triton.jit
def _load_next(
    x: tl.tuple,
    spawn: tl.tuple,
    samples: tl.tensor,
    slots: tl.tensor,
    S: tl.tensor,
    wanted: tl.tensor,
    cols: tl.tensor,
    D: tl.constexpr,
    WIDE: tl.constexpr,
) -> tl.tensor:
    """[R, C]: what is behind each slot."""
    tail = slots == S - 1
    behind = _load(x, samples, slots + 1, wanted & ~tail, cols, D, WIDE)
    return behind + _load(spawn, samples, slots, wanted & tail, cols, D, WIDE)


@triton.jit
def _moves(
    shift_prob: tl.tuple | None,
    samples: tl.tensor,
    slots: tl.tensor,
    blended: tl.tensor,
    WIDE: tl.constexpr,
) -> tl.tensor:
    """[R, 1]: `shift_prob` where a slot is `blended`, else 1."""
    if shift_prob is None:
        return tl.full((1, 1), 1, WIDE)
    else:
        return tl.where(blended, _per_slot(shift_prob, samples, slots, blended).to(WIDE), 1)[
            :, None
        ]


@triton.jit
def _free(
    clamp_mask: tl.tuple | None, samples: tl.tensor, slots: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    """[R]: those of the `wanted` slots that are not clamped."""
    if clamp_mask is None:
        return wanted
    else:
        return wanted & (_per_slot(clamp_mask, samples, slots, wanted) == 0)


@triton.jit(do_not_specialize=["n_rows", "S", "F"])
def _forward_kernel(
    e: tl.tuple,
    m: tl.tuple,
    shift_prob: tl.tuple | None,
    expand: tl.tuple | None,
    e_spawn: tl.tuple,
    m_spawn: tl.tuple,
    clamp_values: tl.tuple | None,
    clamp_mask: tl.tuple | None,
    m_values: tl.tuple | None,
    m_mask: tl.tuple | None,
    e_out: tl.tensor,
    m_out: tl.tensor,
    n_rows: tl.tensor,
    S: tl.tensor,
    F: tl.tensor,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    VECTOR: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    rows, samples, slots, real = _locate(n_rows, S, ROWS)
    planning, expanding = real & (slots >= F), real & (slots == F - 1)
    e_moves = _moves(shift_prob, samples, slots, planning, WIDE)
    m_moves = _moves(shift_prob, samples, tl.maximum(slots, F), planning | expanding, WIDE)
    free, m_free = _free(clamp_mask, samples, slots, real), _free(m_mask, samples, slots, real)
    for start in range(0, D, COLS):
        cols = tl.max_contiguous(start + tl.arange(0, COLS), VECTOR)
        e_next = _load_next(e, e_spawn, samples, slots, S, real, cols, D, WIDE)  # [R, C]
        m_next = _load_next(m, m_spawn, samples, slots, S, real, cols, D, WIDE)
        if expand is not None:
            e_held = _load(e, samples, slots, planning, cols, D, WIDE)
            m_held = _load(m, samples, slots, planning, cols, D, WIDE)
            m_held += _load(expand, samples, slots, expanding, cols, D, WIDE)
            e_next = e_moves * e_next + (1 - e_moves) * e_held
            m_next = m_moves * m_next + (1 - m_moves) * m_held
        if clamp_values is not None:
            clamped = _load(clamp_values, samples, slots, real & ~free, cols, D, WIDE)
            e_next = tl.where(free[:, None], e_next, clamped)
        if m_values is not None:
            clamped = _load(m_values, samples, slots, real & ~m_free, cols, D, WIDE)
            m_next = tl.where(m_free[:, None], m_next, clamped)
        store_rows(e_out + rows * D, real, cols, D, e_next)
        store_rows(m_out + rows * D, real, cols, D, m_next)


@triton.jit(do_not_specialize=["n_rows", "S", "F"])
def _backward_kernel(
    e: tl.tuple,
    m: tl.tuple,
    shift_prob: tl.tuple | None,
    expand: tl.tuple | None,
    e_spawn: tl.tuple,
    m_spawn: tl.tuple,
    clamp_mask: tl.tuple | None,
    m_mask: tl.tuple | None,
    d_e_next: tl.tuple,
    d_m_next: tl.tuple,
    d_e_out: tl.tensor,
    d_m_out: tl.tensor,
    d_prob_out: tl.tensor | None,
    d_expand_out: tl.tensor | None,
    d_e_spawn_out: tl.tensor,
    d_m_spawn_out: tl.tensor,
    d_clamp_out: tl.tensor | None,
    d_m_values_out: tl.tensor | None,
    n_rows: tl.tensor,
    S: tl.tensor,
    F: tl.tensor,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    VECTOR: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    rows, samples, slots, real = _locate(n_rows, S, ROWS)
    planning, entering, tail = real & (slots >= F), real & (slots == F), real & (slots == S - 1)
    ahead, follows = slots - 1, real & (slots > 0)
    moves = _moves(shift_prob, samples, slots, planning, WIDE)
    e_ahead_moves = _moves(shift_prob, samples, ahead, planning & ~entering, WIDE)
    m_ahead_moves = _moves(shift_prob, samples, tl.maximum(ahead, F), planning, WIDE)
    free = _free(clamp_mask, samples, slots, real)
    ahead_free = _free(clamp_mask, samples, ahead, follows)
    m_free = _free(m_mask, samples, slots, real)
    m_ahead_free = _free(m_mask, samples, ahead, follows)
    d_prob = tl.zeros((ROWS, COLS), WIDE)
    for start in range(0, D, COLS):
        cols = tl.max_contiguous(start + tl.arange(0, COLS), VECTOR)
        d_e_here = _load(d_e_next, samples, slots, real, cols, D, WIDE)  # [R, C]
        d_m_here = _load(d_m_next, samples, slots, real, cols, D, WIDE)
        d_e_ahead = _load(d_e_next, samples, ahead, follows, cols, D, WIDE)
        d_m_ahead = _load(d_m_next, samples, ahead, follows, cols, D, WIDE)
        d_clamp = tl.where(free[:, None], 0, d_e_here)
        d_e_here = tl.where(free[:, None], d_e_here, 0)
        d_m_values = tl.where(m_free[:, None], 0, d_m_here)
        d_m_here = tl.where(m_free[:, None], d_m_here, 0)
        d_m_ahead = tl.where(m_ahead_free[:, None], d_m_ahead, 0)
        d_e = e_ahead_moves * tl.where(ahead_free[:, None], d_e_ahead, 0)
        d_m = m_ahead_moves * d_m_ahead
        if expand is not None:
            e_held = _load(e, samples, slots, planning, cols, D, WIDE)
            m_held = _load(m, samples, slots, planning, cols, D, WIDE)
            e_step = _load_next(e, e_spawn, samples, slots, S, planning, cols, D, WIDE) - e_held
            m_step = _load_next(m, m_spawn, samples, slots, S, planning, cols, D, WIDE) - m_held
            m_entry = m_held - _load(expand, samples, slots, entering, cols, D, WIDE)
            d_prob += tl.where(planning[:, None], d_e_here * e_step + d_m_here * m_step, 0)
            d_prob += tl.where(entering[:, None], d_m_ahead * m_entry, 0)
            d_e += tl.where(planning[:, None], (1 - moves) * d_e_here, 0)
            d_m += tl.where(planning[:, None], (1 - moves) * d_m_here, 0)
            store_rows(d_expand_out + samples * D, entering, cols, D, (1 - moves) * d_m_ahead)
        store_rows(d_e_out + rows * D, real, cols, D, d_e)
        store_rows(d_m_out + rows * D, real, cols, D, d_m)
        store_rows(d_e_spawn_out + samples * D, tail, cols, D, moves * d_e_here)
        store_rows(d_m_spawn_out + samples * D, tail, cols, D, moves * d_m_here)
        if d_clamp_out is not None:
            store_rows(d_clamp_out + rows * D, real, cols, D, d_clamp)
        if d_m_values_out is not None:
            store_rows(d_m_values_out + rows * D, real, cols, D, d_m_values)
    if d_prob_out is not None:
        tl.store(d_prob_out + rows, tl.sum(d_prob, 1).to(d_prob_out.dtype.element_ty), mask=real)


def _same_for_all_slots(x: Tensor | None) -> View | None:
    """A ``[B, D]`` tensor as a belt."""
    return None if x is None else (x, x.stride(0), 0, x.stride(1))


def _usual_tiles() -> RowTiles:
    """A belt is small and these kernels wait on latency, so each thread takes only 8 elements."""
    return RowTiles(elements=1024, warps=4)


_CANDIDATES = {"elements": (256, 512, 1024, 2048), "warps": (1, 2, 4, 8)}
_forward_tiles = tile_rule("belt_shift forward", **_CANDIDATES)(_usual_tiles)
_backward_tiles = tile_rule("belt_shift backward", **_CANDIDATES)(_usual_tiles)


def _run(
    kernel: Any,
    tiles: RowTiles,
    ingredients: Sequence[Any],
    inputs: Sequence[Tensor | None],
    outputs: Sequence[Tensor | None],
    front_slots: int,
) -> None:
    e = ingredients[0]
    batch, n_slots, width = e.shape
    cols = min(padded(width), tiles.elements)
    rows = tiles.elements // cols
    launch(
        kernel,
        ceil_div(batch * n_slots, rows),
        e.device,
        *map(dense_view, ingredients[:2]),
        view(ingredients[2]),
        *map(_same_for_all_slots, ingredients[3:]),
        *map(dense_view, inputs),
        *outputs,
        batch * n_slots,
        n_slots,
        front_slots,
        D=width,
        ROWS=rows,
        COLS=cols,
        VECTOR=min(vector_length(*outputs[:2]), cols),
        WIDE=triton_dtype(wide_dtype(*ingredients, *inputs)),
        num_warps=tiles.warps,
    )


def forward(
    ingredients: Sequence[Tensor | None],
    clamps: Sequence[Tensor | None],
    front_slots: int,
    e_next: Tensor,
    m_next: Tensor,
) -> None:
    """`ingredients` are the op's first six arguments; the plain shift has None for two of them."""
    _run(_forward_kernel, _forward_tiles(), ingredients, clamps, (e_next, m_next), front_slots)


def backward(
    ingredients: Sequence[Tensor | None],
    masks: Sequence[Tensor | None],
    front_slots: int,
    d_e_next: Tensor,
    d_m_next: Tensor,
    gradients: Sequence[Tensor | None],
) -> None:
    """`gradients` are those of the `ingredients`, then those of each channel's clamp values."""
    inputs = *masks, d_e_next, d_m_next
    _run(_backward_kernel, _backward_tiles(), ingredients, inputs, gradients, front_slots)
