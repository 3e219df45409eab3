"""CDM's feed-forward layer."""

from typing import ClassVar

from torch import Tensor, nn

from slotfuse.models.cdm.config import CDMConfigV2
from slotfuse.nn.feed_forward import GatedFeedForward
from slotfuse.nn.projections import fuse


class FFN(nn.Module):
    """The gated feed-forward layer, with dropout."""

    fused_parts: ClassVar = dict.fromkeys(["gate", "up", "down"], nn.Linear)

    def __init__(self, cfg: CDMConfigV2) -> None:
        super().__init__()
        self.gate = nn.Linear(cfg.d_model, cfg.d_ff, bias=False)
        self.up = nn.Linear(cfg.d_model, cfg.d_ff, bias=False)
        self.down = nn.Linear(cfg.d_ff, cfg.d_model, bias=False)
        self.dropout = nn.Dropout(cfg.dropout)

    def forward(self, x: Tensor) -> Tensor:
        return self.dropout(GatedFeedForward(fuse(self.gate, self.up), fuse(self.down))(x))
