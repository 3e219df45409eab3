"""The tensors that the kernels of `gated_slot_attention` pass on, and the order of the launches."""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from slotfuse.precision import operand_dtype
from slotfuse.sequences import Sequences
from slotfuse.triton_kernels.chunks import carry, sequence_arguments, zero_outside
from slotfuse.triton_kernels.gsa import tiling
from slotfuse.triton_kernels.gsa.backward import query_kernel, scores_kernel, token_kernel
from slotfuse.triton_kernels.gsa.decay import SHORTEST_STEP
from slotfuse.triton_kernels.gsa.forward import read_kernel, write_kernel
from slotfuse.triton_kernels.gsa.gate_gradients import gate_kernel
from slotfuse.triton_kernels.launch import (
    INTERPRETING,
    View,
    ceil_div,
    gates_view,
    launch,
    padded,
    view,
)
from slotfuse.triton_kernels.products import arithmetic


class Saved(NamedTuple):
    """What the forward leaves for the backward. A boundary lies before and after each span."""

    key_states: Tensor  # [boundaries, M, G, Dk]
    value_states: Tensor  # [boundaries, M, G, Dv]
    span_kept: Tensor  # [boundaries, G, M]: what is left of a slot after the span
    sharpness: Tensor  # [boundaries, sets, 1]
    rise: Tensor  # [B, T, sets, M]
    written: Tensor  # [B, T, sets, M]
    kept: Tensor  # [chunks, sets, M]
    scores: Tensor  # [B, T, H * blocks, M]
    log_sums: Tensor  # [B, H, T or more]: the softmax's denominators, in bits


class Memory(NamedTuple):
    """The keys or the values, as the forward kernels take them."""

    tokens: View
    states: View | None


class Side(NamedTuple):
    """The keys or the values, as the backward kernels take them."""

    tokens: View
    states: View | None
    queries: View  # q, or the gradient of the output
    weights: Any  # with which the queries read the slots: a view, or an `Attention`
    d_tokens: View
    d_states: View | None
    totals: View | None


class Attention(NamedTuple):
    scores: View
    log_sums: View


class Factors(NamedTuple):
    """The gates, as `decay.py` defines them."""

    sharpness: View
    rise: View
    written: View
    kept: View


class Call:
    """One call's inputs, and how they are shared out among programs."""

    def __init__(
        self,
        inputs: tuple[Tensor, Tensor, Tensor, Tensor],
        cu_seqlens: Tensor | None,
        scale: float,
        read_before_write: bool,
        wide: torch.dtype,
    ) -> None:
        self.q, self.k, self.v, self.log_keep = q, k, v, log_keep = inputs
        self.cu_seqlens, self.scale, self.wide = cu_seqlens, scale, wide
        self.operand = operand_dtype(q.dtype, wide)
        groups = int(k.shape[2])
        self.sizes = tiling.Sizes(
            int(q.shape[2]) // groups,
            groups,
            int(log_keep.shape[-1]),
            int(k.shape[3]),
            int(v.shape[3]),
            groups if log_keep.ndim == 4 else 1,
            read_before_write,
            q.dtype,
            wide,
            arithmetic(q.dtype, wide),
        )
        self.cut = tiling.cut_for(self.sizes)
        self.blocks = tiling.count_blocks(self.sizes, self.cut)
        self.in_one_walk = self.cut.together and self.blocks == 1

    def new_saved(self, trains: bool) -> Saved:
        """The tensors that `forward` fills. Unless it `trains`, it may do without the scores."""
        (batch, length, heads, _), sizes = self.q.shape, self.sizes
        total = Sequences(batch, length, self.cu_seqlens, 1).total
        boundaries = tiling.most_boundaries(batch * length, total, sizes, self.cut)
        chunks = batch * length // SHORTEST_STEP.value + boundaries
        gates = (batch, length, sizes.gate_sets, sizes.M)
        scored = batch if trains or not self.in_one_walk else 0
        return Saved(
            self._new(self.operand, boundaries, sizes.M, sizes.G, sizes.Dk),
            self._new(self.operand, boundaries, sizes.M, sizes.G, sizes.Dv),
            self._new(self.wide, boundaries, sizes.G, sizes.M),
            self._new(self.wide, boundaries, sizes.gate_sets, 1),
            self._new(self.wide, *gates),
            self._new(self.operand, *gates),
            self._new(self.wide, chunks, sizes.gate_sets, sizes.M),
            self._new(self.wide, scored, length, heads * self.blocks, sizes.M),
            # Triton would compile anew for strides that 16 does not divide.
            self._new(self.wide, batch if trains else 0, heads, (length + 15) // 16 * 16),
        )

    def new_gate_gradients(self) -> tuple[Tensor, Tensor]:
        """[B, T, sets, parts, M] each. `backward` sums a set's parts into the first one."""
        sets = self.sizes.gate_sets
        shape = (*self.q.shape[:2], sets, self.sizes.G // sets * self.blocks, self.sizes.M)
        return self._new(self.wide, *shape), self._new(self.wide, *shape)

    def forward(
        self,
        write: Tensor,
        initial: tuple[Tensor | None, Tensor | None],
        out: Tensor,
        final: tuple[Tensor, Tensor],
        saved: Saved,
    ) -> None:
        spans, factors, attention = self._spans(), _factors(saved), _attention(saved)
        states = saved.key_states, saved.value_states
        keys, values = map(Memory, map(_token_view, (self.k, self.v)), map(view, states))
        gates = _token_view(write), _token_view(self.log_keep)
        scores = attention.scores if saved.scores.numel() else None
        log_sums = attention.log_sums if saved.log_sums.numel() else None

        def read(q: View | None, out: View | None) -> None:
            arguments = (q, keys, values, factors, scores, log_sums, out, self.scale)
            self._walk("read", read_kernel, spans, *arguments)

        zero_outside(spans, out)
        self._walk("write", write_kernel, spans, keys, values, *gates, factors, saved.span_kept)
        carry(spans, saved.span_kept, *zip(initial, states, final, strict=True), reverse=False)
        if self.in_one_walk:
            read(_token_view(self.q), _token_view(out))
        else:
            read(_token_view(self.q), None)
            read(None, _token_view(out))

    def backward(
        self,
        saved: Saved,
        d_out: Tensor,
        d_final: tuple[Tensor | None, Tensor | None],
        d_tokens: tuple[Tensor, Tensor, Tensor],
        d_gates: tuple[Tensor, Tensor],
        d_initial: tuple[Tensor, Tensor],
    ) -> None:
        spans, factors, (dq, dk, dv) = self._spans(), _factors(saved), d_tokens
        key_weights = _token_view(self._new(self.operand, *saved.scores.shape))
        # The router learns from small differences between the slots' gradients of the values.
        d_states = (
            self._new(self.operand, spans.boundaries, *saved.key_states.shape[1:]),
            self._new(self.wide, spans.boundaries, *saved.value_states.shape[1:]),
        )
        parts = self.sizes.G * self.blocks
        totals = self._new(self.wide, spans.boundaries, parts, 2, 2, self.sizes.M)
        keys = Side(
            _token_view(self.k), view(saved.key_states), _token_view(self.q), key_weights,
            _token_view(dk), view(d_states[0]), view(totals[:, :, 0]),
        )  # fmt: skip
        values = Side(
            _token_view(self.v), view(saved.value_states), _token_view(d_out), _attention(saved),
            _token_view(dv), view(d_states[1]), view(totals[:, :, 1]),
        )  # fmt: skip
        d_written, gained = (_token_view(parts.flatten(2, 3)) for parts in d_gates)

        zero_outside(spans, dq, dk, dv, *d_gates)
        self._walk("scores", scores_kernel, spans, values, factors, key_weights, gained, self.scale)
        self._walk("query", query_kernel, spans, keys, factors, _token_view(dq))
        carry(spans, saved.span_kept, *zip(d_final, d_states, d_initial, strict=True), reverse=True)
        for sides in [(keys, values)] if self.cut.together else [(None, values), (keys, None)]:
            self._walk("token", token_kernel, spans, *sides, factors, d_written, self.scale)
        launch(
            gate_kernel,
            spans.chunks * self.sizes.gate_sets * ceil_div(self.sizes.M, 16),
            self.q.device,
            gained,
            d_written,
            totals,
            _token_view(self.log_keep),
            factors,
            *sequence_arguments(spans),
            spans.chunk,
            S=tiling.gate_gradient_settings(self.sizes, self.cut, padded(spans.chunk)),
            num_warps=4 if spans.chunk <= 64 else 8,
        )

    def _new(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return self.q.new_empty(shape, dtype=dtype)

    def _spans(self) -> Sequences:
        batch, length = self.q.shape[:2]
        span = tiling.span_length(
            Sequences(batch, length, self.cu_seqlens, 1), self.sizes, self.cut
        )
        return Sequences(batch, length, self.cu_seqlens, span)

    def _walk(self, name: str, kernel: Any, spans: Sequences, *args: Any) -> None:
        loops = tiling.LOOPS[name](self.sizes, self.cut)
        launch(
            kernel,
            spans.chunks * self.sizes.G * self.blocks,
            self.q.device,
            *args,
            *sequence_arguments(spans),
            spans.chunk,
            S=tiling.walk_settings(self.sizes, self.cut, loops),
            num_warps=self.cut.warps,
            num_stages=1,
        )


def _token_view(tensor: Tensor) -> View:
    """A [B, T, heads, width] view. A tensor without heads, or with one, serves every head.

    The stride between tokens is compiled in, which frees the registers that would hold each row's
    offset. That is not done if it grows with B, since each B would then be compiled anew.
    Unlike `dense_view`, this covers slices of a packed product, and compiles in no other stride.
    """
    _, per_sample, per_token, per_head, per_entry = gates_view(tensor)
    if not INTERPRETING and (per_token <= per_sample or len(tensor) == 1):
        per_token = tl.constexpr(per_token)
    return tensor, per_sample, per_token, per_head if tensor.shape[2] > 1 else 0, per_entry


def _per_set(rows: Tensor) -> View:
    """[rows, sets, width] as a view of one token for each row."""
    return rows, rows.stride(0), 0, rows.stride(1) if rows.shape[1] > 1 else 0, 1


def _factors(saved: Saved) -> Factors:
    gates = _token_view(saved.rise), _token_view(saved.written)
    return Factors(_per_set(saved.sharpness), *gates, _per_set(saved.kept))


def _attention(saved: Saved) -> Attention:
    per_sample, per_head, _ = saved.log_sums.stride()
    return Attention(_token_view(saved.scores), (saved.log_sums, per_sample, 1, per_head, 0))
