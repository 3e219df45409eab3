"""Conveyer's training loss: one causal pass, then the belt for some ticks from a random start.

N counts the ticks. Every draw stays on the device and no shape depends on one, so the whole loss
can be compiled and captured. Each row's real tokens come first, and `lengths` counts them.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from slotfuse.models.conveyer.attention import KeysValues, Placement
from slotfuse.models.conveyer.config import RolloutSettings
from slotfuse.models.conveyer.network import (
    ConveyerNetwork,
    add_spawn_noise,
    causal_pass,
    has_replaced_methods,
    prepare,
    shift,
)
from slotfuse.models.conveyer.state import BeltState, BeltStepOutput
from slotfuse.models.conveyer.tick import SlotTargets
from slotfuse.models.idle import with_idle_parameters
from slotfuse.nn.loss import head_cross_entropy
from slotfuse.nn.padding import IGNORE_INDEX
from slotfuse.nn.terms import Counts, LossTerms, checked_totals, share_of
from slotfuse.ops.logits_loss import logits_loss
from slotfuse.precision import wide_dtype
from slotfuse.reference.read_slots import slot_losses
from slotfuse.reuse import reused

TERMS = ("cross_entropy", "belt_cross_entropy", "entropy", "consistency")


class Draws(NamedTuple):
    """All that is random in a rollout, besides dropout and the noise on the belt's new slots."""

    start: Tensor  # [], the first tick
    prompt_lengths: Tensor  # [B]
    corrupted: Tensor  # [N, B, S], False throughout the first tick
    noise_tokens: Tensor  # [N, B, S]
    e_spawn: Tensor  # [N, B, S, D], for each slot that is corrupted
    m_spawn: Tensor


class Slots(NamedTuple):
    """What the slots of all ticks stand for."""

    positions: Tensor  # [N, S]
    in_prompt: Tensor  # [N, B, S]
    wanted: Tensor  # [N, B, S], the token to predict
    scored: Tensor  # [N, B, S]


class TickPlan(NamedTuple):
    """What one tick finds on the belt in place of the last tick's output, and should predict."""

    e: Tensor  # [B, S, D], the prompt's tokens and corrupted embeddings
    replaces_e: Tensor  # [B, S]
    m: Tensor
    replaces_m: Tensor
    wanted: Tensor  # [B, S]

    def apply_to(self, belt: BeltState) -> None:
        belt.e_soft = torch.where(self.replaces_e[..., None], self.e, belt.e_soft)
        belt.m_thought = torch.where(self.replaces_m[..., None], self.m, belt.m_thought)


def longest_row(lengths: Tensor) -> Tensor:
    """The largest of `lengths`, and at least 1, also in a batch of no rows."""
    return F.pad(lengths, (0, 1), value=1).amax()


def draw_start(model: ConveyerNetwork, longest: Tensor, settings: RolloutSettings) -> Tensor:
    """It leaves room for the front to reach the end of the `longest` row on the last tick."""
    return _uniform(1, (longest - settings.ticks - model.front_slots).clamp_min(1))


def draw_prompt_lengths(lengths: Tensor, settings: RolloutSettings) -> Tensor:
    shortest = lengths.clamp_max(settings.shortest_prompt)
    return _uniform(shortest, lengths.clamp_max(settings.longest_prompt))


def draw(
    model: ConveyerNetwork,
    lengths: Tensor,
    settings: RolloutSettings,
    start_tick: Tensor | None = None,
    prompt_lengths: Tensor | None = None,
) -> Draws:
    """Draw what is not given. Nothing here depends on how far the batch is padded."""
    ticks, batch, slots, device = settings.ticks, lengths.shape[0], model.belt_size, lengths.device
    if start_tick is None:
        start_tick = draw_start(model, longest_row(lengths), settings)
    if prompt_lengths is None:
        prompt_lengths = draw_prompt_lengths(lengths, settings)

    chance = settings.corrupt_ticks if model.training else 0.0
    struck = (torch.arange(ticks, device=device) > 0) & (torch.rand(ticks, device=device) < chance)
    chosen = torch.rand(ticks, batch, slots, device=device) < settings.corrupt_slots
    noise_tokens = torch.randint(model.tok_emb.weight.shape[0], chosen.shape, device=device)
    spawns = model.spawn_raw_dough(ticks * batch, slots, device)
    e_spawn, m_spawn = (spawn.unflatten(0, (ticks, batch)) for spawn in spawns)
    corrupted = struck[:, None, None] & chosen
    return Draws(start_tick, prompt_lengths, corrupted, noise_tokens, e_spawn, m_spawn)


def rollout_loss(
    model: ConveyerNetwork,
    tokens: Tensor,
    targets: Tensor,
    lengths: Tensor,
    settings: RolloutSettings,
    draws: Draws,
    return_terms: bool,
    totals: Mapping[str, Any] | None = None,
) -> Tensor | LossTerms:
    """The causal cross-entropy plus the mean of the ticks' losses, or their share of `totals`."""
    count = settings.ticks if settings.ticks <= tokens.shape[1] else tokens.shape[1]
    if count < settings.ticks:
        draws = Draws(draws.start, draws.prompt_lengths, *(x[:count] for x in draws[2:]))
    ticks = draws.start + torch.arange(count, device=tokens.device)
    plans, scored = _plan(model, tokens, targets, lengths, ticks, draws)
    counts: Counts = {}
    if return_terms or totals is not None:
        counts = loss_counts(model, targets, lengths, settings, draws.start, draws.prompt_lengths)
    whole = None if totals is None else checked_totals("ConveyerDiffusionLM", totals, counts)

    run = _through_methods if has_replaced_methods(model) else _fused
    causal_loss, losses = run(model, tokens, targets, ticks, plans)
    causal_loss = with_idle_parameters(causal_loss, model.parameters())
    if whole is None:
        # A batch takes no more ticks than its longest row has tokens. Any others scored nothing.
        all_scored, ticks_taken = scored.sum(1), longest_row(lengths).clamp_max(count)
    else:
        causal_loss = share_of(causal_loss, counts["targets"], whole["targets"])
        all_scored = whole["scored_slots"][:count]
        ticks_taken = whole["running_rows"].count_nonzero().clamp_min(1)
    belt_terms = _weigh(model, torch.stack(losses), scored, all_scored, settings) / ticks_taken
    loss = causal_loss + belt_terms.sum()
    if not return_terms:
        return loss
    return LossTerms(loss, dict(zip(TERMS, [causal_loss, *belt_terms], strict=True)), counts)


def loss_counts(
    model: ConveyerNetwork,
    targets: Tensor,
    lengths: Tensor,
    settings: RolloutSettings,
    start: Tensor,
    prompt_lengths: Tensor,
) -> Counts:
    """What `rollout_loss` divides by. Their shapes do not depend on the batch."""
    steps = torch.arange(settings.ticks, device=targets.device)
    slots = _slots(model, targets, lengths, start + steps, prompt_lengths)
    return {
        "targets": (targets != IGNORE_INDEX).sum(),
        "scored_slots": slots.scored.sum(1),  # [N, S]
        "running_rows": (steps[:, None] < lengths).sum(1),  # [N], those that take so many ticks
    }


def _slots(
    model: ConveyerNetwork, targets: Tensor, lengths: Tensor, ticks: Tensor, prompt_lengths: Tensor
) -> Slots:
    positions = ticks[:, None] + model.get_slot_target_offsets()
    in_prompt = positions[:, None] < prompt_lengths.minimum(lengths)[:, None]
    wanted = _at(targets, positions - 1)
    scored = ~in_prompt & (positions[:, None] <= targets.shape[1]) & (wanted != IGNORE_INDEX)
    return Slots(positions, in_prompt, wanted, scored)


def _at(rows: Tensor, places: Tensor) -> Tensor:
    """``[N, B, S]``, the entries of `rows` at `places`, or the nearest ones."""
    return rows[:, places.clamp(0, rows.shape[1] - 1)].transpose(0, 1)


def _plan(
    model: ConveyerNetwork,
    tokens: Tensor,
    targets: Tensor,
    lengths: Tensor,
    ticks: Tensor,
    draws: Draws,
) -> tuple[list[TickPlan], Tensor]:
    """Each tick's plan, and which slots are scored, ``[N, B, S]``."""
    slots = _slots(model, targets, lengths, ticks, draws.prompt_lengths)
    positions, in_prompt, wanted, scored = slots
    corrupted = draws.corrupted & ~in_prompt

    # A slot in the prompt holds its token. A corrupted one is half a random token, half a spawn.
    e, m = draws.e_spawn, draws.m_spawn
    embedded = model.tok_emb(_at(tokens, positions).where(in_prompt, draws.noise_tokens))
    e = torch.lerp(e, embedded.to(e.dtype), (in_prompt + 0.5 * corrupted)[..., None].to(e.dtype))
    parts = (e, in_prompt | corrupted, m, corrupted, wanted.where(scored, 0).long())
    return [TickPlan(*tick) for tick in zip(*[x.unbind() for x in parts], strict=True)], scored


def _fused(
    model: ConveyerNetwork, tokens: Tensor, targets: Tensor, ticks: Tensor, plans: list[TickPlan]
) -> tuple[Tensor, list[Tensor]]:
    """The causal loss and each tick's. A tick is given all T keys, and told how many to read."""
    (batch, length), device, slots = tokens.shape, tokens.device, model.belt_size
    prepared = prepare(model, packed=True)
    stream, prefixes = causal_pass(model, prepared, tokens)
    causal_loss = head_cross_entropy(prepared.hidden(stream), model.lm_head, targets)
    del stream
    prefixes = [KeysValues(reused(keys), reused(values)) for keys, values in prefixes]

    cos, sin = model.rope.get_cos_sin(ticks[:, None] + model.get_slot_target_offsets())
    mask = model._build_belt_mask(slots, length, device)

    # With a slice of its own for each tick, the means' gradient is summed once.
    e_means, m_means = (
        means.unflatten(0, (len(plans), batch)).unbind()
        for means in model.spawn_raw_dough(len(plans) * batch, 1, device, deterministic=True)
    )
    belt = BeltState(*model.spawn_raw_dough(batch, slots, device), ticks[0])
    plans[0].apply_to(belt)
    losses, out = [], None
    for index, plan in enumerate(plans):
        if out is not None:
            tail = add_spawn_noise(model.cfg, e_means[index], m_means[index])
            e, m = shift(
                model, out, tail, clamp_values=plan.e, clamp_mask=plan.replaces_e,
                m_clamp_values=plan.m, m_clamp_mask=plan.replaces_m,
            )  # fmt: skip
            belt = BeltState(e, m, ticks[index])
        x, slot_targets = model.compose_dough_inputs(belt), _slot_targets(model, plan, out)
        at = Placement(cos[index], sin[index], mask, returns_keys=False, prefix_length=ticks[index])
        out, _, tick_losses = prepared.tick(x, belt.m_thought, at, prefixes, slot_targets)
        assert tick_losses is not None
        losses.append(tick_losses)
    return causal_loss, losses


def _through_methods(
    model: ConveyerNetwork, tokens: Tensor, targets: Tensor, ticks: Tensor, plans: list[TickPlan]
) -> tuple[Tensor, list[Tensor]]:
    """As `_fused`, with the same draws, by calling the public methods as their author does."""
    batch, length = tokens.shape
    logits, cache = model.forward_causal_and_cache(tokens, length)
    losses, out = [], None
    for tick, plan in zip(ticks.tolist(), plans, strict=True):
        if out is None:
            belt = model.init_empty_belt(batch, tick, tokens.device)
        else:
            belt = model.shift_belt_left(out, tick - 1)
        keys, values = ([x[:, :, :tick] for x in part] for part in (cache.k_cache, cache.v_cache))
        prefix = replace(cache, k_cache=keys, v_cache=values, seq_len=min(tick, length))
        slot_targets = _slot_targets(model, plan, out)
        plan.apply_to(belt)
        out = model.forward_belt(belt, prefix)
        probs = out.probs.to(wide_dtype(out.probs))
        log_probs = probs.clamp_min(torch.finfo(probs.dtype).tiny).log()
        losses.append(slot_losses(out.logits, probs, log_probs, *slot_targets))
    return logits_loss(logits, targets), losses


def _slot_targets(
    model: ConveyerNetwork, plan: TickPlan, earlier: BeltStepOutput | None
) -> SlotTargets:
    front = None if earlier is None else earlier.logits.detach()[:, 1 : model.front_slots]
    return SlotTargets(plan.wanted, front)


def _weigh(
    model: ConveyerNetwork,
    losses: Tensor,
    scored: Tensor,
    all_scored: Tensor,
    settings: RolloutSettings,
) -> Tensor:
    """From ``[N, B, S, 3]``, the three terms, each a sum over the ticks of a weighted mean.

    `all_scored`, ``[N, S]``, counts the rows that the means are over, which may be more than B.
    """
    slot = torch.arange(model.belt_size, device=scored.device, dtype=losses.dtype)
    r, ones = slot / max(model.belt_size - 1, 1), torch.ones_like(slot)
    nearness = settings.far_weight + (1 - settings.far_weight) * (1 - r) ** settings.weight_power
    in_front = (slot < model.front_slots - 1).to(slot.dtype)
    weights = torch.stack([nearness, ones, in_front], -1)
    factors = [ones, -settings.entropy_weight * r, settings.consistency_weight * ones]
    totals = (all_scored[..., None] * weights).sum(1)
    sums = (losses * (scored[..., None] * (weights * torch.stack(factors, -1)))).sum((1, 2))
    return (sums / totals.where(totals > 0, 1)).sum(0)


def _uniform(least: Tensor | int, most: Tensor) -> Tensor:
    """Whole numbers from `least` to `most`. `torch.randint` would read its bounds on the host."""
    return least + torch.randint(2**62, most.shape, device=most.device) % (most - least + 1)
