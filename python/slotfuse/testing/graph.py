"""The cases of the graph ops."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import slotfuse
from slotfuse import Graph
from slotfuse.precision import wide_dtype
from slotfuse.testing.case import Case, Inputs, exact_in_every_dtype, randn


def nearest(features: Tensor, k: int, metric: str = "cosine", mask: Tensor | None = None) -> Tensor:
    """int64 [B, J, k] by sorting each node's scores. Its own index fills any ranks left."""
    indices = torch.empty(*features.shape[:2], k, dtype=torch.int64)
    for b, nodes in enumerate(features):
        unit = nodes / nodes.norm(dim=-1, keepdim=True).clamp_min(1e-8)
        real = [True] * len(nodes) if mask is None else mask[b].tolist()
        for i in range(len(nodes)):
            terms = unit[i] * unit if metric == "cosine" else -(nodes[i] - nodes).square()
            scores = terms.sum(-1).nan_to_num(-torch.inf, neginf=-torch.inf).tolist()
            others = [j for j in range(len(nodes)) if j != i and real[i] and real[j]]
            ranked = sorted(others, key=lambda j: -scores[j])
            indices[b, i] = torch.tensor((ranked + [i] * k)[:k])
    return indices


def undirected(edges: Tensor) -> Tensor:
    return (edges | edges.mT) & ~torch.eye(edges.shape[-1], dtype=torch.bool, device=edges.device)


def joined(indices: Tensor) -> Tensor:
    B, J, _ = indices.shape
    edges = torch.zeros(B, J, J, dtype=torch.bool)
    return undirected(edges.scatter(-1, indices.to(edges.device), True))


def laplacian(adjacency: Tensor) -> Tensor:
    scale = torch.diag_embed((adjacency.sum(-1) + 1e-8) ** -0.5)
    return torch.eye(adjacency.shape[-1], dtype=torch.float64) - scale @ adjacency @ scale


def second_eigenvalue(edges: Tensor) -> Tensor:
    """Or 0 where a node is isolated, which the Laplacian's row of the identity would hide."""
    adjacency = undirected(edges).cpu()
    lambda2 = torch.linalg.eigvalsh(laplacian(adjacency.double()))[:, 1]
    return lambda2 * adjacency.any(-1).all(-1)


def mean_over_edges(value: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def definition(edges: Tensor, x: Tensor) -> Tensor:
        means = x.sum((1, 2)) * 0
        for b, adjacency in enumerate(undirected(edges)):
            i, j = adjacency.nonzero(as_tuple=True)
            means[b] += value(x[b, i], x[b, j]).sum() / max(len(i), 1)
        return means

    return definition


def distance(a: Tensor, b: Tensor) -> Tensor:
    squared = (a - b).square().sum(-1)
    return squared[squared != 0].sqrt()


def cosine(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1) / a.norm(dim=-1).clamp_min(1e-8) / b.norm(dim=-1).clamp_min(1e-8)


def on_graph(op: Callable[..., Any]) -> Callable[..., Any]:
    def call(edges: Tensor, **others: Tensor) -> Any:
        return op(Graph.from_dense(edges), **others)

    return call


def dense_forms(graph: Graph, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor, Tensor]:
    return graph.adjacency(dtype), graph.laplacian(dtype), graph.degrees.long()


def dense_definitions(edges: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    adjacency = undirected(edges)
    return adjacency.double(), laplacian(adjacency.double()), adjacency.sum(-1)


def cloud_forms(features: Tensor, k: int, mask: Tensor) -> tuple[Tensor, ...]:
    graph = slotfuse.knn_graph(features, k, metric="euclidean", mask=mask)
    return slotfuse.knn(features, k, metric="euclidean", mask=mask), *dense_forms(
        graph, wide_dtype(features)
    )


def cloud_definitions(features: Tensor, k: int, mask: Tensor) -> tuple[Tensor, ...]:
    indices = nearest(features, k, "euclidean", mask)
    adjacency, laplacians, degrees = dense_definitions(joined(indices))
    return indices, adjacency, laplacians * mask[..., None], degrees


def make_features(B: int = 2, J: int = 37, F: int = 5, k: int = 4, ties: bool = False) -> Inputs:
    """Unless `ties` are allowed, the ranking is the same in float32 as in float64."""
    features = randn(B, J, F)
    while not ties and (unsure := near_ties(features, k)).any():
        features[unsure] = randn(int(unsure.sum()), F)
    return {"features": features, "k": k}


def make_points(B: int = 2, J: int = 37, F: int = 5, k: int = 4) -> Inputs:
    """Padded clouds on a lattice, where every dtype has the same distances and ties."""
    return {
        "features": exact_in_every_dtype(randn(B, J, F)),
        "k": k,
        "mask": torch.rand(B, J) < 0.8,
    }


def near_ties(features: Tensor, k: int, margin: float = 5e-7) -> Tensor:
    """The nodes that have two neighbours within `margin`, however the features are rounded."""
    unsure = torch.zeros(features.shape[:2], dtype=torch.bool)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        unit = torch.nn.functional.normalize(features.to(dtype).double(), dim=-1)
        best = (unit @ unit.mT).topk(min(k + 2, features.shape[1])).values
        unsure |= (best.diff() > -margin).any(-1)
    return unsure


def make_edges(B: int = 2, J: int = 37, degree: int = 6) -> Inputs:
    return {"edges": torch.rand(B, J, J) < degree / (2 * J)}


def make_field(B: int = 2, J: int = 37, F: int = 5, degree: int = 6) -> Inputs:
    # The offset keeps the mean cosine, on whose scale its error is judged, away from zero.
    return make_edges(B, J, degree) | {"x": randn(B, J, F) + 1}


def make_weights(B: int = 2, J: int = 37) -> Inputs:
    return {"adjacency": randn(B, J, J).relu() + 0.05}


def graph_case(
    name: str,
    op: Callable[..., Any],
    definition: Callable[..., Any],
    make: Callable[..., Inputs],
    *inputs: str,
    **settings: Any,
) -> Case:
    return Case(
        name=name,
        op=op,
        definition=definition,
        make=make,
        activations=tuple(name for name in inputs if name not in ("edges", "mask")),
        batched=inputs,
        toolkit="extension",
        **settings,
    )


NEIGHBOURS: dict[str, Any] = {
    "constants": ("features",),
    "tiny": {"J": 6, "F": 3, "k": 2},
    "awkward": (
        {"J": 2, "k": 1},
        {"J": 33, "F": 72, "k": 32},
        {"B": 1, "J": 65, "F": 100, "k": 33},
        {"B": 1, "J": 257, "F": 24, "k": 16},
    ),
    "tiles": ({"J": 256, "F": 16, "k": 16}, {"J": 520, "F": 256, "k": 33}),
}
FIELD: dict[str, Any] = {
    "tiny": {"J": 6, "F": 3, "degree": 4},
    "awkward": ({"J": 1}, {"J": 2, "degree": 4}, {"J": 9, "F": 129}, {"J": 65, "F": 24}, {"F": 0}),
    "tiles": ({"J": 256, "F": 16, "degree": 24}, {"J": 1100, "F": 256}),
}

KNN = graph_case("knn", slotfuse.knn, nearest, make_features, "features", **NEIGHBOURS)
KNN_GRAPH = graph_case(
    "knn_graph",
    lambda features, k: dense_forms(slotfuse.knn_graph(features, k), wide_dtype(features)),
    lambda features, k: dense_definitions(joined(nearest(features, k))),
    make_features,
    "features",
    **NEIGHBOURS,
)
PADDED_CLOUDS = graph_case(
    "knn_euclidean_padded",
    cloud_forms,
    cloud_definitions,
    make_points,
    "features",
    "mask",
    **NEIGHBOURS,
)
FROM_DENSE = graph_case(
    "graph_from_dense",
    on_graph(dense_forms),
    dense_definitions,
    make_edges,
    "edges",
    tiny={"J": 6},
    awkward=({"J": 1}, {"J": 32, "degree": 64}, {"J": 65}),
    tiles=({"J": 256, "degree": 24},),
)
NORMALIZED_LAPLACIAN = graph_case(
    "normalized_laplacian",
    slotfuse.normalized_laplacian,
    laplacian,
    make_weights,
    "adjacency",
    tiny={"J": 3},
    awkward=({"J": 2}, {"J": 32}, {"J": 65}),
    tiles=({"J": 256}, {"J": 1100}),
)
LAPLACIAN_APPLY = graph_case(
    "laplacian_apply",
    on_graph(slotfuse.laplacian_apply),
    lambda edges, x: laplacian(undirected(edges).double()) @ x,
    make_field,
    "edges",
    "x",
    **FIELD,
)
TOTAL_VARIATION = graph_case(
    "total_variation",
    on_graph(slotfuse.total_variation),
    mean_over_edges(distance),
    make_field,
    "edges",
    "x",
    **FIELD,
)
SYNCHRONY = graph_case(
    "synchrony",
    on_graph(slotfuse.synchrony),
    mean_over_edges(cosine),
    make_field,
    "edges",
    "x",
    **FIELD,
)
CONNECTIVITY = graph_case(
    "algebraic_connectivity",
    on_graph(slotfuse.algebraic_connectivity),
    second_eigenvalue,
    lambda degree=12, **sizes: make_edges(degree=degree, **sizes),  # enough to connect them
    "edges",
    tiny={"J": 6, "degree": 8},
    awkward=({"J": 2}, {"J": 3, "degree": 3}, {"J": 65}, {"degree": 2}),
    tiles=({"J": 256, "degree": 24}, {"J": 256, "degree": 200}, {"J": 500}, {"J": 1100}),
    scales=lambda inputs, expected: {"output 0": torch.full_like(expected["output 0"], 0.1)},
)
CASES = [
    KNN,
    KNN_GRAPH,
    PADDED_CLOUDS,
    FROM_DENSE,
    NORMALIZED_LAPLACIAN,
    LAPLACIAN_APPLY,
    TOTAL_VARIATION,
    SYNCHRONY,
    CONNECTIVITY,
]
