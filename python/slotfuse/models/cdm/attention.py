"""CDM's attention over the tokens."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from slotfuse.models.cdm.config import CDMConfigV2
from slotfuse.nn.attention import attend
from slotfuse.nn.cache import KVCache
from slotfuse.nn.documents import attend_documents, check_documents, document_positions
from slotfuse.nn.fusion import is_plain
from slotfuse.nn.loading import Loadable
from slotfuse.nn.projections import fuse, uncopied
from slotfuse.nn.rotary import rotary_phases
from slotfuse.ops.rope import rope

_THETA = 10000


class LayerState(NamedTuple):
    """What one block remembers during generation, and where the tokens of this pass go."""

    cache: KVCache
    slots: Tensor  # [2, B, K, n_kv_heads, d_head], the slots' keys and values, updated in place
    positions: Tensor  # [T] for the prompts, [B, 1] for a step
    mask: Tensor | None = None  # for a step: which of the cached keys it sees
    padding: Tensor | None = None  # for the prompts: [B, T, 1], True past a row's end


class RoPE(Loadable):
    """Rotary positions. The tables, ``[1, 1, max_len, d_head / 2]``, are in the state dict."""

    table_names = ("cos", "sin")
    cos: Tensor
    sin: Tensor

    def __init__(self, d_head: int, max_len: int) -> None:
        super().__init__()
        for name in self.table_names:
            self.register_buffer(name, torch.empty(1, 1, max_len, d_head // 2))
        self.reset_parameters()

    def make_tables(self) -> tuple[Tensor, ...]:
        max_len, pairs = self.cos.shape[2:]
        return rotary_phases(torch.arange(max_len, device="cpu")[None, None], 2 * pairs, _THETA)

    def reset_parameters(self) -> None:
        """Fill the tables, from float32 angles like those in the authors' checkpoints."""
        self.reset_tables(self.cos)

    def forward(self, x: Tensor, positions: Tensor | None = None) -> Tensor:
        """Rotate `x`, ``[B, H, T, d_head]``, at `positions`, ``[T]`` or ``[B, T]``."""
        x = x.transpose(1, 2)
        return self.rotate(x, x[:, :, :0], positions)[0].transpose(1, 2)

    def forward_at(self, x: Tensor, offset: int = 0) -> Tensor:
        """Rotate `x` as the tokens from `offset` on."""
        end, max_len = offset + x.shape[2], self.cos.shape[2]
        if offset < 0 or end > max_len:
            raise ValueError(f"RoPE: positions must be in [0, {max_len}), got {offset}..{end - 1}")
        return RoPE.forward(self, x, torch.arange(offset, end, device=x.device))

    def rotate(self, q: Tensor, k: Tensor, positions: Tensor | None) -> tuple[Tensor, Tensor]:
        """Rotate queries and keys, with time before heads, in one launch."""
        return rope(q, k, self.cos[0, 0], self.sin[0, 0], positions=positions)


class GroupedHeads(nn.Module):
    """The four projections of an attention layer whose query heads share keys and values."""

    fused_parts: ClassVar = dict.fromkeys(["q_proj", "k_proj", "v_proj", "o_proj"], nn.Linear)

    def __init__(self, cfg: CDMConfigV2) -> None:
        super().__init__()
        self.n_heads, self.n_kv_heads = cfg.n_heads, cfg.n_kv_heads
        self.d_head, self.n_rep = cfg.d_model // cfg.n_heads, cfg.n_heads // cfg.n_kv_heads
        queries, keys = self.n_heads * self.d_head, self.n_kv_heads * self.d_head
        self.q_proj = nn.Linear(cfg.d_model, queries, bias=False)
        self.k_proj = nn.Linear(cfg.d_model, keys, bias=False)
        self.v_proj = nn.Linear(cfg.d_model, keys, bias=False)
        self.o_proj = nn.Linear(queries, cfg.d_model, bias=False)

    def heads(self, *projected: Tensor) -> list[Tensor]:
        """Each ``[..., heads * d_head]`` as ``[..., heads, d_head]``."""
        return [x.unflatten(-1, (x.shape[-1] // self.d_head, self.d_head)) for x in projected]


class CausalSelfAttention(GroupedHeads):
    """Causal attention over the tokens, with rotary positions and grouped heads."""

    def __init__(self, cfg: CDMConfigV2) -> None:
        super().__init__(cfg)
        self.rope = RoPE(self.d_head, cfg.max_len)

    def forward(
        self, x: Tensor, *, cu_seqlens: Tensor | None = None, state: LayerState | None = None
    ) -> Tensor:
        """``[B, T, d_model]`` to the same."""
        project = uncopied if state is not None and x.is_cpu else fuse
        q, k, v = project(self.q_proj, self.k_proj, self.v_proj)(x)
        return self.o_proj(self.mix(q, k, v, cu_seqlens, state))

    def forward_cached(
        self, x_t: Tensor, past_kv: tuple[Tensor, Tensor] | None, position: int
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """One token, ``[B, 1, d_model]``. Keys and values are ``[B, n_kv_heads, T, d_head]``."""
        projected = self.heads(self.q_proj(x_t), self.k_proj(x_t), self.v_proj(x_t))
        q, k, v = (x.transpose(1, 2) for x in projected)
        q, k = self.rope.forward_at(q, position), self.rope.forward_at(k, position)
        if past_kv is not None:
            k, v = torch.cat([past_kv[0], k], 2), torch.cat([past_kv[1], v], 2)
        out = attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        return self.o_proj(out.flatten(2)), (k, v)

    def mix(
        self, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, state: LayerState | None
    ) -> Tensor:
        """Everything between the input projections and `o_proj`."""
        q, k, v = self.heads(q, k, v)
        if cu_seqlens is not None:
            length, max_len = q.shape[1], self.rope.cos.shape[2]
            check_documents("CausalSelfAttention", cu_seqlens, length, max_len)
            q, k = self._rotate(q, k, document_positions(cu_seqlens, length))
            return attend_documents(q, k, v, cu_seqlens, max_len).flatten(2)
        q, k = self._rotate(q, k, None if state is None else state.positions)
        if state is not None:
            keys, values = state.cache.write(k, v, state.positions)
            if state.mask is not None:
                return attend(q, keys, values, mask=state.mask).flatten(2)
        return attend(q, k, v, causal=True).flatten(2)

    def _rotate(self, q: Tensor, k: Tensor, positions: Tensor | None) -> tuple[Tensor, Tensor]:
        if is_plain(self.rope, RoPE):
            return self.rope.rotate(q, k, positions)
        where = without_none(positions=positions)
        q, k = (self.rope(x.transpose(1, 2), **where).transpose(1, 2) for x in (q, k))
        return q, k


def without_none(**options: Any) -> dict[str, Any]:
    """The options that are set. Without any, a module is called just as the authors call it."""
    return {name: value for name, value in options.items() if value is not None}
