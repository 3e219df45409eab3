"""What the two scans' references share: cutting time into chunks, and carrying a state across."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from slotfuse.reference.hand_derived import HandDerived
from slotfuse.sequences import Sequences

CHUNK = 16
_LONGEST_LOOP = 32


class Chunks:
    """Equal chunks of a batch of sequences.

    Padding is zero, which both scans take as a token that leaves the state alone.
    """

    def __init__(self, sequences: Sequences) -> None:
        self.length, self.sequences = sequences.length, sequences.total

    def split(self, tokens: Tensor) -> Tensor:
        """[B, T, ...] -> [B, chunks, CHUNK, ...]"""
        count = max((self.length + CHUNK - 1) // CHUNK, 1)
        if torch.compiler.is_exporting():
            count += 2  # an export is specialised on any size that could be 1, as count - 1 could
        padding = count * CHUNK - self.length
        if torch.compiler.is_compiling() or padding:
            tokens = _padded(tokens, padding)
        return tokens.unflatten(1, (count, CHUNK))

    def join(self, chunks: Tensor) -> Tensor:
        """The inverse of `split`."""
        tokens = chunks.flatten(1, 2)
        if torch.compiler.is_compiling() or tokens.shape[1] != self.length:
            tokens = _padded(tokens, self.length - tokens.shape[1])
        return tokens

    def carry(self, initial: Tensor, decay: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
        """The state before each chunk, and after each sequence.

        A chunk turns the state s into ``decay * s + own``; both are [B, chunks, ...].
        """
        after = recurrence(initial, decay, own, None)
        return torch.cat([initial[:, None], after[:, :-1]], 1), after[:, -1].clone()


class PackedChunks(Chunks):
    """Chunks of sequences packed along T, laid out as `Sequences` says."""

    def __init__(self, layout: Sequences, cu_seqlens: Tensor) -> None:
        super().__init__(layout)
        length, sequences, count = layout.length, layout.total, layout.chunks
        offsets = cu_seqlens.long().clamp(0, length)

        def arange(size: int) -> Tensor:
            return torch.arange(size, device=offsets.device)

        def owner(starts: Tensor, positions: Tensor) -> Tensor:
            found = torch.searchsorted(starts, positions, right=True)
            return (found - 1).clamp(0, sequences - 1)

        first_chunk = offsets // CHUNK + arange(sequences + 1)
        shift = (
            first_chunk * CHUNK - offsets
        )  # from a token's place in T to its place in the chunks
        self.last_chunk = first_chunk[1:] - 1
        self.sequence = owner(first_chunk, arange(count))
        self.starts = first_chunk[self.sequence] == arange(count)

        # One past the end stands for a row of zeros: padding, or a token outside every sequence.
        of_place = self.sequence[:, None]
        token = arange(count * CHUNK).view(count, CHUNK) - shift[of_place]
        inside = (token >= offsets[of_place]) & (token < offsets[of_place + 1])
        self.token = token.where(inside, length)
        token = arange(length)
        inside = (token >= offsets[0]) & (token < offsets[-1])
        self.place = (token + shift[owner(offsets, token)]).where(inside, count * CHUNK)

    def split(self, tokens: Tensor) -> Tensor:
        return _padded(tokens, 1)[:, self.token]

    def join(self, chunks: Tensor) -> Tensor:
        return _padded(chunks.flatten(1, 2), 1)[:, self.place]

    def carry(self, initial: Tensor, decay: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
        starts = self.starts.view(1, -1, *[1] * (own.ndim - 2))
        entering = initial[self.sequence][None].where(starts, 0)
        after = recurrence(torch.zeros_like(own[:, 0]), decay, own + decay * entering, starts)
        return entering.where(starts, after.roll(1, 1)), after[0, self.last_chunk]


def is_short(tokens: Tensor, cu_seqlens: Tensor | None) -> bool:
    """Whether a loop over the tokens takes fewer operators than chunks do."""
    # A tracer would unroll the loop, and so compile it anew for each length.
    if cu_seqlens is not None or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return 0 < tokens.shape[1] <= _LONGEST_LOOP


def chunks_of(tokens: Tensor, cu_seqlens: Tensor | None) -> Chunks:
    sequences = Sequences(tokens.shape[0], tokens.shape[1], cu_seqlens, CHUNK)
    return Chunks(sequences) if cu_seqlens is None else PackedChunks(sequences, cu_seqlens)


def _padded(tokens: Tensor, rows: int) -> Tensor:
    """A copy with `rows` more rows of zeros along T, or fewer if that is negative."""
    # In three dimensions: given four, a traced `pad` and the real one disagree on channels-last.
    return F.pad(tokens.flatten(2), (0, 0, 0, rows)).unflatten(2, tokens.shape[2:])


def recurrence(state: Tensor, decay: Tensor, own: Tensor, restarts: Tensor | None) -> Tensor:
    """Every s <- decay * s + own along dimension 1, with s taken as zero at each restart."""
    if torch.compiler.is_compiling():  # traced, the loop would be compiled anew for each length
        return _opaque_loop(state, decay, own, restarts)
    return _LOOP.apply((state, decay, own, restarts))


def _loop(state: Tensor, decay: Tensor, own: Tensor, restarts: Tensor | None) -> Tensor:
    states = []
    for step, (factor, term) in enumerate(zip(decay.unbind(1), own.unbind(1), strict=True)):
        state = torch.addcmul(term, factor, _cut(state, restarts, step))
        states.append(state)
    return torch.stack(states, 1).contiguous()


def _cut(x: Tensor, restarts: Tensor | None, step: int | None = None) -> Tensor:
    """`x` with zeros at the restarts, so that not even a NaN passes between two sequences."""
    if restarts is None:
        return x
    return x.masked_fill(restarts if step is None else restarts[:, step], 0)


def _loop_gradients(
    state: Tensor,
    decay: Tensor,
    own: Tensor,
    restarts: Tensor | None,
    after: Tensor,
    d_after: Tensor,
) -> tuple[Tensor, Tensor, Tensor, None]:
    d_own = d_after.clone(memory_format=torch.contiguous_format)
    steps, factors = d_own.unbind(1), _cut(decay, restarts).unbind(1)
    for step in range(len(steps) - 1, 0, -1):
        steps[step - 1].addcmul_(factors[step], _cut(steps[step], restarts, step))
    return *_other_gradients(state, decay, restarts, after, d_own), d_own, None


def _other_gradients(
    state: Tensor, decay: Tensor, restarts: Tensor | None, after: Tensor, d_own: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of `state` and `decay`, from that of `own`."""
    before = _cut(torch.cat([state[:, None], after], 1)[:, :-1], restarts)
    return _cut(decay[:, 0] * d_own[:, 0], restarts, 0), (d_own * before).sum_to_size(decay.shape)


_LOOP = HandDerived(_loop, lambda *inputs: (_loop(*inputs),) * 2, _loop_gradients)
_opaque_loop = torch.library.custom_op("slotfuse::chunk_recurrence", _loop, mutates_args=())
_opaque_loop.register_fake(lambda state, decay, own, restarts: own.new_empty(own.shape))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    state, decay, _, restarts = inputs
    ctx.save_for_backward(state, decay, restarts, output)


def _gradients(ctx: Any, d_after: Tensor) -> tuple[Tensor | None, ...]:
    state, decay, restarts, after = ctx.saved_tensors

    def backwards(steps: Tensor) -> Tensor:
        return steps.roll(-1, 1).flip(1)

    d_own = _opaque_loop(
        torch.zeros_like(state),
        backwards(_cut(decay, restarts)),
        d_after.flip(1),
        None if restarts is None else backwards(restarts),
    ).flip(1)
    return *_other_gradients(state, decay, restarts, after, d_own), d_own, None


_opaque_loop.register_autograd(_gradients, setup_context=_save)
