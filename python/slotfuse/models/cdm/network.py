"""CDM's weights, and the pass through its blocks that training and generation share."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from slotfuse.models.cdm.attention import RoPE, without_none
from slotfuse.models.cdm.block import CDMBlock
from slotfuse.models.cdm.config import CDMConfigV2
from slotfuse.models.cdm.memory import INIT_STD, Routing, SlotMemory
from slotfuse.models.cdm.prepared import can_skip_slots, prepare
from slotfuse.nn.fusion import is_plain
from slotfuse.nn.loading import Loadable
from slotfuse.nn.norm import RMSNorm
from slotfuse.nn.pre_norm import Stream
from slotfuse.torch_internals import is_compiled

# Blocks that are prepared together get their gradients together, so DistributedDataParallel cannot
# send any of them early. This limits such a group to about 32M weights.
_SQUARED_WIDTHS_AT_ONCE = 2**21


class CDMNetwork(Loadable):
    """An embedding, the blocks, a norm, and a head that shares the embedding's weight."""

    ties: ClassVar = {"head.weight": "embed.weight"}
    block_class: ClassVar[type[CDMBlock]]

    def __init__(self, cfg: CDMConfigV2) -> None:
        super().__init__()
        self.cfg = cfg
        self.embed = nn.Embedding(cfg.vocab_size, cfg.d_model)
        self.blocks = nn.ModuleList(self.block_class(cfg) for _ in range(cfg.n_layers))
        self.norm = RMSNorm(cfg.d_model)
        self.head = nn.Linear(cfg.d_model, cfg.vocab_size, bias=False)
        self.tie()
        self._init_weights()

    def reset_parameters(self) -> None:
        """Initialise everything afresh, as a model built on the meta device needs."""
        for module in self.modules():
            if isinstance(module, (SlotMemory, RoPE, nn.RMSNorm)):
                module.reset_parameters()
        self._init_weights()

    def _init_weights(self) -> None:
        # Every bias becomes 0, also the -2 of `eta`: that is how the authors' model was trained.
        for module in self.modules():
            if isinstance(module, (nn.Embedding, nn.Linear)):
                nn.init.normal_(module.weight, std=INIT_STD)
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)

    def run_blocks(
        self, idx: Tensor, cu_seqlens: Tensor | None = None
    ) -> tuple[Stream, list[Routing]]:
        """The last block's output, and how every block routed the tokens."""
        stream, routings = Stream(self.embed(idx)), []
        sequences = idx.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
        at_once = max(_SQUARED_WIDTHS_AT_ONCE // stream.residual.shape[-1] ** 2, 1)
        blocks = list(self.blocks)
        for start in range(0, len(blocks), at_once):
            group = blocks[start : start + at_once]
            prepared = prepare(group, sequences) if _need_no_call(group) else []
            for layer in prepared:
                stream, routing = layer.forward(stream, cu_seqlens)
                routings.append(routing)
            for block in group[len(prepared) :]:
                x, *routed = block(stream.total(), **without_none(cu_seqlens=cu_seqlens))
                stream = Stream(x)
                routings.append(Routing(*routed))
        return stream, routings

    def param_count(self) -> int:
        """The number of parameters, the tied head counted once."""
        return sum(parameter.numel() for parameter in self.parameters())


def _need_no_call(blocks: Sequence[Any]) -> bool:
    """Whether calling each block would only prepare it and run it."""
    return all(
        is_plain(block, CDMBlock) and not is_compiled(block) and can_skip_slots(block)
        for block in blocks
    )
