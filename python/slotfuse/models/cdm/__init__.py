"""The Competitive Docking Memory language model (DuoNeural), on the fused ops."""

from slotfuse.models.cdm.attention import CausalSelfAttention, RoPE
from slotfuse.models.cdm.block import CDMBlockV2, CDMBlockV3
from slotfuse.models.cdm.config import CDMConfigV2, CDMConfigV3
from slotfuse.models.cdm.feed_forward import FFN
from slotfuse.models.cdm.losses import load_balancing_loss, marginal_entropy_loss
from slotfuse.models.cdm.memory import (
    CompetitiveDockingMemory,
    CompetitiveDockingMemoryV3,
    SlotCrossAttention,
)
from slotfuse.models.cdm.model import CDMLanguageModelV2, CDMLanguageModelV3

__all__ = [
    "FFN",
    "CDMBlockV2",
    "CDMBlockV3",
    "CDMConfigV2",
    "CDMConfigV3",
    "CDMLanguageModelV2",
    "CDMLanguageModelV3",
    "CausalSelfAttention",
    "CompetitiveDockingMemory",
    "CompetitiveDockingMemoryV3",
    "RoPE",
    "SlotCrossAttention",
    "load_balancing_loss",
    "marginal_entropy_loss",
]
