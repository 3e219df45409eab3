"""A training step of a transformers model: as it comes, with our patch, and with Liger's."""

from importlib import import_module
from importlib.util import find_spec
from unittest.mock import patch

import torch

import slotfuse
from bench.trial import Missing, peer
from bench.workloads.model import Model

QWEN3_SMALLEST = {  # the 0.6B model
    "vocab_size": 151_936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
}


def make(B, T, **sizes):
    if find_spec("transformers") is None:
        raise Missing("transformers is not installed")
    from transformers import Qwen3Config, Qwen3ForCausalLM

    config = Qwen3Config(**QWEN3_SMALLEST | sizes, tie_word_embeddings=True, use_cache=False)
    return Qwen3ForCausalLM(config), {"tokens": torch.randint(config.vocab_size, (B, T))}


def loss(model, tokens):
    return model(input_ids=tokens, labels=tokens).loss


def with_liger(model):
    """Liger also edits transformers' own module, which the other contenders must not see."""
    liger, source = peer("liger_kernel.transformers"), import_module(type(model).__module__)
    with patch.dict(vars(source)):
        liger.apply_liger_kernel_to_qwen3(model=model)
        edited = dict(vars(source))

    def call(model, tokens):
        with patch.dict(vars(source), edited):
            return loss(model, tokens)

    return model, call


class PatchedModel(Model):
    """`make` gives the original, and slotfuse's model is that one, patched."""

    def variant(self, contender, model):
        if contender == "Liger":
            return with_liger(model)
        if contender != "original" and (report := slotfuse.patch(model)).left_alone:
            raise Missing(next(iter(report.left_alone.values())))
        return model, loss


WORKLOADS = [
    PatchedModel("Qwen3 training", make, loss, None, contenders=("slotfuse", "original", "Liger"))
]
