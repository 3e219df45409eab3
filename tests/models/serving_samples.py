"""Tiny float64 models whose greedy text depends on its whole context."""

import torch
from small_models import small_cdm, small_conveyer, small_n_transformer

from slotfuse.models import HuggingFaceLM

VOCABULARY = 11  # which each of them has at least


def cdm(source=None):
    model = small_cdm(source, max_len=24)
    model.head.weight = torch.nn.Parameter(torch.randn_like(model.head.weight))
    return model.double().eval()


def conveyer():
    model = small_conveyer(max_seq_len=30)
    for block in model.blocks:
        block.attn.qkv.weight.data *= 3
    return model.double().eval()


def n_transformer(lm=None):
    """Its first field is fixed, so that calls can be compared without a seed."""
    model = small_n_transformer()
    model.lm = lm or model.lm
    coupler, first = model.double().coupler, model.coupler.initial_state(1)
    coupler.initial_state = lambda batch, device: {
        name: x.detach().to(device).expand(batch, -1, -1) for name, x in first.items()
    }
    return model.eval()


def around(family, **config):
    """An N-Transformer around a model of transformers."""
    import transformers

    sizes = small_n_transformer.sizes
    config = transformers.AutoConfig.for_model(
        family, vocab_size=sizes["vocab_size"], hidden_size=sizes["d"], num_hidden_layers=1,
        num_attention_heads=2, num_key_value_heads=2, intermediate_size=8, initializer_range=0.5,
        bos_token_id=0, eos_token_id=0, **config,
    )  # fmt: skip
    model = transformers.AutoModelForCausalLM.from_config(config)
    return n_transformer(HuggingFaceLM(model))


MODELS = {"cdm": cdm, "conveyer": conveyer, "n-transformer": lambda: around("gpt2")}


def tokens(*shape, device="cpu"):
    return torch.randint(VOCABULARY, shape).to(device)


def logits_of(model, idx, max_new, **options):
    """``[max_new, B, V]``, the logits of a greedy call."""
    seen = []
    model.generate(idx, max_new, 0, logits_processor=lambda _, x: seen.append(x) or x, **options)
    return torch.stack(seen)
