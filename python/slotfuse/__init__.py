"""Fused GPU training kernels for PyTorch, and three research models rebuilt on them."""

from slotfuse import fla, models, nn
from slotfuse.backend import use_backend
from slotfuse.ops.belt import belt_shift
from slotfuse.ops.connectivity import algebraic_connectivity
from slotfuse.ops.cross_entropy import linear_cross_entropy
from slotfuse.ops.edge_metrics import synchrony, total_variation
from slotfuse.ops.field import evolve_field
from slotfuse.ops.gated_slot_attention import gated_slot_attention
from slotfuse.ops.gates import slot_gates
from slotfuse.ops.graph import Graph
from slotfuse.ops.knn import knn, knn_graph
from slotfuse.ops.laplacian import laplacian_apply, normalized_laplacian
from slotfuse.ops.norm import add_rms_norm, rms_norm
from slotfuse.ops.rope import rms_norm_rope, rope
from slotfuse.ops.scan import gated_scan
from slotfuse.ops.slot_attention import slot_attention
from slotfuse.ops.swiglu import packed_swiglu, swiglu
from slotfuse.patching import patch, unpatch

__version__ = "0.1.0"

__all__ = [
    "Graph",
    "add_rms_norm",
    "algebraic_connectivity",
    "belt_shift",
    "evolve_field",
    "fla",
    "gated_scan",
    "gated_slot_attention",
    "knn",
    "knn_graph",
    "laplacian_apply",
    "linear_cross_entropy",
    "models",
    "nn",
    "normalized_laplacian",
    "packed_swiglu",
    "patch",
    "rms_norm",
    "rms_norm_rope",
    "rope",
    "slot_attention",
    "slot_gates",
    "swiglu",
    "synchrony",
    "total_variation",
    "unpatch",
    "use_backend",
]
