"""Modules over the ops."""

from slotfuse.nn.belt import BeltShift
from slotfuse.nn.norm import AddRMSNorm, RMSNorm
from slotfuse.nn.rotary import RMSNormRotary, RotaryEmbedding

__all__ = ["AddRMSNorm", "BeltShift", "RMSNorm", "RMSNormRotary", "RotaryEmbedding"]
