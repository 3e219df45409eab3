"""The Conveyer language model."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from slotfuse.models.checkpoint import Checkpoint
from slotfuse.models.conveyer.config import ConveyerConfig, RolloutSettings, check_config
from slotfuse.models.conveyer.generation import LEAD_IN, BeltDecoder, fix_tokens
from slotfuse.models.conveyer.layers import (
    NORM_EPS,
    ConveyerBlock,
    Placement,
    heads_first,
    unfused,
)
from slotfuse.models.conveyer.network import INIT_STD, Network, moving_slots, spawn
from slotfuse.models.conveyer.prefix import KeysValues, Prefix
from slotfuse.models.conveyer.rollout import draw, rollout_loss
from slotfuse.models.conveyer.rotary import RotaryEmbedding
from slotfuse.models.conveyer.schedules import slot_schedules
from slotfuse.models.conveyer.state import BeltState, BeltStepOutput, PendingShift, PrefixKVCache
from slotfuse.models.decoding import Generation, Sampler, can_capture, seeded
from slotfuse.nn.loading import Loadable
from slotfuse.nn.norm import RMSNorm
from slotfuse.ops.arguments import INTEGERS, Arguments
from slotfuse.ops.belt import belt_shift


class ConveyerDiffusionLM(Loadable):
    """A transformer that refines a belt of S draft tokens and commits the first at every tick.

    A tick is `forward_belt`, then `append_committed_token` and `shift_belt_left`. `forward` with
    targets and `generate` run many ticks faster than those can.
    """

    fused_methods = ("compose_dough_inputs",)

    tau_schedule: Tensor
    alpha_schedule: Tensor
    target_offsets: Tensor
    shift_prior: Tensor

    def __init__(self, cfg: ConveyerConfig) -> None:
        super().__init__()
        check_config(cfg)
        self.cfg = cfg
        self.belt_size = cfg.belt_size
        self.front_slots = min(cfg.front_conveyer_slots, cfg.belt_size)
        self.d_model = width = cfg.d_model
        self.vocab_size = cfg.vocab_size

        self.tok_emb = nn.Embedding(cfg.vocab_size, width)
        self.lm_head = nn.Linear(width, cfg.vocab_size, bias=False)
        self.lm_head.weight = self.tok_emb.weight
        self.slot_emb = nn.Embedding(cfg.belt_size, width)
        self.m_init = nn.Parameter(torch.empty(width))
        self.dough_norm = RMSNorm(width, NORM_EPS)
        self.rope = RotaryEmbedding(width // cfg.n_heads, cfg.max_seq_len, cfg.rope_theta)
        self.blocks = nn.ModuleList(ConveyerBlock(cfg) for _ in range(cfg.n_layers))
        self.final_norm = RMSNorm(width, NORM_EPS)
        self.thought_cand = nn.Linear(width, width, bias=False)
        self.thought_gate = nn.Linear(width, width)
        self.shift_head = nn.Linear(width, 1)
        self.expand_head = nn.Linear(2 * width, width, bias=False)
        self._build_schedules()
        self.reset_parameters()

    @classmethod
    def from_checkpoint(cls, path: str | os.PathLike[str]) -> "ConveyerDiffusionLM":
        """The model in a checkpoint of its author's or of `slotfuse train`, on the CPU."""
        return Checkpoint(path, "conveyer").model(cls, ConveyerConfig)

    def reset_parameters(self) -> None:
        """Initialise everything afresh, as a model built on the meta device needs."""
        for weight in (self.tok_emb.weight, self.slot_emb.weight, self.m_init):
            nn.init.normal_(weight, std=INIT_STD)
        for module in self.modules():
            if isinstance(module, nn.Linear) and module is not self.lm_head:
                nn.init.normal_(module.weight, std=INIT_STD)
            elif isinstance(module, nn.RMSNorm):
                module.reset_parameters()
        nn.init.constant_(self.thought_gate.bias, self.cfg.gate_bias_init)
        nn.init.zeros_(self.shift_head.weight)
        nn.init.zeros_(self.shift_head.bias)

    def forward(
        self,
        tokens: Tensor,
        targets: Tensor | None = None,
        *,
        rollout: RolloutSettings | None = None,
        start_tick: Tensor | int | None = None,
        prompt_lengths: Tensor | None = None,
    ) -> Tensor:
        """The training loss, or without `targets` the next-token logits ``[B, T, V]``.

        Args:
            tokens: ``[B, T]``.
            targets: ``[B, T]``, the token that follows each, or -100 for none.
            rollout: the number of ticks and the weights of the loss's terms.
            start_tick: the first tick, from 1 to T. Drawn at random by default.
            prompt_lengths: ``[B]``, how many tokens of each row the belt is given rather than
                scored on. Drawn at random by default.
        """
        check = Arguments("ConveyerDiffusionLM")
        check.tensor("tokens", tokens, "B T", dtypes=INTEGERS)
        check.optional("targets", targets, "B T", dtypes=INTEGERS)
        check.optional("prompt_lengths", prompt_lengths, "B", dtypes=INTEGERS)
        check.at_least(1, "T")
        if targets is None:
            return self.forward_causal_and_cache(tokens, 0)[0]
        if isinstance(start_tick, Tensor):
            check.tensor("start_tick", start_tick, "", dtypes=INTEGERS)
        elif start_tick is not None:
            _check_range("start_tick", start_tick, 1, check["T"])
        settings = RolloutSettings() if rollout is None else rollout
        draws = draw(self, tokens, settings, start_tick, prompt_lengths)
        return rollout_loss(self, tokens, targets, settings, draws)

    @torch.no_grad()
    def generate(
        self,
        idx: Tensor,
        max_new: int,
        temperature: float = 1.0,
        top_k: int | None = 50,
        *,
        prompt_lengths: Tensor | Sequence[int] | None = None,
        end_token: int | None = None,
        seed: int | None = None,
        clamp_tokens: Tensor | None = None,
        clamp_mask: Tensor | None = None,
        deterministic_spawn: bool | None = None,
    ) -> Tensor:
        """Continue each prompt of `idx`, ``[B, T]``, giving ``[B, T + max_new]``. Dropout is off.

        `slotfuse.models.decoding` describes the arguments that all models take. The others:

        Args:
            clamp_tokens, clamp_mask: ``[B, max_new]`` or ``[max_new]``. Where the mask is true the
                new token is the given one, and the belt sees it coming, so that it fills the gaps.
            deterministic_spawn: whether new slots get no noise. By default, only when greedy.
        """
        _check_clamp("generate", clamp_tokens, clamp_mask)
        generation = Generation(
            idx,
            max_new,
            Sampler(temperature, top_k),
            vocab_size=self.vocab_size,
            prompt_lengths=prompt_lengths,
            end_token=end_token,
            lead_in=LEAD_IN,
        )
        if clamp_tokens is not None and clamp_mask is not None:
            fix_tokens(generation, max_new, clamp_tokens, clamp_mask, self.vocab_size)
        if generation.steps_left == 0:
            return generation.tokens
        if deterministic_spawn is None:
            deterministic_spawn = temperature == 0 or top_k == 1
        with _in_eval_mode(self), seeded(seed, idx.device):
            step = BeltDecoder(self, generation, deterministic_spawn)
            generation.run(step, capture=can_capture(self))
        # A row that ended early never reached its later clamped tokens.
        unreached = torch.arange(idx.shape[1] + max_new, device=idx.device) > generation.position
        return generation.tokens.masked_fill(unreached, end_token or 0)

    def num_parameters(self, trainable_only: bool = True) -> int:
        """The number of parameters, the tied head counted once."""
        counted = [p for p in self.parameters() if p.requires_grad or not trainable_only]
        return sum(parameter.numel() for parameter in counted)

    def get_slot_target_offsets(self, active_slots: int | None = None) -> Tensor:
        """How far ahead of the tick each slot's token lies."""
        return self.target_offsets[: self._slot_count(active_slots)]

    def init_prefix_cache(
        self, batch_size: int, device: torch.device, dtype: torch.dtype | None = None
    ) -> PrefixKVCache:
        """A cache of no tokens."""
        heads, dtype = self.cfg.n_heads, dtype or self.tok_emb.weight.dtype
        sizes = (self.cfg.n_layers, batch_size, heads, self.d_model // heads)
        return PrefixKVCache.empty(*sizes, device, dtype)

    def prefill_prefix(
        self, prefix_tokens: Tensor, kv_cache: PrefixKVCache | None = None
    ) -> PrefixKVCache:
        """A new cache: `kv_cache` followed by `prefix_tokens`, ``[B, T]``."""
        Arguments("prefill_prefix").tensor("prefix_tokens", prefix_tokens, "B T", dtypes=INTEGERS)
        (batch, length), device = prefix_tokens.shape, prefix_tokens.device
        if length == 0:
            return kv_cache or self.init_prefix_cache(batch, device)
        network, prefixes = Network(self, unfused), _prefixes(kv_cache)
        if kv_cache is None or prefixes is None:
            return _cache(network.causal_pass(prefix_tokens)[1], length)

        known = kv_cache.seq_len
        phases = self.rope.get_cos_sin(torch.arange(known, known + length, device=device))
        at = Placement(*phases, _causal_mask(length, known, device) if length > 1 else None)
        _, own = network.trunk(network.committed(prefix_tokens), at, prefixes)
        joined = [prefix.followed_by(*pair) for prefix, pair in zip(prefixes, own, strict=True)]
        return _cache(joined, known + length)

    def forward_causal_and_cache(
        self, seq_tokens: Tensor, prefix_len: int
    ) -> tuple[Tensor, PrefixKVCache]:
        """Next-token logits ``[B, T, V]``, and the cache of the first `prefix_len` tokens."""
        check = Arguments("forward_causal_and_cache")
        check.tensor("seq_tokens", seq_tokens, "B T", dtypes=INTEGERS)
        _check_range("prefix_len", prefix_len, 0, check["T"])
        network = Network(self, unfused)
        stream, own = network.causal_pass(seq_tokens)
        return self.lm_head(network.hidden(stream)), _cache(own, prefix_len)

    def append_committed_token(self, token_ids: Tensor, kv_cache: PrefixKVCache) -> PrefixKVCache:
        """`prefill_prefix` for one token of each row, ``[B]`` or ``[B, 1]``."""
        column = token_ids[:, None] if token_ids.dim() == 1 else token_ids
        return self.prefill_prefix(column, kv_cache=kv_cache)

    def spawn_raw_dough(
        self, batch_size: int, num_slots: int, device: torch.device, deterministic: bool = False
    ) -> tuple[Tensor, Tensor]:
        """New slots on the model's device: the mean embedding and `m_init`, each with noise."""
        e = self.tok_emb.weight.mean(0).expand(batch_size, num_slots, -1)
        return spawn(self.cfg, e, self.m_init.expand_as(e), deterministic)

    def init_empty_belt(
        self, batch_size: int, tick: int, device: torch.device, deterministic: bool = False
    ) -> BeltState:
        """A belt of new slots, the first of which stands at position `tick`."""
        e, m = self.spawn_raw_dough(batch_size, self.belt_size, device, deterministic)
        return BeltState(e, m, tick)

    def compose_dough_inputs(self, belt: BeltState, active_slots: int | None = None) -> Tensor:
        """The blocks' input for the first `active_slots` slots, by default all."""
        slots = self._slot_count(active_slots)
        e, m = belt.e_soft, belt.m_thought
        if e.dim() != 3 or e.shape != m.shape or e.shape[1] < slots or e.shape[2] != self.d_model:
            raise ValueError(
                f"ConveyerDiffusionLM: the belt's channels must be [B, {slots} or more, "
                f"{self.d_model}], got {list(e.shape)} and {list(m.shape)}"
            )
        x = e[:, :slots] + self.slot_emb(torch.arange(slots, device=e.device))
        if self.cfg.use_thought_highway:
            x = torch.addcmul(x, self.alpha_schedule[:slots, None], m[:, :slots])
        return self.dough_norm(x)

    def forward_belt(
        self,
        belt: BeltState,
        kv_cache: PrefixKVCache | None = None,
        active_slots: int | None = None,
    ) -> BeltStepOutput:
        """Refine the first `active_slots` slots, by default all, behind the cached prefix."""
        network, slots = Network(self, unfused), self._slot_count(active_slots)
        x = self.compose_dough_inputs(belt, active_slots=slots)
        phases = self.rope.get_cos_sin(belt.tick + self.get_slot_target_offsets(slots))
        mask = self._build_belt_mask(slots, 0 if kv_cache is None else kv_cache.seq_len, x.device)
        hidden = network.belt_pass(x, Placement(*phases, mask), _prefixes(kv_cache))
        logits, embedding = self.lm_head(hidden), self.tok_emb.weight
        probs = network.tempered(logits).softmax(-1).to(embedding.dtype)
        motion = network.motion(hidden, belt.m_thought[:, :slots])
        return BeltStepOutput(logits, probs, probs @ embedding, *motion, logits[:, 0])

    def shift_belt_left(
        self,
        step_out: BeltStepOutput,
        current_tick: int,
        deterministic_spawn: bool = False,
        clamp_tokens: Tensor | None = None,
        clamp_mask: Tensor | None = None,
    ) -> BeltState:
        """The belt of the next tick, by `slotfuse.belt_shift`.

        Slots of the new belt where `clamp_mask`, ``[B, S]``, is true hold `clamp_tokens`.
        """
        _check_clamp("shift_belt_left", clamp_tokens, clamp_mask)
        e = step_out.e_soft
        e_spawn, m_spawn = self.spawn_raw_dough(e.shape[0], 1, e.device, deterministic_spawn)
        e, m = belt_shift(
            e,
            step_out.m_updated,
            step_out.shift_prob,
            step_out.expand_cand,
            e_spawn[:, 0],
            m_spawn[:, 0],
            moving_slots(self),
            clamp_values=None if clamp_tokens is None else self.tok_emb(clamp_tokens),
            clamp_mask=clamp_mask,
        )
        probs = PendingShift.of(step_out.probs, 1 / self.vocab_size)
        logits, gates = PendingShift.of(step_out.logits, 0), PendingShift.of(step_out.gate, 1)
        return BeltState(e, m, current_tick + 1, probs, logits, gates, step_out.shift_prob)

    def _slot_count(self, active_slots: int | None) -> int:
        if active_slots is None:
            return self.belt_size
        _check_range("active_slots", active_slots, 1, self.belt_size)
        return active_slots

    def _build_belt_mask(
        self, belt_len: int, prefix_len: int, device: torch.device
    ) -> Tensor | None:
        """What each slot sees of the prefix and the belt, or None if it sees everything."""
        return _causal_mask(belt_len, prefix_len, device) if self.cfg.causal_belt_only else None

    def _build_schedules(self) -> None:
        like = self.m_init
        for name, schedule in slot_schedules(self.cfg).items():
            dtype = like.dtype if schedule.is_floating_point() else None
            self.register_buffer(name, schedule.to(like.device, dtype), persistent=False)

    # No state dict has the schedules, so a model that leaves the meta device makes them again.
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        was_meta = self.tau_schedule.is_meta
        super()._apply(fn, recurse)
        if was_meta:
            self._build_schedules()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        if self.tau_schedule.is_meta:
            self._build_schedules()


def _prefixes(cache: PrefixKVCache | None) -> list[Prefix] | None:
    if cache is None or cache.seq_len == 0:
        return None
    return [Prefix(*heads_first(pair)) for pair in zip(cache.k_cache, cache.v_cache, strict=True)]


def _cache(layers: list[KeysValues], length: int) -> PrefixKVCache:
    """The first `length` tokens, holding on to nothing larger of which they were a view."""
    pairs = [
        heads_first((k[:, :length].contiguous(), v[:, :length].contiguous())) for k, v in layers
    ]
    return PrefixKVCache([k for k, _ in pairs], [v for _, v in pairs], length)


def _causal_mask(length: int, known: int, device: torch.device) -> Tensor:
    keys = torch.arange(known + length, device=device)
    return (keys <= keys[known:, None])[None, None]


def _check_range(name: str, value: int, least: int, most: int) -> None:
    if isinstance(value, float) or not least <= value <= most:
        raise ValueError(
            f"ConveyerDiffusionLM: {name} must be an int from {least} to {most}, got {value!r}"
        )


def _check_clamp(method: str, tokens: Tensor | None, mask: Tensor | None) -> None:
    if (tokens is None) != (mask is None):
        given = "clamp_mask" if tokens is None else "clamp_tokens"
        raise ValueError(f"{method}: clamp_tokens and clamp_mask go together, got only {given}")


@contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
