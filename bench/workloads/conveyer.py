"""Conveyer: the belt, training and generation. Noise is off, so that results can be compared.

The original has no loss and no generation loop. They are written here over its own methods.
"""

from dataclasses import asdict
from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F

import slotfuse
from bench.plain import ops as plain
from bench.plain.conveyer import PlainConveyer
from bench.rows import WITHOUT_ONEDNN
from bench.trial import Unchecked, original
from bench.workloads.inputs import make_belt
from bench.workloads.model import ALL, EAGER, Model
from bench.workloads.op import Entry, Op, baselines
from slotfuse.models.conveyer import (
    BeltStepOutput,
    ConveyerConfig,
    ConveyerDiffusionLM,
    RolloutSettings,
)
from slotfuse.models.conveyer.generation import LEAD_IN

theirs = partial(original, "conveyer.model")
VOCABULARY = ConveyerConfig().vocab_size
START_TICK, PROMPT_LENGTH = 8, 12


def tick_output(e, m, shift_prob, expand, vocab_size=VOCABULARY):
    logits, gate = e.new_zeros(*e.shape[:2], vocab_size), torch.zeros_like(e)
    return BeltStepOutput(
        logits, logits.float(), e, gate, gate, m, shift_prob, expand, logits[:, 0]
    )


def shifted(belt):
    """The two channels. The original also copies three tensors that nothing computes with."""
    return belt.e_soft, belt.m_thought, Unchecked(list(vars(belt).values()))


def with_tick(e, m, shift_prob, expand, e_spawn, m_spawn, front_slots):
    copied = tick_output(e.detach(), m, shift_prob, expand)
    return e, m, shift_prob, expand, e_spawn, m_spawn, front_slots, copied


def plain_shift(*arguments):
    *belt, copied = arguments
    return *plain.belt_shift(*belt), Unchecked(plain.shifted_copies(copied))


def original_shift():
    """`shift_belt_left` on a stand-in for the model, which hands it the spawns."""
    shift = theirs().ConveyerDiffusionLM.shift_belt_left

    def function(e, m, shift_prob, expand, e_spawn, m_spawn, front_slots, copied):
        model = SimpleNamespace(
            front_slots=front_slots,
            vocab_size=VOCABULARY,
            d_model=e.shape[-1],
            cfg=SimpleNamespace(use_elastic_planning=True),
            spawn_raw_dough=lambda **_: (e_spawn[:, None], m_spawn[:, None]),
        )
        moving = {"e_soft": e, "m_updated": m, "shift_prob": shift_prob, "expand_cand": expand}
        return shifted(shift(model, SimpleNamespace(**vars(copied) | moving), 0))

    return Entry(function, with_tick)


def make_model(spawn_noise_std=0.0, **config):
    return ConveyerDiffusionLM(ConveyerConfig(spawn_noise_std=spawn_noise_std, **config))


def make_shift(B, **config):
    model = make_model(n_layers=1, **config)
    dtype = torch.bfloat16 if model.m_init.is_cuda else torch.float32
    belt = make_belt(dtype, B, model.belt_size, model.d_model)
    moving = {name: belt[name].requires_grad_() for name in ("e", "m", "shift_prob", "expand")}
    return model, moving | {"tick": tick_output(**moving, vocab_size=model.vocab_size)}


def make_training(B, T, ticks, **config):
    model = make_model(**config)
    text = torch.randint(model.vocab_size, (B, T + 1))
    return model, {
        "tokens": text[:, :-1].contiguous(),
        "targets": text[:, 1:].contiguous(),
        "rollout": RolloutSettings(ticks=ticks, corrupt_ticks=0.0),
        "prompt_lengths": torch.full((B,), PROMPT_LENGTH),
    }


def make_generation(B, T, new, **config):
    model = make_model(**config).eval()
    return model, {"prompt": torch.randint(model.vocab_size, (B, T)), "new": new}


def twin(ours):
    return theirs().ConveyerDiffusionLM(theirs().ModelConfig(**asdict(ours.cfg)))


def clamp_to(tokens, positions):
    return tokens[:, positions.clamp(0, tokens.shape[1] - 1)]


def fresh_belt(model, tick, tokens, fixed):
    belt = model.init_empty_belt(len(tokens), tick, tokens.device)
    belt.e_soft = torch.where(fixed[..., None], model.tok_emb(tokens), belt.e_soft)
    return belt


def original_loss(model, tokens, targets, rollout, prompt_lengths):
    logits, cache = model.forward_causal_and_cache(tokens, tokens.shape[1])
    loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
    previous = out = None
    for tick in range(START_TICK, START_TICK + rollout.ticks):
        positions = tick + model.target_offsets
        given, in_prompt = clamp_to(tokens, positions), positions < prompt_lengths[:, None]
        if out is None:
            belt = fresh_belt(model, tick, given, in_prompt)
        else:
            belt = model.shift_belt_left(out, tick - 1, clamp_tokens=given, clamp_mask=in_prompt)
        prefix = ([x[:, :, :tick] for x in layers] for layers in (cache.k_cache, cache.v_cache))
        out = model.forward_belt(belt, type(cache)(*prefix, tick))
        scored = ~in_prompt & (positions <= tokens.shape[1])
        terms = _tick_loss(model, out, previous, clamp_to(targets, positions - 1), scored, rollout)
        loss, previous = loss + terms / rollout.ticks, out.logits.detach()
    return loss


def _tick_loss(model, out, previous, wanted, scored, rollout):
    def mean(values, weights):
        return (values * weights).sum() / weights.sum().clamp_min(1e-9)

    r, front = model.alpha_schedule, model.front_slots
    nearness = rollout.far_weight + (1 - rollout.far_weight) * (1 - r) ** rollout.weight_power
    log_probs = out.logits.float().log_softmax(-1)
    loss = mean(-log_probs.gather(-1, wanted[..., None])[..., 0], scored * nearness)
    entropy = -(out.probs * out.probs.clamp_min(1e-30).log()).sum(-1)
    loss = loss - rollout.entropy_weight * mean(entropy * r, scored)
    if previous is None:
        return loss
    before = previous[:, 1:front].float().log_softmax(-1)
    divergence = F.kl_div(log_probs[:, : front - 1], before, reduction="none", log_target=True)
    return loss + rollout.consistency_weight * mean(divergence.sum(-1), scored[:, : front - 1])


def original_generation(model, prompt, new):
    length = prompt.shape[1]
    start = max(length - LEAD_IN, 1)
    cache, tokens, out = model.prefill_prefix(prompt[:, :start]), [], None
    for tick in range(start, length + new):
        positions = tick + model.target_offsets
        given, in_prompt = clamp_to(prompt, positions), (positions < length)[None]
        if out is None:
            belt = fresh_belt(model, tick, given, in_prompt)
        else:
            belt = model.shift_belt_left(out, tick - 1, clamp_tokens=given, clamp_mask=in_prompt)
        out = model.forward_belt(belt, cache)
        tokens.append(prompt[:, tick] if tick < length else out.slot0_logits.argmax(-1))
        cache = model.append_committed_token(tokens[-1], cache)
    return torch.stack(tokens[-new:], 1)


WORKLOADS = [
    Op(
        "belt_shift",
        make_belt,
        Entry(slotfuse.belt_shift),
        baselines(Entry(plain_shift, with_tick), original_shift),
    ),
    Model(
        "Conveyer shift_belt_left",
        make_shift,
        lambda model, tick, **moving: shifted(model.shift_belt_left(tick, 0)),
        twin,
        plain=PlainConveyer,
    ),
    Model(
        "Conveyer training",
        make_training,
        lambda model, **batch: model(**batch, start_tick=START_TICK),
        twin,
        original_loss,
        plain=PlainConveyer,
        contenders=(*ALL, WITHOUT_ONEDNN),
    ),
    Model(
        "Conveyer generation",
        make_generation,
        lambda model, prompt, new: model.generate(prompt, new, top_k=1)[:, prompt.shape[1] :],
        twin,
        original_generation,
        plain=PlainConveyer,
        contenders=EAGER,
        autocast=False,
    ),
]
