"""Modules over the ops."""

from slotfuse.nn.belt import BeltShift
from slotfuse.nn.norm import AddRMSNorm, RMSNorm
from slotfuse.nn.rotary import RMSNormRotary, RotaryEmbedding
from slotfuse.nn.terms import LossTerms

__all__ = ["AddRMSNorm", "BeltShift", "LossTerms", "RMSNorm", "RMSNormRotary", "RotaryEmbedding"]
