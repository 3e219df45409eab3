"""CDM: one block, training, and generation. Dropout is off, so that results can be compared."""

from dataclasses import asdict
from functools import partial

import torch
import torch.nn.functional as F

from bench.plain import cdm as plain_cdm
from bench.plain import cdm_generation
from bench.rows import PRODUCTS, WITHOUT_ONEDNN
from bench.trial import original
from bench.workloads.model import ALL, EAGER, Model, with_weights_of
from slotfuse.models.cdm import (
    CDMBlockV2,
    CDMConfigV2,
    CDMConfigV3,
    CDMLanguageModelV2,
    CDMLanguageModelV3,
)

theirs = partial(original, "cdm_model_v2")
VERSIONS = {2: (CDMLanguageModelV2, CDMConfigV2), 3: (CDMLanguageModelV3, CDMConfigV3)}
UNROLLS = "not run: it would unroll the scan's T steps in every layer"


def make_block(B, T, **config):
    cfg = CDMConfigV2(dropout=0.0, **config)
    block = CDMBlockV2(cfg)
    block.cfg = cfg  # for its twin
    return block, {"x": torch.randn(B, T, cfg.d_model, requires_grad=True)}


def make_training(B, T, dropout=0.0, version=2, **config):
    model_class, config_class = VERSIONS[version]
    model = model_class(config_class(dropout=dropout, **config))
    tokens, targets = torch.randint(model.cfg.vocab_size, (2, B, T))
    return model, {"tokens": tokens, "targets": targets}


def make_generation(new, **sizes):
    model, inputs = make_training(**sizes)
    return model, {"prompt": inputs["tokens"], "new": new}


def twin(kind, ours):
    return getattr(theirs(), kind)(theirs().CDMConfigV2(**asdict(ours.cfg)))


def plain(kind, ours):
    return with_weights_of(ours, getattr(plain_cdm, kind)(ours.cfg))


def original_loss(model, tokens, targets):
    logits, aux_loss = model(tokens)
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten()) + aux_loss


def generate(model, prompt, new):
    tokens = model.generate_fast(prompt, new, top_k=1)[:, prompt.shape[1] :]
    return tokens[:, :1], tokens


def plain_generate(model, prompt, new):
    tokens = cdm_generation.generate(model, prompt, new)
    return tokens[:, :1], tokens


WORKLOADS = [
    Model(
        "CDM block",
        make_block,
        lambda block, x: block(x),
        partial(twin, "CDMBlockV2"),
        plain=partial(plain, "CDMBlockV2"),
        contenders=(*ALL, WITHOUT_ONEDNN, PRODUCTS),
        cannot_compile=UNROLLS,
    ),
    Model(
        "CDM training",
        make_training,
        lambda model, tokens, targets: model(tokens, targets=targets),
        partial(twin, "CDMLanguageModelV2"),
        original_loss,
        plain=partial(plain, "CDMLanguageModelV2"),
        cannot_compile=UNROLLS,
    ),
    Model(
        "CDM generation",
        make_generation,
        generate,
        partial(twin, "CDMLanguageModelV2"),
        # The original drops the prompt's last write, so only its first token can be checked.
        lambda model, **inputs: generate(model, **inputs)[0],
        plain=partial(plain, "CDMLanguageModelV2"),
        call_plain=plain_generate,
        contenders=EAGER,
        autocast=False,
    ),
]
