"""Conveyer's steps for the shared generation loop.

A row's context is the tokens that it attends to. It is the whole text until that outgrows the
window. From then on, half a window is dropped from its start each time it is full.
"""

import torch
from torch import Tensor

from slotfuse.models.conveyer.attention import KeysValues, Placement
from slotfuse.models.conveyer.network import (
    ConveyerNetwork,
    add_spawn_noise,
    causal_pass,
    embed_committed,
    has_replaced_methods,
    prepare,
    shift,
)
from slotfuse.models.conveyer.state import BeltState, BeltStepOutput, PrefixKVCache
from slotfuse.models.decoding import Generation
from slotfuse.nn.attention import additive_mask
from slotfuse.nn.cache import KVCache
from slotfuse.nn.fusion import can_capture
from slotfuse.ops.arguments import INTEGERS, Arguments

LEAD_IN = 12
"""How many of a prompt's last tokens pass through the belt, to warm it for the first draw."""
# A cache has room for as many tokens again as it holds, and for at least this many.
_LEAST_ROOM = 128


def run_generation(model: ConveyerNetwork, generation: Generation, deterministic: bool) -> None:
    """Take all the steps of `generation`. `deterministic` leaves new slots without noise."""
    if has_replaced_methods(model):
        generation.run(MethodDecoder(model, generation, deterministic).step, capture=False)
        return
    decoder = FusedDecoder(model, generation, deterministic)
    while generation.steps_left:
        steps = decoder.prefill()
        generation.run(decoder.step, capture=can_capture(model), limit=steps)


class FusedDecoder:
    """Ticks in place on prepared weights, reading nothing on the host, so a step can be captured.

    A step passes the last committed token and the belt through the blocks together. That token
    sees only the prefix, so it gets the keys and values that a pass of its own would give.
    """

    def __init__(self, model: ConveyerNetwork, generation: Generation, deterministic: bool) -> None:
        self.model, self.generation, self.deterministic = model, generation, deterministic
        self.prepared = prepare(model, packed=True)
        self.in_place = all(block.weights is not None for block in self.prepared.blocks)
        self.positions = generation.starts  # the host's count; a row that has ended is behind it
        batch, slots, device = len(self.positions), model.belt_size, generation.tokens.device
        self.means = model.spawn_raw_dough(batch, 1, device, deterministic=True)
        self.e, self.m = model.spawn_raw_dough(batch, slots, device, deterministic)

        # These are for the committed token and then each slot, counted from slot 0.
        offsets = model.get_slot_target_offsets()
        self.offsets = torch.cat([offsets.new_full((1,), -1), offsets])
        self.places = torch.arange(-1, slots, device=device)
        sees_belt = (self.places >= 0) & (not model.cfg.causal_belt_only)
        self.last_visible = self.places.masked_fill(sees_belt, slots - 1)

    def prefill(self) -> int:
        """Encode each row's context into new caches, and return how many steps those will serve."""
        model, generation, window = self.model, self.generation, _window(self.model)
        contexts = [_context_length(position, window) for position in self.positions]
        room = max(_LEAST_ROOM, *contexts)
        steps = min(generation.steps_left, room, window + 1 - max(contexts))
        self.positions = [position + steps for position in self.positions]

        lengths = [_context_length(p, window) for p in generation.position.flatten().tolist()]
        self.dropped = generation.position - generation.position.new_tensor(lengths)[:, None]
        # A shorter row gets keys beyond its end too, which stay masked until they are replaced.
        filled = torch.arange(max(lengths), device=self.dropped.device)
        tokens = _gather(generation.tokens, self.dropped + filled)
        _, keys_values = causal_pass(model, self.prepared, tokens)
        self.caches = [KVCache(max(lengths) + steps + model.belt_size) for _ in keys_values]
        for cache, own in zip(self.caches, keys_values, strict=True):
            cache.write(*own, filled)

        reach = max(lengths) + steps + int(self.offsets.max())
        self.phases = torch.stack(model.rope.get_cos_sin(torch.arange(reach, device=filled.device)))
        return steps

    def step(self) -> Tensor:
        """One tick. Returns slot 0's logits, ``[B, V]``."""
        model, generation = self.model, self.generation
        tick = generation.position - self.dropped  # [B, 1]
        e = _with_given_tokens(model, generation, self.e, generation.position + self.offsets[1:])
        belt = model.compose_dough_inputs(BeltState(e, self.m, tick))
        x = torch.cat([embed_committed(model, generation.previous()), belt], 1)
        cos, sin = self.phases[:, tick + self.offsets]

        run = self._tick_in_place if self.in_place else self._tick_behind_cache
        out = run(x, tick, Placement(cos, sin))
        e, m = shift(model, out, add_spawn_noise(model.cfg, *self.means, self.deterministic))
        self.e.copy_(e)
        self.m.copy_(m)
        return out.slot0_logits

    def _tick_in_place(self, x: Tensor, tick: Tensor, at: Placement) -> BeltStepOutput:
        """The belt's keys go behind the committed token's, where the next tick overwrites them."""
        mask = self.caches[0].mask(tick + self.last_visible, self.caches[0].keys.dtype)
        at = at._replace(mask=mask, places=tick + self.places)
        return self.prepared.tick(x, self.m, at, self.caches).out

    def _tick_behind_cache(self, x: Tensor, tick: Tensor, at: Placement) -> BeltStepOutput:
        """A block that is called as a module puts its own keys behind a copy of the whole cache."""
        (batch, length, _), dtype = x.shape, self.caches[0].keys.dtype
        cached = self.caches[0].mask((tick - 2).expand(-1, length), dtype)
        own = additive_mask(self.places <= self.last_visible[:, None], dtype)
        at = at._replace(mask=torch.cat([cached, own.expand(batch, 1, -1, -1)], -1))
        prefixes = [KeysValues(cache.keys, cache.values) for cache in self.caches]
        out, keys_values, _ = self.prepared.tick(x, self.m, at, prefixes)
        for cache, (k, v) in zip(self.caches, keys_values, strict=True):
            cache.write(k[:, :1], v[:, :1], tick - 1)
        return out


class MethodDecoder:
    """Ticks by calling the public methods as their author does.

    Those take one position for a whole batch, so the rows of each prompt length go separately.
    """

    def __init__(self, model: ConveyerNetwork, generation: Generation, deterministic: bool) -> None:
        self.model, self.generation, self.deterministic = model, generation, deterministic
        self.taken = 0
        self.rows: dict[int, list[int]] = {}
        for row, start in enumerate(generation.starts):
            self.rows.setdefault(start, []).append(row)
        self.states: dict[int, tuple[BeltState, PrefixKVCache]] = {}

    def step(self) -> Tensor:
        """One tick. Returns slot 0's logits, ``[B, V]``."""
        logits: dict[int, Tensor] = {}
        for start, rows in self.rows.items():
            logits.update(zip(rows, self._tick(start, rows), strict=True))
        self.taken += 1
        return torch.stack([logits[row] for row in sorted(logits)])

    def _tick(self, start: int, rows: list[int]) -> Tensor:
        model, tokens, position = self.model, self.generation.tokens[rows], start + self.taken
        tick = _context_length(position, _window(model))
        places = torch.arange(position - tick, position, device=tokens.device)
        context = _gather(tokens, places.expand(len(rows), -1))
        if self.taken == 0:
            belt = model.init_empty_belt(len(rows), tick, tokens.device, self.deterministic)
            cache = None
        else:
            belt, cache = self.states[start]
        if cache is not None and cache.seq_len == tick - 1:
            cache = model.append_committed_token(context[:, -1], cache)
        else:
            cache = model.prefill_prefix(context)

        slots = (position + model.get_slot_target_offsets()).expand(len(rows), -1)
        belt.e_soft = _with_given_tokens(model, self.generation, belt.e_soft, slots, rows)
        belt.tick = tick
        out = model.forward_belt(belt, cache)
        self.states[start] = model.shift_belt_left(out, tick, self.deterministic), cache
        return out.slot0_logits


def _window(model: ConveyerNetwork) -> int:
    """The longest context: the last tick that training on ``max_seq_len`` tokens reaches."""
    length = model.cfg.max_seq_len
    return max(length - model.front_slots - 1, length // 2, 1)


def _context_length(position: int, window: int) -> int:
    """How many of the tokens before `position` are in its context."""
    return position if position <= window else window - (window - position) % max(window // 2, 1)


def _gather(rows: Tensor, places: Tensor) -> Tensor:
    """``[B, L]`` at `places`, ``[B, N]``. A place past the end gives the last entry."""
    return rows.gather(1, places.clamp_max(rows.shape[1] - 1))


def _with_given_tokens(
    model: ConveyerNetwork,
    generation: Generation,
    e: Tensor,
    positions: Tensor,
    rows: list[int] | slice = slice(None),
) -> Tensor:
    """The belt's embeddings `e`, with those of prompt and clamped tokens in their slots."""
    tokens, given = generation.tokens[rows], generation.given[rows]
    inside = positions.clamp_max(tokens.shape[1] - 1)
    fixed = given.gather(1, inside) & (inside == positions)
    return torch.where(fixed[..., None], model.tok_emb(tokens.gather(1, inside)), e)


def fix_tokens(
    generation: Generation, max_new: int, tokens: Tensor, mask: Tensor, vocab_size: int
) -> None:
    """Give each row `tokens` where `mask` is true. Both count from the end of the row's prompt."""
    check = Arguments("generate")
    check.tensor("idx", generation.tokens, "B L", dtypes=INTEGERS)
    check.sizes["max_new"] = max_new
    check.tensor("clamp_tokens", tokens, "B max_new", "max_new", dtypes=INTEGERS)
    check.tensor("clamp_mask", mask, "B max_new", "max_new", dtypes=(torch.bool,))
    places = generation.given.sum(1, keepdim=True) + torch.arange(max_new, device=tokens.device)
    fixed = tokens.long().where(mask, generation.tokens.gather(1, places))
    outside = fixed[(fixed < 0) | (fixed >= vocab_size)]
    if outside.numel():
        raise ValueError(
            f"generate: clamp_tokens must hold tokens in [0, {vocab_size}), got {int(outside[0])}"
        )
    generation.tokens.scatter_(1, places, fixed)
    generation.given.scatter_(1, places, mask.expand_as(places))
