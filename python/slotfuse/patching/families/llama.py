"""Llama in transformers, and the models that are built as it is: Mistral, Qwen2 and Qwen3."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from slotfuse.nn.fusion import is_plain
from slotfuse.patching import llama
from slotfuse.patching.kind import Kind, activations, inputs_for

_ATTENTIONS = {
    "Llama": llama.LlamaAttention,
    "Mistral": llama.MistralAttention,
    "Qwen2": llama.Qwen2Attention,
    "Qwen3": llama.Qwen3Attention,
}


def _other_activation(mlp: Any) -> Iterator[str]:
    if not llama.is_silu(mlp.act_fn):
        yield "its activation is not SiLU"


def _other_loss(model: Any) -> Iterator[str]:
    """A fingerprint does not reach the loss function, so that is tried on a few numbers."""
    logits = torch.arange(12.0, device="cpu").cos().view(1, 4, 3)
    labels = torch.tensor([[0, 2, -100, 1]], device="cpu")
    total = F.cross_entropy(logits[0, :-1], labels[0, 1:], reduction="sum")
    try:
        agrees = llama.has_usual_loss(model) and all(
            torch.allclose(model.loss_function(logits, labels, 3, count), total / (count or 2))
            for count in (None, 5)
        )
    except Exception:  # another library's replacement may need a GPU
        agrees = False
    if not agrees:
        yield "its loss_function is not the usual cross-entropy"


def _unfused(kind: type[nn.Module], *names: str) -> Callable[[Any], list[str]]:
    return lambda module: [name for name in names if not is_plain(getattr(module, name), kind)]


def _kinds(name: str, attention: Any) -> tuple[Kind, ...]:
    norms = ("q_norm", "k_norm") if name == "Qwen3" else ()
    kind = partial(Kind, library="transformers")
    return (
        kind(
            llama.LlamaRMSNorm,
            original=f"{name}RMSNorm",
            parts="weight",
            settings="variance_epsilon",
            cost="it takes many launches",
            probe=lambda norm: {"forward": (activations(2, 5, len(norm.weight)),)},
        ),
        kind(
            llama.MLP,
            original=f"{name}MLP",
            parts="gate_proj up_proj down_proj act_fn",
            cost="its activation is not fused",
            probe=lambda mlp: {"forward": (inputs_for(mlp.gate_proj, 2, 5),)},
            misfits=_other_activation,
            unfused=lambda mlp: [] if llama.is_plain_silu(mlp.act_fn) else ["act_fn"],
        ),
        # What these three do with a cache, a mask or a loss option is more than a probe can meet.
        kind(
            attention,
            original=f"{name}Attention",
            parts=" ".join(["q_proj k_proj v_proj o_proj", *norms]),
            settings="config layer_idx head_dim scaling attention_dropout",
            cost="queries and keys are rotated in many launches",
            probe=None,
            unfused=_unfused(llama.LlamaRMSNorm, *norms),
        ),
        kind(
            llama.DecoderLayer,
            original=f"{name}DecoderLayer",
            parts="self_attn mlp input_layernorm post_attention_layernorm",
            cost="its residual sum is not fused into its norm",
            probe=None,
            unfused=_unfused(llama.LlamaRMSNorm, "post_attention_layernorm"),
        ),
        kind(
            llama.CausalLM,
            original=f"{name}ForCausalLM",
            parts="model lm_head",
            settings="config",
            cost="its loss keeps all the logits",
            probe=None,
            misfits=_other_loss,
            unfused=_unfused(nn.Linear, "lm_head"),
        ),
    )


KINDS = tuple(kind for name, ours in _ATTENTIONS.items() for kind in _kinds(name, ours))
