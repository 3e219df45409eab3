"""The methods that `patch` gives the modules of transformers' Llama, Mistral, Qwen2 and Qwen3.

Each class here is put in front of one of transformers', so ``super().forward`` is the original. It
takes every call that the fused code does not cover. This file does not import transformers
until one of its models runs.
"""

import inspect
import sys
from functools import wraps
from types import ModuleType
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slotfuse.nn.feed_forward import gated_down
from slotfuse.nn.fusion import is_plain, is_plain_inside
from slotfuse.nn.padding import IGNORE_INDEX
from slotfuse.ops.cross_entropy import linear_cross_entropy
from slotfuse.ops.norm import add_rms_norm, rms_norm
from slotfuse.ops.rope import rms_norm_rope, rope
from slotfuse.patching.classes import Patched


class LlamaRMSNorm(nn.Module):
    weight: Tensor
    variance_epsilon: float

    def forward(self, hidden_states: Tensor) -> Tensor:
        if not (is_plain_inside(self, LlamaRMSNorm) and self.fits(hidden_states)):
            return super().forward(hidden_states)
        dtype = torch.promote_types(hidden_states.dtype, self.weight.dtype)
        return rms_norm(hidden_states, self.weight, self.variance_epsilon, out_dtype=dtype)

    def fits(self, x: Tensor) -> bool:
        """Whether the op takes `x`. The original would also broadcast its weight."""
        return _are_local(x) and self.weight.shape == x.shape[-1:]


class MLP(nn.Module):
    gate_proj: nn.Module
    up_proj: nn.Module
    down_proj: nn.Module
    act_fn: nn.Module

    def forward(self, x: Tensor) -> Tensor:
        if not is_plain_silu(self.act_fn):
            return super().forward(x)
        gate, up = self.gate_proj(x), self.up_proj(x)
        if not _are_local(gate, up):
            return self.down_proj(F.silu(gate) * up)
        return gated_down(gate, up, self.down_proj)


class _StandIn(nn.Module):
    """The base of the classes whose originals take other arguments in each release."""

    argument_names: ClassVar[tuple[str, ...]]
    """Those of the original's `forward`, in order and without ``self``."""
    source: ClassVar[ModuleType]
    """The file that defines it."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        if Patched in cls.__bases__:
            original: Any = cls.__bases__[-1]
            ours, signature = cls.forward, inspect.signature(original.forward)

            @wraps(ours)
            def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
                return ours(self, *args, **kwargs)

            # Trainer and generate choose what to pass by the signature.
            forward.__signature__ = signature  # type: ignore[attr-defined]
            cls.forward = forward  # type: ignore[method-assign]
            cls.argument_names = tuple(signature.parameters)[1:]
            cls.source = sys.modules[original.forward.__module__]
        super().__init_subclass__(**kwargs)  # in which transformers adds its checkpointing

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """All the arguments of a call as keywords. One that is given twice raises."""
        return dict(**dict(zip(self.argument_names[: len(args)], args, strict=True)), **kwargs)


class LlamaAttention(_StandIn):
    q_proj: nn.Module
    k_proj: nn.Module
    v_proj: nn.Module
    o_proj: nn.Module
    config: Any
    head_dim: int

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        options = self.by_name(args, kwargs)
        x, mask = options.pop("hidden_states"), options.pop("attention_mask")
        cos, sin = options.pop("position_embeddings")
        usual = x.dim() == 3 and cos.shape[1:] == (x.shape[1], self.head_dim)
        if not (usual and _are_local(x, cos, sin)) or cos.requires_grad or sin.requires_grad:
            return super().forward(*args, **kwargs)

        projections = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (project(x).unflatten(-1, (-1, self.head_dim)) for project in projections)
        q, k, v = (part.transpose(1, 2) for part in (*self.rotate(q, k, cos, sin), v))
        k, v = self.through_cache(k, v, cos, sin, options)

        dropout = self.attention_dropout if self.training else 0.0
        attended, weights = self.attention_function()(
            self, q, k, v, mask, dropout=dropout, scaling=self.scaling, **self.window(), **options
        )
        return self.o_proj(attended.flatten(2).contiguous()), weights

    def rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        tables, positions = _as_tables(cos, sin)
        return rope(q, k, *tables, positions=positions)

    def window(self) -> dict[str, int | None]:
        """What the attention function is told of a sliding window."""
        return {}

    def through_cache(
        self, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, options: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        """All the keys and values so far. The cache's arguments are taken out of `options`."""
        former_name = options.pop("past_key_values", options.pop("past_key_value", None))
        cache = options.pop("cache", former_name)
        # Each of the known releases updates its cache in one of three ways.
        extras: dict[str, Any] = {}
        if "cache" in self.argument_names:
            extras["kwargs"] = options
        elif "cache_position" in self.argument_names:
            position = options.pop("cache_position", None)
            extras["cache_kwargs"] = {"sin": sin, "cos": cos, "cache_position": position}
        return (k, v) if cache is None else cache.update(k, v, self.layer_idx, **extras)

    def attention_function(self) -> Any:
        """The one that the model was set to use, such as SDPA or FlashAttention."""
        source, name = self.source, self.config._attn_implementation
        if name in (None, "eager") and "eager" not in source.ALL_ATTENTION_FUNCTIONS:
            return source.eager_attention_forward
        return source.ALL_ATTENTION_FUNCTIONS[name]


class MistralAttention(LlamaAttention):
    def window(self) -> dict[str, int | None]:
        return {"sliding_window": getattr(self.config, "sliding_window", None)}


class Qwen2Attention(LlamaAttention):
    sliding_window: int | None

    def window(self) -> dict[str, int | None]:
        return {"sliding_window": self.sliding_window}


class Qwen3Attention(Qwen2Attention):
    q_norm: LlamaRMSNorm
    k_norm: LlamaRMSNorm

    def rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        q_norm, k_norm = self.q_norm, self.k_norm
        fusable = _can_fuse(q_norm, q) and _can_fuse(k_norm, k)
        if not (fusable and q_norm.variance_epsilon == k_norm.variance_epsilon):
            return super().rotate(q_norm(q), k_norm(k), cos, sin)
        tables, positions = _as_tables(cos, sin)
        eps = q_norm.variance_epsilon
        return rms_norm_rope(
            q, k, q_norm.weight, k_norm.weight, *tables, positions=positions, eps=eps
        )


class DecoderLayer(_StandIn):
    self_attn: nn.Module
    mlp: nn.Module
    input_layernorm: nn.Module
    post_attention_layernorm: LlamaRMSNorm

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        options: dict[str, Any] = {"attention_mask": None, **self.by_name(args, kwargs)}
        x, norm = options.pop("hidden_states"), self.post_attention_layernorm
        # An attention of the user's may need the defaults that the original fills in.
        if not (_can_fuse(norm, x) and isinstance(self.self_attn, LlamaAttention)):
            return super().forward(*args, **kwargs)
        attended, _ = self.self_attn(hidden_states=self.input_layernorm(x), **options)
        total_dtype = torch.promote_types(x.dtype, attended.dtype)
        normed, x = add_rms_norm(
            attended,
            x,
            norm.weight,
            norm.variance_epsilon,
            out_dtype=torch.promote_types(total_dtype, norm.weight.dtype),
        )
        return x + self.mlp(normed)


class CausalLM(_StandIn):
    model: nn.Module
    lm_head: nn.Linear
    config: Any

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        options = self.by_name(args, kwargs)
        labels, kept = options.pop("labels", None), options.pop("logits_to_keep", 0)
        return_dict = options.pop("return_dict", None)
        # Evaluation and tuples hand the logits on, so that nothing would be saved.
        if not (
            labels is not None
            and self.training
            and (self.config.return_dict if return_dict is None else return_dict)
            and isinstance(kept, int)
            and kept == 0
            and is_plain(self.lm_head)
            and has_usual_loss(self)
        ):
            return super().forward(*args, **kwargs)
        from slotfuse.patching.deferred_logits import DeferredLogits, OutputWithDeferredLogits

        outputs = dict(self.model(**options, return_dict=True).items())
        hidden = outputs.pop("last_hidden_state")
        loss = _next_token_loss(hidden, self.lm_head, labels, options)
        logits: Any = DeferredLogits(hidden, self.lm_head)
        return OutputWithDeferredLogits(loss, logits, **outputs)


def is_silu(activation: nn.Module) -> bool:
    kind = type(activation)
    from_transformers = kind.__module__ == "transformers.activations"
    return kind is nn.SiLU or (from_transformers and kind.__name__ == "SiLUActivation")


def is_plain_silu(activation: nn.Module) -> bool:
    return is_silu(activation) and is_plain(activation, type(activation))


def has_usual_loss(model: Any) -> bool:
    from transformers.loss.loss_utils import ForCausalLMLoss

    return model.loss_function is ForCausalLMLoss


def _next_token_loss(
    hidden: Tensor, head: nn.Linear, labels: Tensor, options: dict[str, Any]
) -> Tensor:
    """transformers' loss of a causal language model, with the `options` that it takes."""
    ignored, count = options.get("ignore_index", IGNORE_INDEX), options.get("num_items_in_batch")
    targets = options.get("shift_labels")
    if targets is None:
        targets = F.pad(labels[..., 1:], (0, 1), value=ignored)
    loss = linear_cross_entropy(
        hidden,
        head.weight,
        targets.reshape(hidden.shape[:-1]).to(hidden.device),
        bias=head.bias,
        ignore_index=ignored,
        reduction="mean" if count is None else "sum",
    )
    if count is None:
        return loss
    return loss / (count.to(loss.device) if isinstance(count, Tensor) else count)


def _as_tables(cos: Tensor, sin: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor | None]:
    """`rope`'s tables and positions, from transformers' ``[1 or B, T, D]`` with equal halves."""
    batch, length, width = cos.shape
    tables = cos.flatten(0, 1)[:, : width // 2], sin.flatten(0, 1)[:, : width // 2]
    if batch == 1:
        return tables, None
    return tables, torch.arange(batch * length, device=cos.device).view(batch, length)


def _can_fuse(norm: LlamaRMSNorm, x: Tensor) -> bool:
    return is_plain(norm, LlamaRMSNorm) and norm.fits(x)


def _are_local(*tensors: Tensor) -> bool:
    """False for the tensors of tensor parallelism, which the ops do not take."""
    return not any(hasattr(x, "device_mesh") for x in tensors)
