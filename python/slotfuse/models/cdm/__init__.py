"""The Competitive Docking Memory language model (DuoNeural), on the fused ops."""

from slotfuse.models.cdm.attention import CausalSelfAttention, RoPE
from slotfuse.models.cdm.block import FFN, CDMBlockV2
from slotfuse.models.cdm.config import CDMConfigV2
from slotfuse.models.cdm.memory import (
    CompetitiveDockingMemory,
    SlotCrossAttention,
    marginal_entropy_loss,
)
from slotfuse.models.cdm.model import CDMLanguageModelV2

__all__ = [
    "FFN",
    "CDMBlockV2",
    "CDMConfigV2",
    "CDMLanguageModelV2",
    "CausalSelfAttention",
    "CompetitiveDockingMemory",
    "RoPE",
    "SlotCrossAttention",
    "marginal_entropy_loss",
]
