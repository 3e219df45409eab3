"""The N-Transformer: a step, a sequence, and training. Noise is off, so results can be compared."""

from dataclasses import asdict

import torch

from bench.plain.n_transformer import PlainCoupler
from bench.trial import Missing, Unchecked, original
from bench.workloads.model import Model
from slotfuse.models.n_transformer import NTCfg, NTransformerCoupler, NTransformersModel, PFLosses
from slotfuse.models.small_transformer import SmallTransformer, SmallTransformerConfig


def make_coupler(B, T=None, noise_eps=0.0, **config):
    coupler = NTransformerCoupler(NTCfg(noise_eps=noise_eps, **config))
    with torch.no_grad():
        state = coupler.initial_state(B)
    leading = (B,) if T is None else (B, T)
    hidden, logits = (
        torch.randn(*leading, width) for width in (coupler.cfg.d, coupler.cfg.vocab_size)
    )
    return coupler, {"state": state, "hidden": hidden, "logits": logits}


def make_training(B, T, d=512, n_layers=4, vocab_size=256, noise_eps=0.0, **config):
    lm = SmallTransformer(
        SmallTransformerConfig(vocab_size, d_model=d, n_layers=n_layers, d_ff=3 * d)
    )
    cfg = NTCfg(d=d, vocab_size=vocab_size, noise_eps=noise_eps, **config)
    tokens, targets = torch.randint(cfg.vocab_size, (2, B, T))
    model = NTransformersModel(lm, NTransformerCoupler(cfg), PFLosses())
    return model, {"tokens": tokens, "targets": targets}


def twin(ours):
    module = original("n_transformer")
    return module.NTransformerCoupler(module.NTCfg(**asdict(ours.cfg)))


def no_twin(ours):
    raise Missing("the original raises when it computes its loss")


def step(coupler, state, hidden, logits):
    state, logits, logs = coupler.step(state, hidden, logits)
    return state["F"], logits, Unchecked((state, logs))


def sequence(coupler, state, hidden, logits):
    state, logits, *_ = coupler(state, hidden, logits)
    return state["F"], logits


def original_sequence(coupler, state, hidden, logits):
    gated = []
    for h, z in zip(hidden.unbind(1), logits.unbind(1), strict=True):
        state, z, _ = coupler.step(state, h, z)
        gated.append(z)
    return state["F"], torch.stack(gated, 1)


WORKLOADS = [
    Model("N-Transformer step", make_coupler, step, twin, plain=PlainCoupler, autocast=False),
    Model(
        "N-Transformer sequence",
        make_coupler,
        sequence,
        twin,
        original_sequence,
        plain=PlainCoupler,
        autocast=False,
        cannot_compile="not run: it would unroll T steps",
    ),
    Model(
        "N-Transformer training",
        make_training,
        lambda model, tokens, targets: model(tokens, targets=targets),
        no_twin,
    ),
]
