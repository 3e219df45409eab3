"""CDM's weights, and the pass through its blocks that training and generation share."""

from typing import ClassVar

from torch import Tensor, nn

from slotfuse.models.cdm.attention import RoPE, without_none
from slotfuse.models.cdm.block import CDMBlockV2
from slotfuse.models.cdm.config import CDMConfigV2
from slotfuse.models.cdm.memory import INIT_STD, CompetitiveDockingMemory
from slotfuse.nn.loading import Loadable
from slotfuse.nn.norm import RMSNorm


class CDMNetwork(Loadable):
    """An embedding, the blocks, a norm, and a head that shares the embedding's weight."""

    ties: ClassVar = {"head.weight": "embed.weight"}

    def __init__(self, cfg: CDMConfigV2) -> None:
        super().__init__()
        self.cfg = cfg
        self.embed = nn.Embedding(cfg.vocab_size, cfg.d_model)
        self.blocks = nn.ModuleList(CDMBlockV2(cfg) for _ in range(cfg.n_layers))
        self.norm = RMSNorm(cfg.d_model)
        self.head = nn.Linear(cfg.d_model, cfg.vocab_size, bias=False)
        self.tie()
        self._init_weights()

    def reset_parameters(self) -> None:
        """Initialise everything afresh, as a model built on the meta device needs."""
        for module in self.modules():
            if isinstance(module, (CompetitiveDockingMemory, RoPE, nn.RMSNorm)):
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
    ) -> tuple[Tensor, list[Tensor]]:
        """The last block's output, and every block's gates."""
        x, gates = self.embed(idx), []
        for block in self.blocks:
            x, layer_gates = block(x, **without_none(cu_seqlens=cu_seqlens))
            gates.append(layer_gates)
        return x, gates

    def param_count(self) -> int:
        """The number of parameters, the tied head counted once."""
        return sum(parameter.numel() for parameter in self.parameters())
