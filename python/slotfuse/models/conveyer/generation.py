"""Conveyer's step for the shared generation loop."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from slotfuse.models.conveyer.layers import Placement
from slotfuse.models.conveyer.network import Network, moving_slots, spawn
from slotfuse.models.conveyer.prefix import Prefix
from slotfuse.models.conveyer.state import BeltState
from slotfuse.models.decoding import Generation
from slotfuse.nn.attention import additive_mask
from slotfuse.nn.cache import KVCache
from slotfuse.nn.projections import fuse, product_dtype
from slotfuse.ops.arguments import INTEGERS, Arguments
from slotfuse.ops.belt import belt_shift

if TYPE_CHECKING:
    from slotfuse.models.conveyer.model import ConveyerDiffusionLM

LEAD_IN = 12
"""How many of a prompt's last tokens pass through the belt, to warm it for the first draw."""


class BeltDecoder:
    """Prefills the prompts. Each call is then one tick, in place, and returns slot 0's logits.

    A tick passes the last committed token and the belt through the blocks together. That token
    sees only the prefix, so it gets the keys and values that a pass of its own would give.
    """

    def __init__(
        self, model: "ConveyerDiffusionLM", generation: Generation, deterministic_spawn: bool
    ) -> None:
        self._model, self._generation = model, generation
        self._network = Network(model, fuse)
        self._deterministic = deterministic_spawn
        (batch, length), device = generation.tokens.shape, generation.tokens.device
        riders = 1 + model.belt_size
        capacity = KVCache(length + riders).capacity - riders  # so that the mask is aligned

        self._embedding = model.tok_emb.weight.to(product_dtype(model.tok_emb.weight))
        self._offsets = torch.cat([model.target_offsets.new_full((1,), -1), model.target_offsets])
        self._places = torch.arange(capacity, device=device)
        reach = length + model.belt_size * max(1, model.cfg.plan_horizon_stride)
        self._phases = torch.stack(model.rope.get_cos_sin(torch.arange(reach, device=device)))

        e_mean, m_mean = model.spawn_raw_dough(batch, model.belt_size, device, deterministic=True)
        self._means = e_mean[:, 0], m_mean[:, 0]
        self._e, self._m = spawn(model.cfg, e_mean, m_mean, deterministic_spawn)

        # A shorter prompt gets keys for its padding too, which stay masked until replaced.
        _, own = self._network.causal_pass(generation.tokens[:, : max(generation.starts)])
        prefilled = torch.stack([torch.stack(pair) for pair in own])  # [layers, 2, B, P, H, D]
        after = capacity + riders - prefilled.shape[3]
        self._cache = torch.nn.functional.pad(prefilled, (0, 0, 0, 0, 0, after))
        self._prefixes = [
            Prefix(kv[0, :, :capacity], kv[1, :, :capacity], kv) for kv in self._cache
        ]

        visible = torch.ones(riders, capacity + riders, dtype=torch.bool, device=device)
        visible[0, capacity + 1 :] = False
        if model.cfg.causal_belt_only:
            visible = visible.tril(capacity)
        self._mask = additive_mask(visible, self._cache.dtype).repeat(batch, 1, 1, 1)

    def __call__(self) -> Tensor:
        model, network = self._model, self._network
        positions = self._generation.position + self._offsets  # [B, 1 + S]
        committed = positions[:, :1]
        cached = (self._places < committed)[:, None, None]
        self._mask[..., : cached.shape[-1]] = additive_mask(cached, self._mask.dtype)

        belt = BeltState(self._clamped(positions[:, 1:]), self._m, 0)
        x = [network.committed(self._generation.previous()), model.compose_dough_inputs(belt)]
        cos, sin = self._phases[:, positions]
        stream, own = network.trunk(
            torch.cat(x, 1), Placement(cos, sin, self._mask), self._prefixes
        )
        entries = torch.stack([part[:, :1] for pair in own for part in pair])
        place = committed[None, :, :, None, None].expand_as(entries)
        self._cache.flatten(0, 1).scatter_(2, place, entries)

        hidden = network.hidden(stream)[:, 1:]
        logits = network.lm_head(hidden)[0]
        probs = network.tempered(logits).softmax(-1)
        motion = network.motion(hidden, self._m)
        e, m = belt_shift(
            probs.to(self._embedding.dtype) @ self._embedding,
            motion.m_updated,
            motion.shift_prob,
            motion.expand_cand,
            *spawn(model.cfg, *self._means, self._deterministic),
            moving_slots(model),
        )
        self._e.copy_(e)
        self._m.copy_(m)
        return logits[:, 0]

    def _clamped(self, positions: Tensor) -> Tensor:
        """The belt's embeddings, with those of the given tokens in their slots."""
        tokens, given = self._generation.tokens, self._generation.given
        inside = positions.clamp_max(tokens.shape[1] - 1)
        fixed = given.gather(1, inside) & (inside == positions)
        return torch.where(fixed[..., None], self._model.tok_emb(tokens.gather(1, inside)), self._e)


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
