"""CDM's steps for the generation loop."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from slotfuse.models.cdm.attention import LayerState
from slotfuse.models.cdm.block import can_use_cache
from slotfuse.models.cdm.decode_block import DecodeBlock, can_decode
from slotfuse.models.cdm.network import CDMNetwork
from slotfuse.models.cdm.prepared import PreparedBlock, prepare, unprepared
from slotfuse.models.decoding import Decoder, Text, Workspace
from slotfuse.nn.cache import KVCache, capacity_for
from slotfuse.nn.fusion import is_watched
from slotfuse.nn.pre_norm import Stream, normalize
from slotfuse.nn.projections import fuse
from slotfuse.precision import product_dtype

Step = tuple[Tensor, list[Tensor]]
"""The logits, ``[B, V]``, and each block's gates, ``[B, T, K]``."""

# On two cores, preparing the default model takes 16 ms, and saves 7 ms on each later token.
_TOKENS_THAT_REPAY_PREPARING = 3


class _Remembered(NamedTuple):
    lengths: list[int]  # how many tokens of each row the rest covers
    caches: list[Tensor]  # each block's keys and values, [2, B, longest, n_kv_heads, d_head]
    slots: list[Tensor]


class CDMDecoder(Decoder):
    """Works from caches for as long as every row fits in ``max_len``.

    After that the window slides. Dropping a token changes every later state, so each step is then
    a whole pass. Whole passes also serve a model with a part that cannot work from a cache, or with
    hooks, which may expect to see every token. With `call_model` they call the model itself.
    """

    def __init__(self, model: CDMNetwork, text: Text, *, call_model: bool) -> None:
        self.model, self.text, self.call_model = model, text, call_model
        self.max_len = model.cfg.max_len
        self.gates: list[Tensor] | None = None
        self.first_step: Step | None = None  # if the pass over the prompts has taken it

    def record_gates(self) -> list[Tensor]:
        """A list to which each step will add the first row's gates, ``[n_layers, K]``."""
        self.call_model, self.gates = False, []
        return self.gates

    def start(self, workspace: Workspace, saved: _Remembered | None) -> None:
        model, text, self.workspace = self.model, self.text, workspace
        self.hooked = is_watched(model)
        length, blocks = min(text.start + text.max_new - 1, self.max_len), list(model.blocks)
        self.cached = (
            text.start <= self.max_len
            and not (self.call_model or self.hooked)
            and all(can_use_cache(block, length) for block in blocks)
        )
        prepared = self._prepared(blocks) if self.cached else []
        self.blocks, self.head = workspace.hold((prepared, fuse(model.head)))
        if self.cached:
            self.fused = all(map(can_decode, self.blocks))
            self._restore(saved)
            self._bind_blocks()
            self._encode_prompts([0] * len(text) if saved is None else saved.lengths)

    def step(self) -> Tensor:
        text = self.text
        self.cached &= text.end <= self.max_len
        if not self.cached:
            return self._whole_pass()
        if self.first_step is not None:
            (logits, gates), self.first_step = self.first_step, None
            self._record(gates, -1)
            return logits
        if text.end > self.caches[0].keys.shape[1]:
            self._reserve()
            self._bind_blocks()
        self.newest.copy_(text.newest())
        if text.ended is not None:
            self.ended.copy_(text.ended)
        logits, gates = self.workspace.replay("cached", self._cached_step)
        self._record(gates, 0)
        return logits

    def save(self) -> _Remembered | None:
        if not self.cached:
            return None
        lengths = [length - 1 for length in self.text.true_lengths()]
        caches = [torch.stack(cache.first(max(lengths))) for cache in self.caches]
        return _Remembered(lengths, caches, [slots.clone() for slots in self.slots])

    def _prepared(self, blocks: list[Any]) -> list[PreparedBlock]:
        if self.workspace.capture:  # all at once saves a GPU launches, and costs a CPU fresh memory
            return prepare(blocks)
        if self.text.tokens.is_cpu and self.text.max_new < _TOKENS_THAT_REPAY_PREPARING:
            return [unprepared(block) for block in blocks]
        return [prepare([block])[0] for block in blocks]

    def _reserve(self) -> list[Tensor]:
        """Make room in the caches for the text so far."""
        capacity, buffers = capacity_for(self.text.end, self.max_len), []
        for index, layer in enumerate(self.blocks):
            attention = layer.block.self_attn
            shape = 2, len(self.text), capacity, attention.n_kv_heads, attention.d_head
            dtype = product_dtype(layer.block.cdm.slot_init)
            buffers.append(self.workspace.buffer(("cache", index), shape, dtype))
        self.caches = [KVCache(*buffer) for buffer in buffers]
        return buffers

    def _restore(self, saved: _Remembered | None) -> None:
        buffer, batch = self.workspace.buffer, len(self.text)
        self.newest = buffer("newest", (batch, 1), torch.long)
        self.positions = buffer("positions", (batch, 1), torch.long)  # those of `newest`
        self.positions.copy_(self.text.column(self.text.lengths()) - 1)
        self.ended = buffer("ended", (batch,), torch.bool).zero_()
        for index, cache in enumerate(self._reserve()):
            cache[:, :, : self._visible(self.text.start + self.text.max_new)].zero_()
            if saved is not None:
                cache[:, :, : max(saved.lengths)] = saved.caches[index]
        slots = [layer.new_slots(batch) for layer in self.blocks] if saved is None else saved.slots
        self.slots = [buffer(("slots", i), x.shape, x.dtype).copy_(x) for i, x in enumerate(slots)]

    def _bind_blocks(self) -> None:
        # A graph also serves later calls, which may have end tokens.
        frozen = self.ended if self.workspace.capture or self.text.ended is not None else None
        states = zip(self.blocks, self.caches, self.slots, strict=True) if self.fused else ()
        self.decode_blocks = [DecodeBlock(*x, self.positions[:, 0], frozen) for x in states]

    def _visible(self, length: int) -> int:
        """How many places of a cache a step reads. A graph cannot follow the text's `length`."""
        return self.max_len if self.workspace.capture and not self.fused else length

    def _encode_prompts(self, known: list[int]) -> None:
        """Rows that gain equally many tokens take their first step in this pass, unless it is
        captured. Otherwise each row's last token is left to that step."""
        text = self.text
        counts = {length - n for length, n in zip(text.lengths(), known, strict=True)}
        takes_step = len(counts) == 1 and max(counts) > 1 and not self.workspace.capture
        count = max(counts) if takes_step else max(counts) - 1
        if takes_step:
            self.positions += 1
        if count == 0:
            return
        positions = text.column(known) + torch.arange(count, device=text.device)
        padding = (positions >= self.positions)[..., None]
        # Padding goes where the first step writes.
        positions = torch.minimum(positions, self.positions)
        caches = [cache.first(text.end) for cache in self.caches]
        mask = caches[0].mask(positions) if any(known) else None
        stream, gates = self._run_blocks(text.read(known, count), caches, positions, mask, padding)
        if takes_step:
            hidden = normalize(self.model.norm, stream.total()[:, -1:])
            self.first_step = self.head(hidden)[0][:, 0], gates

    def _run_blocks(
        self, tokens: Tensor, caches: Sequence[KVCache], *where: Any
    ) -> tuple[Stream, list[Tensor]]:
        """`where` holds the remaining fields of a `LayerState`."""
        stream, gates = Stream(self.model.embed(tokens)), []
        for layer, cache, slots in zip(self.blocks, caches, self.slots, strict=True):
            stream, routing = layer.forward(stream, state=LayerState(cache, slots, *where))
            gates.append(routing.gates)
        return stream, gates

    def _cached_step(self) -> Step:
        if self.fused:
            stream, gates = Stream(self.model.embed(self.newest[:, 0])), []
            for block in self.decode_blocks:
                stream, layer_gates = block.forward(stream)
                gates.append(layer_gates[:, None])
        else:
            caches = [cache.first(self._visible(self.text.end)) for cache in self.caches]
            where = self.positions, caches[0].mask(self.positions), self.ended[:, None, None]
            stream, gates = self._run_blocks(self.newest, caches, *where)
        self.positions += 1
        hidden = stream.normalize(self.model.norm)[0].view(len(self.text), 1, -1)
        return self.head(hidden)[0][:, 0], gates

    def _whole_pass(self) -> Tensor:
        text, lengths = self.text, self.text.lengths()
        width = min(text.end, self.max_len)
        window = text.read([max(length - width, 0) for length in lengths], width)
        places = [min(length, width) - 1 for length in lengths]
        rows, newest = torch.arange(len(text), device=text.device), text.column(places)[:, 0]
        if self.call_model:
            return self.model(window)[0][rows, newest]
        if width < self.max_len:
            logits, gates = self._window_step(window, newest)
        else:  # the shapes no longer change
            buffer = self.workspace.buffer
            window = buffer("window", window.shape, torch.long).copy_(window)
            newest = buffer("place", newest.shape, torch.long).copy_(newest)
            logits, gates = self.workspace.replay(
                "window", lambda: self._window_step(window, newest)
            )
        self._record(gates, places[0])
        return logits

    def _window_step(self, window: Tensor, newest: Tensor) -> Step:
        stream, routings = self.model.run_blocks(window)
        x, rows = stream.total(), torch.arange(len(window), device=window.device)
        if self.hooked:
            logits = self.head(normalize(self.model.norm, x))[0][rows, newest]
        else:
            logits = self.head(normalize(self.model.norm, x[rows, newest][:, None]))[0][:, 0]
        return logits, [routing.gates for routing in routings]

    def _record(self, gates: list[Tensor], place: int) -> None:
        if self.gates is not None:
            self.gates.append(torch.stack([layer[0, place] for layer in gates]))
