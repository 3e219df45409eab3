"""The parts of a tick, bound to a model's weights. Its methods, loss and generation share them."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from slotfuse.models.conveyer.config import ConveyerConfig
from slotfuse.models.conveyer.layers import Bind, Layer, Placement, bind_block, may_draw
from slotfuse.models.conveyer.normed import Stream, enter
from slotfuse.models.conveyer.prefix import KeysValues, Prefix
from slotfuse.precision import wide_dtype

if TYPE_CHECKING:
    from slotfuse.models.conveyer.model import ConveyerDiffusionLM

INIT_STD = 0.02


class Motion(NamedTuple):
    """The fields of `BeltStepOutput` that do not involve the vocabulary."""

    cand_thought: Tensor
    gate: Tensor
    m_updated: Tensor
    shift_prob: Tensor
    expand_cand: Tensor


class Network:
    """Valid until the model's weights, its mode or the autocast state change."""

    def __init__(self, model: "ConveyerDiffusionLM", bind: Bind) -> None:
        self.model = model
        self.layers = [bind_block(block, bind) for block in model.blocks]
        self.lm_head = bind(model.lm_head)
        self.slot_heads = bind(model.thought_cand, model.thought_gate, model.shift_head)
        self.expand_head = bind(model.expand_head)

    def committed(self, tokens: Tensor) -> Tensor:
        """The blocks' input for committed tokens, which count as standing in slot 0."""
        model = self.model
        return model.dough_norm(model.tok_emb(tokens) + model.slot_emb.weight[0])

    def trunk(
        self, x: Tensor, at: Placement, prefixes: Sequence[Prefix] | None = None
    ) -> tuple[Stream, list[KeysValues]]:
        """The stream after the last block, and each block's keys and values for `x`."""
        stream: Stream = (x,)
        own = []
        for index, layer in enumerate(self.layers):
            stream, pair = layer(stream, at, None if prefixes is None else prefixes[index])
            own.append(pair)
        return stream, own

    def hidden(self, stream: Stream) -> Tensor:
        return enter(self.model.final_norm, stream)[0].value

    def causal_pass(self, tokens: Tensor) -> tuple[Stream, list[KeysValues]]:
        """`trunk` over a sequence from its start."""
        phases = self.model.rope.get_cos_sin(torch.arange(tokens.shape[1], device=tokens.device))
        return self.trunk(self.committed(tokens), Placement(*phases, causal=True))

    def belt_pass(self, x: Tensor, at: Placement, prefixes: Sequence[Prefix] | None) -> Tensor:
        """The hidden states of the belt, under ``cfg.grad_checkpointing`` if that is set."""
        model = self.model
        if not (model.training and model.cfg.grad_checkpointing and torch.is_grad_enabled()):
            return self.hidden(self.trunk(x, at, prefixes)[0])
        stream: Stream = (x,)
        for index, (layer, block) in enumerate(zip(self.layers, model.blocks, strict=True)):
            run = _without_keys(layer, at, None if prefixes is None else prefixes[index])
            # Saving the generator's state is not possible while a CUDA graph is being captured.
            replay = torch.compiler.is_compiling() or may_draw(block)
            stream = checkpoint(run, *stream, use_reentrant=False, preserve_rng_state=replay)
        return self.hidden(stream)

    def tempered(self, logits: Tensor) -> Tensor:
        """``[B, S, V]`` over each slot's temperature, in float32 or wider."""
        return logits / self.model.tau_schedule[: logits.shape[1], None].to(wide_dtype(logits))

    def motion(self, hidden: Tensor, thought: Tensor) -> Motion:
        """How the belt's thoughts change and its slots move, from ``[B, S, D]``."""
        model, slots = self.model, hidden.shape[1]
        candidate, gate, urge = self.slot_heads(hidden)
        gate = gate.sigmoid()
        if model.cfg.use_thought_highway:
            thought = torch.addcmul(candidate, gate, thought - candidate)
        else:
            thought = torch.zeros_like(thought)

        front, prior = moving_slots(model), model.shift_prior[:slots]
        if slots <= front:
            return Motion(candidate, gate, thought, prior.new_ones(hidden.shape[:2]), hidden[:, -1])
        shift_prob = F.pad((urge[:, front:, 0] + prior[front:]).sigmoid(), (front, 0), value=1.0)
        expand = self.expand_head(hidden[:, front - 1 : front + 1].flatten(1))[0]
        return Motion(candidate, gate, thought, shift_prob, expand)


def moving_slots(model: "ConveyerDiffusionLM") -> int:
    """How many slots move on at every tick: the ``front_slots`` of `belt_shift`."""
    return model.front_slots if model.cfg.use_elastic_planning else model.belt_size


def spawn(cfg: ConveyerConfig, e: Tensor, m: Tensor, deterministic: bool) -> tuple[Tensor, Tensor]:
    """The two channels of new slots, as new tensors, from their means."""
    if deterministic or cfg.spawn_noise_std <= 0:
        return e.clone(), m.clone()
    return (
        e.add(torch.randn_like(e), alpha=INIT_STD * cfg.spawn_noise_std),
        m.add(torch.randn_like(m), alpha=INIT_STD * cfg.thought_noise_std),
    )


def _without_keys(layer: Layer, at: Placement, prefix: Prefix | None) -> Callable[..., Stream]:
    return lambda *stream: layer(stream, at, prefix)[0]
