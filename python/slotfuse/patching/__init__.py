"""Speeding up the authors' own model objects in place."""

from slotfuse.patching.patch import patch, unpatch
from slotfuse.patching.report import PatchReport

__all__ = ["PatchReport", "patch", "unpatch"]
