"""Conveyer's weights, and the methods that its author gave it."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slotfuse.models.conveyer.attention import KeysValues, Placement, swap_layout
from slotfuse.models.conveyer.config import ConveyerConfig, check_config
from slotfuse.models.conveyer.layers import NORM_EPS, ConveyerAttention, ConveyerBlock
from slotfuse.models.conveyer.prepared_block import prepare_blocks, prepare_for_one_pass
from slotfuse.models.conveyer.rotary import RotaryEmbedding
from slotfuse.models.conveyer.state import BeltState, BeltStepOutput, PendingShift, PrefixKVCache
from slotfuse.models.conveyer.tick import PreparedModel
from slotfuse.nn.autocast_cache import AutocastCache
from slotfuse.nn.fusion import is_plain, own_weight, runs_as
from slotfuse.nn.loading import Loadable
from slotfuse.nn.norm import RMSNorm
from slotfuse.nn.pre_norm import Stream
from slotfuse.nn.projections import PackedLinear, Projection, fuse, uncopied
from slotfuse.ops.arguments import INTEGERS, Arguments
from slotfuse.ops.belt import belt_shift
from slotfuse.precision import product_dtype, wide_dtype
from slotfuse.reuse import reused

INIT_STD = 0.02
_FRONT_PRIOR = 6.0
_PLANNING_PRIORS = (-0.3, -1.5)  # from the first planning slot to the tail
# The loss and generation skip these for speed, unless one of them is replaced.
_SKIPPED_METHODS = (
    "init_prefix_cache",
    "prefill_prefix",
    "forward_causal_and_cache",
    "append_committed_token",
    "spawn_raw_dough",
    "init_empty_belt",
    "forward_belt",
    "shift_belt_left",
    "_build_belt_mask",
)


class ConveyerNetwork(Loadable):
    """`ConveyerDiffusionLM` without its loss and generation, which are built on this class."""

    ties: ClassVar = {"lm_head.weight": "tok_emb.weight"}
    table_names = ("tau_schedule", "alpha_schedule", "target_offsets", "shift_prior")
    # A captured step would not call these again.
    fused_methods = ("compose_dough_inputs",)

    tau_schedule: Tensor  # [S], each slot's temperature
    alpha_schedule: Tensor  # the share of its thought in its input
    target_offsets: Tensor  # how far ahead of the tick its token lies
    shift_prior: Tensor  # what is added to its logit of shifting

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
        self.tie()
        self.reset_tables(torch.empty(0))
        self.reset_parameters()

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

    def make_tables(self) -> tuple[Tensor, ...]:
        """What each slot is given by its place alone."""
        cfg, front = self.cfg, self.front_slots
        stride = max(1, cfg.plan_horizon_stride) if cfg.use_elastic_planning else 1
        slot = torch.arange(cfg.belt_size, device="cpu")
        distance = slot.float() / max(cfg.belt_size - 1, 1)
        temperatures = cfg.tau_min + (cfg.tau_max - cfg.tau_min) * distance**cfg.tau_gamma
        offsets = slot + (stride - 1) * (slot - front).clamp_min(0)
        priors = torch.linspace(*_PLANNING_PRIORS, cfg.belt_size - front, device="cpu")
        return temperatures, distance, offsets, F.pad(priors, (front, 0), value=_FRONT_PRIOR)

    def num_parameters(self, trainable_only: bool = True) -> int:
        """The number of parameters, the tied head counted once."""
        return sum(p.numel() for p in self.parameters() if p.requires_grad or not trainable_only)

    def get_slot_target_offsets(self, active_slots: int | None = None) -> Tensor:
        """How far ahead of the tick each slot's token lies."""
        self.move_tables(own_weight(self, "m_init").device)
        return self.target_offsets[: _slot_count(self, active_slots)]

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
        if kv_cache is None:
            kv_cache = self.init_prefix_cache(batch, device)
        if length == 0:
            return kv_cache
        prepared, prefixes = prepare(self, packed=False), _prefixes(kv_cache)
        if prefixes is None:
            return _cache(causal_pass(self, prepared, prefix_tokens)[1], length)

        known = kv_cache.seq_len
        cos, sin = self.rope.get_cos_sin(torch.arange(known, known + length, device=device))
        at = Placement(cos, sin, _causal_mask(length, known, device) if length > 1 else None)
        _, own = prepared.encode(embed_committed(self, prefix_tokens), at, prefixes)
        joined = [prefix.followed_by(new) for prefix, new in zip(prefixes, own, strict=True)]
        return _cache(joined, known + length)

    def forward_causal_and_cache(
        self, seq_tokens: Tensor, prefix_len: int
    ) -> tuple[Tensor, PrefixKVCache]:
        """Next-token logits ``[B, T, V]``, and the cache of the first `prefix_len` tokens."""
        check = Arguments("forward_causal_and_cache")
        check.tensor("seq_tokens", seq_tokens, "B T", dtypes=INTEGERS)
        check_range("prefix_len", prefix_len, 0, check["T"])
        prepared = prepare(self, packed=False)
        stream, keys_values = causal_pass(self, prepared, seq_tokens)
        return self.lm_head(prepared.hidden(stream)), _cache(keys_values, prefix_len)

    def append_committed_token(self, token_ids: Tensor, kv_cache: PrefixKVCache) -> PrefixKVCache:
        """`prefill_prefix` for one token of each row, ``[B]`` or ``[B, 1]``."""
        column = token_ids[:, None] if token_ids.dim() == 1 else token_ids
        return self.prefill_prefix(column, kv_cache=kv_cache)

    def spawn_raw_dough(
        self, batch_size: int, num_slots: int, device: torch.device, deterministic: bool = False
    ) -> tuple[Tensor, Tensor]:
        """New slots on the model's device: the mean embedding and `m_init`, each with noise."""
        # The backward pass of `mean` would fill a tensor of the embedding's size.
        embedding = own_weight(self.tok_emb)
        mean = embedding.sum(0, dtype=wide_dtype(embedding)) / embedding.shape[0]
        e = mean.to(embedding.dtype).expand(batch_size, num_slots, -1)
        return add_spawn_noise(self.cfg, e, own_weight(self, "m_init").expand_as(e), deterministic)

    def init_empty_belt(
        self, batch_size: int, tick: int, device: torch.device, deterministic: bool = False
    ) -> BeltState:
        """A belt of new slots, the first of which stands at position `tick`."""
        e, m = self.spawn_raw_dough(batch_size, self.belt_size, device, deterministic)
        return BeltState(e, m, tick)

    def compose_dough_inputs(self, belt: BeltState, active_slots: int | None = None) -> Tensor:
        """The blocks' input for the first `active_slots` slots, by default all."""
        slots = _slot_count(self, active_slots)
        e, m = belt.e_soft, belt.m_thought
        if e.dim() != 3 or e.shape != m.shape or e.shape[1] < slots or e.shape[2] != self.d_model:
            raise ValueError(
                f"ConveyerDiffusionLM: the belt's channels must be [B, {slots} or more, "
                f"{self.d_model}], got {list(e.shape)} and {list(m.shape)}"
            )
        self.move_tables(e.device)
        if slots == self.belt_size and is_plain(self.slot_emb, nn.Embedding):
            x = self.slot_emb.weight
        else:
            x = self.slot_emb(torch.arange(slots, device=e.device))
        x = x + e[:, :slots]
        if self.cfg.use_thought_highway:
            x = torch.addcmul(x, self.alpha_schedule[:slots, None].to(x.dtype), m[:, :slots])
        return self.dough_norm(x)

    def forward_belt(
        self,
        belt: BeltState,
        kv_cache: PrefixKVCache | None = None,
        active_slots: int | None = None,
    ) -> BeltStepOutput:
        """Refine the first `active_slots` slots, by default all, behind the cached prefix."""
        slots = _slot_count(self, active_slots)
        x = self.compose_dough_inputs(belt, active_slots=slots)
        cos, sin = self.rope.get_cos_sin(belt.tick + self.get_slot_target_offsets(slots))
        mask = self._build_belt_mask(slots, 0 if kv_cache is None else kv_cache.seq_len, x.device)
        thought, at = belt.m_thought[:, :slots], Placement(cos, sin, mask, returns_keys=False)
        return prepare(self, packed=False).tick(x, thought, at, _prefixes(kv_cache)).out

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
        check_clamp("shift_belt_left", clamp_tokens, clamp_mask)
        batch, _, vocab_size = step_out.probs.shape
        tail = self.spawn_raw_dough(batch, 1, step_out.e_soft.device, deterministic_spawn)
        clamp_values = None if clamp_tokens is None else self.tok_emb(clamp_tokens)
        e, m = shift(self, step_out, tail, clamp_values=clamp_values, clamp_mask=clamp_mask)
        probs = PendingShift.of(step_out.probs, 1 / vocab_size)
        logits, gates = PendingShift.of(step_out.logits, 0), PendingShift.of(step_out.gate, 1)
        return BeltState(e, m, current_tick + 1, probs, logits, gates, step_out.shift_prob)

    def _build_belt_mask(
        self, belt_len: int, prefix_len: int, device: torch.device
    ) -> Tensor | None:
        """What each slot sees of the prefix and the belt, or None if it sees everything."""
        return _causal_mask(belt_len, prefix_len, device) if self.cfg.causal_belt_only else None


def prepare(model: ConveyerNetwork, *, packed: bool) -> PreparedModel:
    """Make `model` ready to tick. `packed` copies its weights together, which pays over many."""
    recomputes = model.training and model.cfg.grad_checkpointing

    def projection(*layers: nn.Linear) -> Projection:
        fused = fuse(*layers) if packed else uncopied(*layers)
        return fused.reused(recomputes) if isinstance(fused, PackedLinear) else fused

    embedding = own_weight(model.tok_emb)
    model.move_tables(embedding.device)
    if packed:
        blocks = prepare_blocks(list(model.blocks), recomputes)
    else:
        cache = AutocastCache.of(embedding)
        blocks = [prepare_for_one_pass(block, cache, recomputes) for block in model.blocks]
    return PreparedModel(
        blocks=blocks,
        final_norm=model.final_norm,
        lm_head=projection(model.lm_head),
        slot_heads=projection(model.thought_cand, model.thought_gate, model.shift_head),
        expand_head=projection(model.expand_head),
        embedding=reused(embedding.to(product_dtype(embedding)), recomputes)
        if packed
        else embedding,
        temperatures=model.tau_schedule,
        shift_prior=model.shift_prior.to(embedding.dtype),
        moving_slots=moving_slots(model),
        has_thoughts=model.cfg.use_thought_highway,
        recomputes_blocks=recomputes,
    )


def has_replaced_methods(model: ConveyerNetwork) -> bool:
    """Whether the loss and generation have to go through the public methods."""
    methods = all(runs_as(model, ConveyerNetwork, name) for name in _SKIPPED_METHODS)
    return not (methods and all(_attends_as_ours(block) for block in model.blocks))


def _attends_as_ours(block: nn.Module) -> bool:
    """Whether `block`, or the block that it wraps, is sure to follow a mask.

    The loss and generation give a block more keys than its tokens may see, and hide the rest.
    """
    parts: Any = block.modules()
    return any(runs_as(p, ConveyerBlock) and runs_as(p.attn, ConveyerAttention) for p in parts)


def embed_committed(model: ConveyerNetwork, tokens: Tensor) -> Tensor:
    """The blocks' input for committed tokens, which count as standing in slot 0."""
    return model.dough_norm(model.tok_emb(tokens) + own_weight(model.slot_emb)[0])


def causal_pass(
    model: ConveyerNetwork, prepared: PreparedModel, tokens: Tensor
) -> tuple[Stream, list[KeysValues]]:
    """`PreparedModel.encode` for a text from its start."""
    cos, sin = model.rope.get_cos_sin(torch.arange(tokens.shape[1], device=tokens.device))
    return prepared.encode(embed_committed(model, tokens), Placement(cos, sin, causal=True), None)


def moving_slots(model: ConveyerNetwork) -> int:
    """How many slots move on at every tick: the ``front_slots`` of `belt_shift`."""
    return model.front_slots if model.cfg.use_elastic_planning else model.belt_size


def shift(
    model: ConveyerNetwork,
    out: BeltStepOutput,
    tail: Sequence[Tensor],
    **clamps: Any,
) -> tuple[Tensor, Tensor]:
    """The belt's embeddings and thoughts after a tick. `tail` is a new slot's, ``[B, 1, D]``."""
    belt = (out.e_soft, out.m_updated, out.shift_prob, out.expand_cand)
    e_tail, m_tail = (channel.squeeze(1) for channel in tail)
    return belt_shift(*belt, e_tail, m_tail, moving_slots(model), **clamps)


def add_spawn_noise(
    cfg: ConveyerConfig, e: Tensor, m: Tensor, deterministic: bool = False
) -> tuple[Tensor, Tensor]:
    """The embeddings and thoughts of new slots, as new tensors, from their means."""
    if deterministic or cfg.spawn_noise_std <= 0:
        return e.clone(), m.clone()
    # Not `randn_like`: the compiler merges calls of it that have the same input into one draw.
    e_noise, m_noise = (torch.randn(x.shape, dtype=x.dtype, device=x.device) for x in (e, m))
    return (
        e.add(e_noise, alpha=INIT_STD * cfg.spawn_noise_std),
        m.add(m_noise, alpha=INIT_STD * cfg.thought_noise_std),
    )


def check_range(name: str, value: int, least: int, most: int) -> None:
    if isinstance(value, float) or not least <= value <= most:
        raise ValueError(
            f"ConveyerDiffusionLM: {name} must be an int from {least} to {most}, got {value!r}"
        )


def check_clamp(method: str, tokens: Tensor | None, mask: Tensor | None) -> None:
    if (tokens is None) != (mask is None):
        given = "clamp_mask" if tokens is None else "clamp_tokens"
        raise ValueError(f"{method}: clamp_tokens and clamp_mask go together, got only {given}")


def _slot_count(model: ConveyerNetwork, active_slots: int | None) -> int:
    if active_slots is None:
        return model.belt_size
    check_range("active_slots", active_slots, 1, model.belt_size)
    return active_slots


def _prefixes(cache: PrefixKVCache | None) -> list[KeysValues] | None:
    if cache is None or cache.seq_len == 0:
        return None
    return [swap_layout(k, v) for k, v in zip(cache.k_cache, cache.v_cache, strict=True)]


def _cache(layers: list[KeysValues], length: int) -> PrefixKVCache:
    """The first `length` tokens, holding on to nothing larger of which they were a view."""
    pairs = [swap_layout(k[:, :length].contiguous(), v[:, :length].contiguous()) for k, v in layers]
    return PrefixKVCache([k for k, _ in pairs], [v for _, v in pairs], length)


def _causal_mask(length: int, known: int, device: torch.device) -> Tensor:
    keys = torch.arange(known + length, device=device)
    return (keys <= keys[known:, None])[None, None]
