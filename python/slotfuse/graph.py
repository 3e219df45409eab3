"""The name under which files pickled by 0.1.0 look for `Graph`."""

from slotfuse.ops.graph import Graph

__all__ = ["Graph"]
