"""Conveyer's loops, written plainly over the original's public methods, for either model."""

from dataclasses import fields

import torch
import torch.nn.functional as F
from parity import gradients
from small_models import small_conveyer
from with_pytorch import outcome

from slotfuse.models.conveyer import RolloutSettings

SWITCHES = {
    "default": {},
    "no thought": {"use_thought_highway": False},
    "no planning": {"use_elastic_planning": False},
    "causal belt": {"causal_belt_only": True},
    "checkpointing": {"grad_checkpointing": True},
    "no noise": {"spawn_noise_std": 0.0},
    "stride 1": {"plan_horizon_stride": 1},
    "one slot": {"belt_size": 1},
    "front of one": {"front_conveyer_slots": 1},
    "tail alone plans": {"front_conveyer_slots": 6},
    "all front": {"front_conveyer_slots": 9},
}
SHORT = RolloutSettings(
    ticks=3, shortest_prompt=1, longest_prompt=8, corrupt_ticks=0.9, corrupt_slots=0.4
)


def original_of(model):
    from conveyer.config import ModelConfig
    from conveyer.model import ConveyerDiffusionLM as Original

    original = Original(ModelConfig(**vars(model.cfg)))
    original.load_state_dict(model.state_dict())
    return original.to(model.m_init.device).train(model.training)


def batch(rows=2, length=12, device="cpu"):
    """Tokens and targets. Rows after the first lack some targets."""
    tokens = small_conveyer.tokens(rows, length + 1, device=device)
    targets = tokens[:, 1:].clone()
    targets[1:, length // 2 :: 2] = -100
    return tokens[:, :-1], targets


def trained(model, tokens, targets, settings=SHORT, **options):
    return outcome(model, lambda: model(tokens, targets=targets, rollout=settings, **options))


def run_ticks(model, tokens, active_slots=None, deterministic=False):
    """Every tensor that three ticks return, and the gradients of a loss on all of them."""
    torch.manual_seed(1)
    batch, device = len(tokens), tokens.device
    slots = active_slots or model.belt_size
    seen = {}
    seen["causal"], cache = model.forward_causal_and_cache(tokens, 2)
    cache = model.prefill_prefix(tokens[:, 2:5], cache)
    belt = model.init_empty_belt(batch, 5, device, deterministic)
    for tick in range(5, 8):
        out = model.forward_belt(belt, cache, active_slots)
        cache = model.append_committed_token(tokens[:, tick], cache)
        clamp = (tokens[:, :slots], tokens[:, :slots] % 3 == 0) if tick == 6 else ()
        belt = model.shift_belt_left(out, tick, deterministic, *clamp)
        assert belt.tick == cache.seq_len == tick + 1
        for kind, state in ("out", out), ("belt", belt):
            names = [field.name for field in fields(state) if field.name != "tick"]
            seen |= {f"{tick} {kind} {name}": getattr(state, name) for name in names}
    seen |= {"keys": torch.stack(cache.k_cache), "values": torch.stack(cache.v_cache)}
    entries = torch.cat([x.flatten() for x in seen.values()])
    loss = entries @ (0.5 + torch.arange(len(entries), device=device).cos())
    return {name: x.detach() for name, x in seen.items()}, gradients(model, loss)


def plain_loss(model, tokens, targets, start, prompt_lengths, ticks, noise=None):
    """The loss by its definition. `noise` is the corruption, as `noise_of` gives it."""
    (batch, length), device, slots = tokens.shape, tokens.device, model.belt_size
    front = model.front_slots
    r = torch.arange(slots, device=device) / max(slots - 1, 1)
    e_mean, m_mean = model.spawn_raw_dough(batch, slots, device, deterministic=True)
    logits, _ = model.forward_causal_and_cache(tokens, 0)
    causal = F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def mean(values, weights):
        return (values * weights).sum() / weights.sum().clamp_min(1e-12)

    total, out = 0, None
    for index, tick in enumerate(range(start, start + ticks)):
        wanted, prompt = torch.full((2, batch, slots), -100, device=device)
        for row in range(batch):
            for slot, position in enumerate((tick + model.get_slot_target_offsets()).tolist()):
                if position < min(prompt_lengths[row], length):
                    prompt[row, slot] = tokens[row, position]
                elif position <= length:
                    wanted[row, slot] = targets[row, position - 1]
        given, scored = prompt >= 0, wanted >= 0

        if out is None:
            belt = model.init_empty_belt(batch, tick, device)
            belt.e_soft = torch.where(given[..., None], model.tok_emb(prompt * given), belt.e_soft)
        else:
            belt = model.shift_belt_left(out, tick - 1, False, prompt * given, given)
        if noise is not None:
            struck = (noise["corrupted"][index] & ~given)[..., None]
            mixed = (model.tok_emb(noise["tokens"][index]) + e_mean + noise["e"][index]) / 2
            belt.e_soft = torch.where(struck, mixed, belt.e_soft)
            belt.m_thought = torch.where(struck, m_mean + noise["m"][index], belt.m_thought)

        before, out = out, model.forward_belt(belt, model.prefill_prefix(tokens[:, :tick]))
        misses = F.cross_entropy(out.logits.transpose(1, 2), wanted, reduction="none")
        total += mean(misses, scored * (0.05 + 0.95 * (1 - r) ** 1.5))
        total -= 0.001 * mean(r * torch.special.entr(out.probs).sum(-1), scored)
        if before is not None:
            p, q = (
                before.logits[:, 1:front].detach().softmax(-1),
                out.logits[:, : front - 1].softmax(-1),
            )
            total += 0.08 * mean((p * (p / q).log()).sum(-1), scored[:, : front - 1])
    return causal + total / ticks


def noise_of(model, draws):
    e, m = model.spawn_raw_dough(1, 1, draws.start.device, deterministic=True)
    return {
        "e": (draws.e_spawn - e).detach(),
        "m": (draws.m_spawn - m).detach(),
        "corrupted": draws.corrupted,
        "tokens": draws.noise_tokens,
    }


@torch.no_grad()
def plain_greedy(model, prompt, max_new, fixed=None, active_slots=None):
    """Generation by its definition, for one prompt, encoding the whole context at every tick.

    `fixed` maps the index of a new token to its value.
    """
    device = model.m_init.device
    known = dict(enumerate(prompt)) | {len(prompt) + i: token for i, token in (fixed or {}).items()}
    text = prompt[: max(1, len(prompt) - 12)]
    belt = model.init_empty_belt(1, len(text), device, deterministic=True)
    trained_on = model.cfg.max_seq_len
    window, dropped = max(trained_on - model.front_slots - 1, trained_on // 2, 1), 0
    for tick in range(len(text), len(prompt) + max_new):
        while tick - dropped > window:
            dropped += max(window // 2, 1)
        belt.tick, context = tick - dropped, torch.tensor([text[dropped:]], device=device)
        for slot, position in enumerate(
            (tick + model.get_slot_target_offsets(active_slots)).tolist()
        ):
            if position in known:
                belt.e_soft[0, slot] = model.tok_emb(torch.tensor(known[position], device=device))
        out = model.forward_belt(belt, model.prefill_prefix(context), active_slots)
        text.append(known.get(tick, int(out.slot0_logits.argmax())))
        belt = model.shift_belt_left(out, tick, deterministic_spawn=True)
    return text
