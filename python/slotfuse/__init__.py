"""Fused GPU training kernels for PyTorch."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_EXPORTS = {
    "backend": "use_backend",
    "ops.gates": "slot_gates",
    "ops.scan": "gated_scan",
    "ops.slot_attention": "slot_attention",
    "ops.gated_slot_attention": "gated_slot_attention",
    "ops.norm": "rms_norm add_rms_norm",
    "ops.rope": "rope rms_norm_rope",
    "ops.belt": "belt_shift",
    "graph": "Graph",
    "ops.knn": "knn knn_graph",
    "ops.laplacian": "normalized_laplacian laplacian_apply",
    "ops.edge_metrics": "total_variation synchrony",
    "ops.connectivity": "algebraic_connectivity",
    "patching": "patch unpatch",
}


def __getattr__(name: str) -> Any:
    for module, names in _EXPORTS.items():
        if name in names.split():
            globals()[name] = getattr(import_module(f"slotfuse.{module}"), name)
            return globals()[name]
    raise AttributeError(name)
