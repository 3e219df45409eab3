"""Conveyer (sumit-1/diffusion-conveyer-llm): a belt of draft tokens behind a causal prefix."""

from slotfuse.models.conveyer.config import ConveyerConfig, RolloutSettings
from slotfuse.models.conveyer.layers import ConveyerAttention, ConveyerBlock, SwiGLUFFN
from slotfuse.models.conveyer.model import ConveyerDiffusionLM
from slotfuse.models.conveyer.rotary import RotaryEmbedding, apply_rope
from slotfuse.models.conveyer.state import BeltState, BeltStepOutput, PrefixKVCache

__all__ = [
    "BeltState",
    "BeltStepOutput",
    "ConveyerAttention",
    "ConveyerBlock",
    "ConveyerConfig",
    "ConveyerDiffusionLM",
    "PrefixKVCache",
    "RolloutSettings",
    "RotaryEmbedding",
    "SwiGLUFFN",
    "apply_rope",
]
