"""The N-Transformer (Prometheus and Syams Ideris): a field on a graph, coupled to a causal LM."""

from slotfuse.models.n_transformer.config import NTCfg, PFConfig
from slotfuse.models.n_transformer.coupler import CoupledSequence, NTransformerCoupler
from slotfuse.models.n_transformer.field import PFAdapterOut, PFFieldCore, PFIntrinsicMetricEngine
from slotfuse.models.n_transformer.geometry import (
    batched_geodesic_sq,
    build_adjacency,
    knn_indices,
    normalized_graph_laplacian,
    pairwise_cosine,
    safe_eigvalsh,
    sym_spd_from_cholesky,
)
from slotfuse.models.n_transformer.heads import (
    LogitGate,
    NTIController,
    PFIntegrationMeter,
    PFIntrospection,
)
from slotfuse.models.n_transformer.language_models import DummyDecoderOnlyLM, HuggingFaceLM
from slotfuse.models.n_transformer.light_cone import LCAParams, LCAWrapper
from slotfuse.models.n_transformer.losses import PFLosses
from slotfuse.models.n_transformer.model import NTransformersModel

__all__ = [
    "CoupledSequence",
    "DummyDecoderOnlyLM",
    "HuggingFaceLM",
    "LCAParams",
    "LCAWrapper",
    "LogitGate",
    "NTCfg",
    "NTIController",
    "NTransformerCoupler",
    "NTransformersModel",
    "PFAdapterOut",
    "PFConfig",
    "PFFieldCore",
    "PFIntegrationMeter",
    "PFIntrinsicMetricEngine",
    "PFIntrospection",
    "PFLosses",
    "batched_geodesic_sq",
    "build_adjacency",
    "knn_indices",
    "normalized_graph_laplacian",
    "pairwise_cosine",
    "safe_eigvalsh",
    "sym_spd_from_cholesky",
]
