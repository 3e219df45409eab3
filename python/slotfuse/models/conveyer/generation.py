"""Conveyer's steps for the shared generation loop.

A row's context is the tokens that it attends to. It is the whole text until that outgrows the
window. From then on, half a window is dropped from its start each time it is full.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from slotfuse.cuda_graph import no_capture_running
from slotfuse.models.conveyer.attention import CachedPrefix, KeysValues, Placement
from slotfuse.models.conveyer.network import (
    INIT_STD,
    ConveyerNetwork,
    causal_pass,
    embed_committed,
    prepare,
    shift,
)
from slotfuse.models.conveyer.rotary import rotate
from slotfuse.models.conveyer.state import BeltState, PrefixKVCache
from slotfuse.models.decoding import Decoder, Text, Workspace, context_length
from slotfuse.nn.cache import KVCache, capacity_for
from slotfuse.ops.arguments import INTEGERS, Arguments
from slotfuse.precision import product_dtype

LEAD_IN = 12
"""How many of a prompt's last tokens pass through the belt, to warm it for the first draw."""


class BeltDecoder(Decoder):
    """What both ways of ticking share. `deterministic` leaves new slots without noise."""

    def __init__(
        self, model: ConveyerNetwork, text: Text, deterministic: bool, active_slots: int | None
    ) -> None:
        self.model, self.text, self.deterministic = model, text, deterministic
        self.variant = active_slots
        self.active = {} if active_slots is None else {"active_slots": active_slots}
        self.offsets = model.get_slot_target_offsets(**self.active).clone()
        # The longest context is the last tick that training on `max_seq_len` tokens reaches.
        length = model.cfg.max_seq_len
        self.window = max(length - model.front_slots - 1, length // 2, 1)
        self.given = text.tokens[:, : text.start]  # the columns that the belt may see coming
        if text.fixed is not None:
            self.given = torch.cat([self.given, text.fixed], 1)
        self.given = F.pad(self.given, (0, 1), value=-1)

    def coming(self, end: int) -> Tensor:
        """``[B, S]``, each slot's token if it is given and otherwise -1, in the tick at `end`."""
        return self.given[:, (end + self.offsets).clamp_max(self.given.shape[1] - 1)]


class _Remembered(NamedTuple):
    dropped: list[int]  # how many tokens lie before each row's context
    known: list[int]  # how many of its context are in `cache`
    cache: Tensor


class FusedDecoder(BeltDecoder):
    """Ticks in place on prepared weights, reading nothing on the host, so a step can be captured.

    A step passes the last committed token and the belt through the blocks together. That token
    sees only the prefix, so it gets the keys and values that a pass of its own would give.
    """

    def start(self, workspace: Workspace, saved: _Remembered | None) -> None:
        model, text, self.workspace = self.model, self.text, workspace
        batch, slots, cfg = len(text), len(self.offsets), model.cfg
        # How far the committed token and each slot stand from the end of the prefix.
        ahead = F.pad(self.offsets + 1, (1, 0))
        # A tick has enough rows for a CPU to gain nothing from a copy, unless that saves casts.
        packs = workspace.capture or not text.tokens.is_cpu or torch.is_autocast_enabled("cpu")
        self.prepared, self.ahead = workspace.hold((prepare(model, packed=packs), ahead))
        self.in_place = all(block.weights is not None for block in self.prepared.blocks)

        self.means = torch.stack(model.spawn_raw_dough(1, 1, text.device, deterministic=True))
        self.noise = None
        if not self.deterministic and cfg.spawn_noise_std > 0:
            scales = self.means.new_tensor([cfg.spawn_noise_std, cfg.thought_noise_std])
            self.noise = INIT_STD * scales.view(2, 1, 1, 1)
        buffer, dtype = workspace.buffer, self.means.dtype
        self.belt = self._spawn(buffer("belt", (2, batch, slots, model.d_model), dtype))
        self.tail = buffer("tail", (2, batch, 1, model.d_model), dtype).copy_(self.means)
        self.tokens = buffer("tokens", (batch, 1 + slots), torch.long)
        self.is_given = buffer("is given", (batch, slots, 1), torch.bool)
        self.lengths = buffer("lengths", (batch, 1), torch.long)  # `known`, for the graph
        self.dropped, self.known, self.lengths_are_set = [0] * batch, [0] * batch, False
        self._reserve(min(text.start, self.window))
        self.cache.zero_()
        if saved is not None:
            self.dropped, self.known = saved.dropped, saved.known
            self.cache[:, :, : saved.cache.shape[2]] = saved.cache

        # A row that is shorter than the lead-in waits with a fresh belt.
        fresh = self.belt.clone()
        for end in range(max(1, text.start - LEAD_IN), text.start):
            self._tick_at(end)
            if waiting := [row for row, length in enumerate(text.lengths(end)) if length < 1]:
                self.belt[:, waiting] = fresh[:, waiting]

    def step(self) -> Tensor:
        return self._tick_at(self.text.end)

    def save(self) -> _Remembered:
        spans = zip(self.known, self.dropped, self.text.true_lengths(), strict=True)
        known = [max(min(count, length - dropped), 0) for count, dropped, length in spans]
        return _Remembered(self.dropped, known, self.cache[:, :, : max(known)].clone())

    def _spawn(self, slots: Tensor) -> Tensor:
        """Fill `slots`, ``[2, B, N, D]``, with new embeddings and thoughts."""
        if self.noise is None:
            return slots.copy_(self.means)
        with no_capture_running():
            for channel in slots:  # as `spawn_raw_dough` draws them
                channel.normal_(generator=self.workspace.generator)
        return torch.addcmul(self.means, slots, self.noise, out=slots)

    def _reserve(self, length: int) -> None:
        """Make room for a context of `length`. All layers' heads lie side by side in one cache."""
        model, buffer, heads = self.model, self.workspace.buffer, self.model.cfg.n_heads
        shape = capacity_for(length, self.window), len(model.blocks) * heads, model.d_model // heads
        self.cache = buffer("cache", (2, len(self.text), *shape), product_dtype(self.means))
        capacity, device = self.cache.shape[2], self.text.device
        positions = torch.arange(capacity + int(self.ahead.max()), device=device)
        phases = torch.stack(model.rope.get_cos_sin(positions))
        self.phases = buffer("phases", phases.shape, phases.dtype)
        self.phases[:, : len(positions)] = phases

        tokens = len(self.ahead)
        self.mask = buffer("mask", (tokens, capacity + tokens), torch.bool).fill_(True)
        self.mask[0, capacity + 1 :] = False
        if model.cfg.causal_belt_only:
            self.mask.tril_(capacity)

    def _tick_at(self, end: int) -> Tensor:
        """Slot 0's logits for column `end` of the text."""
        self._bring_cache_to(end)
        self.tokens[:, :1] = self.text.tokens[:, end - 1 : end]
        if end <= max(self.text.start, self.given.shape[1] - 1):
            coming = self.coming(end)
            self.tokens[:, 1:], self.is_given[..., 0] = coming.clamp_min(0), coming >= 0
        if self.noise is not None:
            self._spawn(self.tail)
        logits = self.workspace.replay("tick", self._tick)
        self.known = [count + 1 for count in self.known]
        return logits

    def _bring_cache_to(self, end: int) -> None:
        """Have each row's context in the cache, but for its last token. Mostly it is there."""
        lengths = [max(length, 1) for length in self.text.lengths(end)]
        wanted = [context_length(length, self.window) - 1 for length in lengths]
        dropped = [length - 1 - count for length, count in zip(lengths, wanted, strict=True)]
        if max(wanted) >= self.cache.shape[2]:
            self._reserve(max(wanted) + 1)
        if (dropped, wanted) == (self.dropped, self.known) and self.lengths_are_set:
            return
        known = [
            n if a == b else 0 for n, a, b in zip(self.known, self.dropped, dropped, strict=True)
        ]
        self.dropped, self.known, self.lengths_are_set = dropped, wanted, True
        self.lengths.copy_(self.text.column(wanted))
        if rows := [row for row, count in enumerate(known) if count < wanted[row]]:
            self._encode(rows, known)

    def _encode(self, rows: list[int], known: list[int]) -> None:
        """Add to the cache what `rows` lack after their `known` tokens."""
        text, count = self.text, max(self.known[row] - known[row] for row in rows)
        tokens = text.read([a + b for a, b in zip(self.dropped, known, strict=True)], count)[rows]
        before, longest = text.column(known)[rows], max(known[row] for row in rows)
        # Padding goes where the next tick writes.
        places = (before + torch.arange(count, device=text.device)).minimum(self.lengths[rows])
        if longest == 0:
            _, own = causal_pass(self.model, self.prepared, tokens)
        else:
            causal = tokens.new_ones(1, 1, count, longest + count, dtype=torch.bool).tril(longest)
            cos, sin = self.phases[:, places]
            at = Placement(cos, sin, causal, prefix_length=before[:, 0])
            prefixes = self._layers(self.cache[:, rows, :longest])
            _, own = self.prepared.encode(embed_committed(self.model, tokens), at, prefixes)
        self.cache[:, text.column(rows), places] = _side_by_side(own).to(self.cache.dtype)

    def _tick(self) -> Tensor:
        model, (e, m), places = self.model, self.belt, self.lengths + self.ahead
        e = torch.where(self.is_given, model.tok_emb(self.tokens[:, 1:]), e)
        belt = model.compose_dough_inputs(BeltState(e, m, places[:, 1:2]), **self.active)
        x = torch.cat([embed_committed(model, self.tokens[:, :1]), belt], 1)
        (cos, sin), capacity = self.phases[:, places], self.cache.shape[2]

        prefixes: list[KeysValues] | list[CachedPrefix]
        if self.in_place:
            at = Placement(cos, sin, self.mask)
            prefixes = [CachedPrefix(*kv, self.lengths[:, 0]) for kv in self._layers(self.cache)]
        else:  # a block that is called as a module joins its own keys to a copy of the prefix
            visible = capacity if self.workspace.capture else max(*self.known, 1)
            mask = self.mask[None, None, :, capacity - visible :]
            at = Placement(cos, sin, mask, prefix_length=self.lengths[:, 0])
            prefixes = self._layers(self.cache[:, :, :visible])
        out, own, _ = self.prepared.tick(x, m, at, prefixes)

        k, v = _side_by_side([KeysValues(k[:, :1], v[:, :1]) for k, v in own])
        if self.in_place:
            k, _ = rotate(k, k[:, :, :0], cos[:, :1], sin[:, :1])
        KVCache(*self.cache).write(k, v, self.lengths)
        self.lengths += 1
        for channel, shifted in zip(self.belt, shift(model, out, self.tail.unbind()), strict=True):
            channel.copy_(shifted)
        return out.slot0_logits

    def _layers(self, cache: Tensor) -> list[KeysValues]:
        return [KeysValues(*layer) for layer in cache.split(self.model.cfg.n_heads, 3)]


def _side_by_side(layers: list[KeysValues]) -> Tensor:
    """``[2, B, T, layers * H, D]``, in one copy."""
    keys, values = zip(*layers, strict=True)
    return torch.cat([*keys, *values], 2).unflatten(2, (2, -1)).movedim(2, 0)


class MethodDecoder(BeltDecoder):
    """Ticks by calling the public methods as their author does.

    Those take one position for a whole batch, so the rows of each length go separately.
    """

    draws_globally = True

    def start(self, workspace: Workspace, saved: None) -> None:
        self.rows: dict[int, list[int]] = {}  # by their padding
        for row, padding in enumerate(self.text.padding):
            self.rows.setdefault(padding, []).append(row)
        self.states: dict[int, tuple[BeltState, PrefixKVCache]] = {}
        for padding in self.rows:
            for end in range(max(padding + 1, self.text.start - LEAD_IN), self.text.start):
                self._tick(padding, end)

    def step(self) -> Tensor:
        logits: dict[int, Tensor] = {}
        for padding, rows in self.rows.items():
            logits.update(zip(rows, self._tick(padding, self.text.end), strict=True))
        return torch.stack([logits[row] for row in sorted(logits)])

    def _tick(self, padding: int, end: int) -> Tensor:
        model, rows = self.model, self.rows[padding]
        tick = context_length(end - padding, self.window)
        context = self.text.tokens[rows, end - tick : end].contiguous()
        if padding in self.states:
            belt, cache = self.states[padding]
        else:
            belt = model.init_empty_belt(len(rows), tick, context.device, self.deterministic)
            cache = None
        if cache is not None and cache.seq_len == tick - 1:
            cache = model.append_committed_token(context[:, -1], cache)
        else:
            cache = model.prefill_prefix(context)

        coming = self.coming(end)[rows]
        e, belt.tick = belt.e_soft[:, : coming.shape[1]], tick
        belt.e_soft = torch.where(coming[..., None] < 0, e, model.tok_emb(coming.clamp_min(0)))
        belt.m_thought = belt.m_thought[:, : coming.shape[1]]
        out = model.forward_belt(belt, cache, **self.active)
        self.states[padding] = model.shift_belt_left(out, tick, self.deterministic), cache
        return out.slot0_logits


def fix_tokens(text: Text, tokens: Tensor, mask: Tensor) -> None:
    """Give each row `tokens` where `mask` is true. Both count from the end of the row's prompt."""
    check = Arguments("generate")
    check.tensor("idx", text.tokens, "B L", dtypes=INTEGERS)
    check.sizes["max_new"] = text.max_new
    check.tensor("clamp_tokens", tokens, "B max_new", "max_new", dtypes=INTEGERS)
    check.tensor("clamp_mask", mask, "B max_new", "max_new", dtypes=(torch.bool,))
    text.check_tokens("clamp_tokens", tokens.where(mask, 0))
    text.fixed = tokens.long().where(mask, -1).expand(len(text), -1)
