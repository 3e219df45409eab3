"""Conveyer's training loss: one causal pass, then the belt for some ticks from a random start.

N counts the ticks. Every draw stays on the device and no shape depends on one, so the whole loss
can be compiled and captured.
"""

from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from slotfuse.models.conveyer.config import RolloutSettings
from slotfuse.models.conveyer.layers import Placement
from slotfuse.models.conveyer.network import Motion, Network, moving_slots
from slotfuse.models.conveyer.prefix import Prefix
from slotfuse.models.conveyer.state import BeltState
from slotfuse.models.idle import with_idle_parameters
from slotfuse.nn.attention import additive_mask
from slotfuse.nn.loss import head_cross_entropy
from slotfuse.nn.padding import IGNORE_INDEX
from slotfuse.nn.projections import fuse, product_dtype
from slotfuse.ops.belt import belt_shift
from slotfuse.precision import wide_dtype

if TYPE_CHECKING:
    from slotfuse.models.conveyer.model import ConveyerDiffusionLM


class Draws(NamedTuple):
    """All that is random in a rollout, dropout aside."""

    start: Tensor  # [], the first tick
    prompt_lengths: Tensor  # [B]
    corrupted: Tensor  # [N, B, S], False throughout the first tick
    noise_tokens: Tensor  # [N, B, S]
    e_spawn: Tensor  # [N, B, S + 1, D]: for each slot, should it start anew, and for the tail
    m_spawn: Tensor


def draw(
    model: "ConveyerDiffusionLM",
    tokens: Tensor,
    settings: RolloutSettings,
    start_tick: Tensor | int | None = None,
    prompt_lengths: Tensor | None = None,
) -> Draws:
    """Draw a rollout for `tokens`, but for what is given."""
    (batch, length), device, slots = tokens.shape, tokens.device, model.belt_size
    ticks = settings.ticks if settings.ticks <= length else length
    if start_tick is None:
        # Leave room for the front to reach the end on the last tick.
        latest = max(1, length - ticks - model.front_slots)
        start_tick = torch.randint(1, latest + 1, (), device=device)
    elif not isinstance(start_tick, Tensor):
        start_tick = torch.full((), start_tick, device=device)
    if prompt_lengths is None:
        shortest = min(settings.shortest_prompt, length)
        longest = min(settings.longest_prompt, length)
        prompt_lengths = torch.randint(shortest, longest + 1, (batch,), device=device)

    chance = settings.corrupt_ticks if model.training else 0.0
    later = torch.arange(ticks, device=device) > 0
    struck = later & (torch.rand(ticks, device=device) < chance)
    chosen = torch.rand(ticks, batch, slots, device=device) < settings.corrupt_slots
    noise_tokens = torch.randint(model.vocab_size, chosen.shape, device=device)
    spawns = model.spawn_raw_dough(ticks * batch, slots + 1, device)
    e_spawn, m_spawn = (spawn.unflatten(0, (ticks, batch)) for spawn in spawns)
    corrupted = struck[:, None, None] & chosen
    return Draws(start_tick, prompt_lengths, corrupted, noise_tokens, e_spawn, m_spawn)


def rollout_loss(
    model: "ConveyerDiffusionLM",
    tokens: Tensor,
    targets: Tensor,
    settings: RolloutSettings,
    draws: Draws,
) -> Tensor:
    """The causal cross-entropy plus the mean of the ticks' losses."""
    network, length, slots = Network(model, fuse), tokens.shape[1], model.belt_size
    stream, own = network.causal_pass(tokens)
    causal_loss = head_cross_entropy(network.hidden(stream), model.lm_head, targets)
    prefixes = [Prefix.with_room(keys, values, slots) for keys, values in own]

    ticks = draws.start + torch.arange(draws.corrupted.shape[0], device=tokens.device)
    positions = ticks[:, None] + model.target_offsets  # [N, S]
    cos, sin = model.rope.get_cos_sin(positions)
    masks = additive_mask(_visible(model, ticks, length), own[0][0].dtype)
    del stream, own

    in_prompt = positions[:, None] < draws.prompt_lengths.clamp_max(length)[:, None]  # [N, B, S]
    wanted = _at(targets, positions - 1)
    scored = ~in_prompt & (positions[:, None] <= length) & (wanted != IGNORE_INDEX)
    wanted = wanted.where(scored, 0).long()
    resets = _resets(model, draws, in_prompt, _at(tokens, positions))

    embedding = model.tok_emb.weight.to(product_dtype(model.tok_emb.weight))
    e, m = resets[0].e, resets[0].m
    terms, previous = [], None
    for tick, following in enumerate([*resets[1:], None]):
        at = Placement(cos[tick], sin[tick], masks[tick])
        hidden = network.belt_pass(model.compose_dough_inputs(BeltState(e, m, tick)), at, prefixes)
        logits = network.lm_head(hidden)[0]
        # Recomputing the rest leaves the logits as the only vocabulary-wide tensor that is kept.
        head = (network, logits, embedding, wanted[tick], previous)
        slot_terms, e = checkpoint(_head, *head, use_reentrant=False, preserve_rng_state=False)
        terms.append(slot_terms)
        previous = logits.detach()
        if following is not None:
            e, m = following.after_shift(model, e, network.motion(hidden, m))

    belt_loss = _weigh(model, torch.stack(terms), scored, settings)
    return with_idle_parameters(causal_loss + belt_loss, _idle_parameters(model, len(terms)))


class _Reset(NamedTuple):
    """What replaces parts of the belt before a tick: prompt tokens, corruption and the tail."""

    e: Tensor  # [B, S, D]
    m: Tensor
    replaces_e: Tensor  # [B, S]
    replaces_m: Tensor
    e_tail: Tensor  # [B, D]
    m_tail: Tensor

    def after_shift(
        self, model: "ConveyerDiffusionLM", e: Tensor, motion: Motion
    ) -> tuple[Tensor, Tensor]:
        e, m = belt_shift(
            e,
            motion.m_updated,
            motion.shift_prob,
            motion.expand_cand,
            self.e_tail,
            self.m_tail,
            moving_slots(model),
            clamp_values=self.e,
            clamp_mask=self.replaces_e,
        )
        return e, torch.where(self.replaces_m[..., None], self.m, m)


def _resets(
    model: "ConveyerDiffusionLM", draws: Draws, in_prompt: Tensor, prompt_tokens: Tensor
) -> list[_Reset]:
    """One for each tick. The `e` and `m` of the first are the whole belt at the start."""
    sizes = [model.belt_size, 1]
    (e, e_tail), (m, m_tail) = draws.e_spawn.split(sizes, 2), draws.m_spawn.split(sizes, 2)
    corrupted = draws.corrupted & ~in_prompt
    embedded = model.tok_emb(prompt_tokens.where(in_prompt, draws.noise_tokens))
    share = (in_prompt + 0.5 * corrupted)[..., None].to(e.dtype)
    e = torch.lerp(e, embedded.to(e.dtype), share)
    # `belt_shift` keeps the tails, and as views they would keep all the spawns.
    tails = e_tail[:, :, 0].contiguous(), m_tail[:, :, 0].contiguous()
    parts = (e, m, in_prompt | corrupted, corrupted, *tails)
    return [_Reset(*tick) for tick in zip(*[part.unbind() for part in parts], strict=True)]


def _at(sequences: Tensor, positions: Tensor) -> Tensor:
    """``[B, T]`` at ``[N, S]`` as ``[N, B, S]``. A position outside gives the nearest entry."""
    return sequences[:, positions.clamp(0, sequences.shape[1] - 1)].transpose(0, 1)


def _visible(model: "ConveyerDiffusionLM", ticks: Tensor, length: int) -> Tensor:
    """``[N, 1, 1, S or 1, T + S]``: tick t sees the first t tokens, and the belt."""
    keys = torch.arange(length + model.belt_size, device=ticks.device)
    belt = keys >= length
    causal = model._build_belt_mask(model.belt_size, length, ticks.device)
    return (keys < ticks.view(-1, 1, 1, 1, 1)) | (belt if causal is None else belt & causal)


def _head(
    network: Network, logits: Tensor, embedding: Tensor, wanted: Tensor, previous: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each slot's cross-entropy, entropy and divergence as ``[3, B, S]``, and its embedding."""
    wide, front = wide_dtype(logits), network.model.front_slots
    log_probs = logits.log_softmax(-1, dtype=wide)
    cross_entropy = -log_probs.gather(-1, wanted[..., None])[..., 0]
    divergence = torch.zeros_like(cross_entropy)
    if previous is not None:
        before = previous[:, 1:front].log_softmax(-1, dtype=wide)
        gaps = F.kl_div(log_probs[:, : front - 1], before, reduction="none", log_target=True)
        divergence = F.pad(gaps.sum(-1), (0, logits.shape[1] - front + 1))
    log_tempered = network.tempered(logits).log_softmax(-1)
    tempered = log_tempered.exp()
    entropy = -(tempered * log_tempered).sum(-1)
    terms = torch.stack([cross_entropy, entropy, divergence])
    return terms, tempered.to(embedding.dtype) @ embedding


def _weigh(
    model: "ConveyerDiffusionLM", terms: Tensor, scored: Tensor, settings: RolloutSettings
) -> Tensor:
    """The mean over ticks of their losses, from `_head`'s terms as ``[N, 3, B, S]``."""
    cross_entropy, entropy, divergence = terms.unbind(1)
    slot = torch.arange(model.belt_size, device=terms.device, dtype=terms.dtype)
    r = slot / max(model.belt_size - 1, 1)
    nearness = settings.far_weight + (1 - settings.far_weight) * (1 - r) ** settings.weight_power

    def mean(values: Tensor, weights: Tensor) -> Tensor:
        total = weights.sum((1, 2))
        return (values * weights).sum((1, 2)) / total.where(total > 0, 1)

    return (
        mean(cross_entropy, scored * nearness)
        - settings.entropy_weight * mean(entropy * r, scored)
        + settings.consistency_weight * mean(divergence, scored & (slot < model.front_slots - 1))
    ).mean()


def _idle_parameters(model: "ConveyerDiffusionLM", ticks: int) -> list[Tensor]:
    """Those of the channels that the config or a single tick leaves out of the loss."""
    thinks = model.cfg.use_thought_highway
    plans = moving_slots(model) < model.belt_size
    idle: list[nn.Module] = []
    if ticks == 1 or not thinks:
        idle += [model.thought_cand, model.thought_gate]
    if ticks == 1 or not plans:
        idle += [model.shift_head]
    if ticks == 1 or not (thinks and plans):
        idle += [model.expand_head]
    parameters: list[Tensor] = [weight for module in idle for weight in module.parameters()]
    return parameters if thinks else [*parameters, model.m_init]
