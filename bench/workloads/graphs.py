"""The graph ops. Their originals are the N-Transformer's, on a dense adjacency."""

from dataclasses import replace
from functools import partial

import torch

import slotfuse
from bench.plain import ops as plain
from bench.rows import FALLBACK
from bench.trial import original, peer
from bench.workloads import scientific
from bench.workloads.inputs import make_features, make_field, make_graph, make_weighted
from bench.workloads.op import Entry, Op, baselines, on_reference

theirs = partial(original, "n_transformer")


def graph_op(name, make, ours, others, **options):
    """These ops have kernels on a CPU too, so their fallback is a contender of its own."""
    fallback = replace(ours, function=on_reference(ours.function), uses_numpy=True)
    contenders = {FALLBACK: lambda: fallback} | others
    return Op(name, make, ours, contenders, half_precision=False, **options)


def dense(graph, **rest):
    return graph.adjacency(), *rest.values()


def cosines_of(indices, inputs):
    """Unlike the indices, these do not depend on how rounding settles a near tie."""
    unit = torch.nn.functional.normalize(inputs["features"], dim=-1)
    return (unit @ unit.mT).gather(-1, indices)


def distances_of(indices, inputs):
    points = inputs["features"]
    graphs = torch.arange(len(points), device=points.device)[:, None, None]
    return (points[graphs, indices] - points[:, :, None]).norm(dim=-1)


def scientific_neighbours(finish, **options):
    search = partial(scientific.sklearn_neighbours, finish=finish, **options)
    return {
        "scikit-learn brute": partial(search, "brute"),
        "scikit-learn kd_tree": partial(search, "kd_tree"),
        "SciPy KDTree": partial(scientific.scipy_neighbours, finish, **options),
    }


def batch_mean(values, inputs):
    """The original's metrics are one number for the whole batch."""
    return values.mean()


def original_graph_laplacian():
    module = theirs()

    def function(features, k):
        adjacency = module.build_adjacency(module.knn_indices(features, k), features.shape[1])
        return module.normalized_graph_laplacian(adjacency)

    return Entry(function)


def original_apply():
    laplacian = theirs().normalized_graph_laplacian
    return Entry(lambda adjacency, x: laplacian(adjacency) @ x, dense)


def original_variation():
    variation = theirs().PFFieldCore.total_variation
    return Entry(lambda adjacency, x: variation(None, x, adjacency), dense)


def original_synchrony():
    synchrony = theirs().PFIntegrationMeter.synchrony
    return Entry(lambda adjacency, x: synchrony(x, adjacency), dense, batch_mean)


def original_connectivity():
    eigenvalues, laplacian = theirs().safe_eigvalsh, theirs().normalized_graph_laplacian
    return Entry(lambda adjacency: eigenvalues(laplacian(adjacency))[:, 1], dense)


def cupy_connectivity():
    cupy = peer("cupy")

    def function(laplacian):
        return torch.from_dlpack(cupy.linalg.eigvalsh(cupy.from_dlpack(laplacian)))[:, 1]

    return Entry(function, lambda graph: (graph.laplacian(),), replayable=False)


WORKLOADS = [
    graph_op(
        "knn",
        make_features,
        Entry(slotfuse.knn, finish=cosines_of),
        baselines(
            Entry(plain.knn, finish=cosines_of),
            lambda: Entry(theirs().knn_indices, finish=cosines_of),
        )
        | scientific_neighbours(cosines_of, prepare=scientific.unit_clouds),
    ),
    graph_op(
        "euclidean knn",
        make_features,
        Entry(partial(slotfuse.knn, metric="euclidean"), finish=distances_of),
        baselines(Entry(plain.euclidean_knn, finish=distances_of))
        | scientific_neighbours(distances_of),
    ),
    graph_op(
        "knn_graph + laplacian",
        make_features,
        Entry(lambda features, k: slotfuse.knn_graph(features, k).laplacian()),
        baselines(
            Entry(lambda features, k: plain.laplacian(plain.knn_adjacency(features, k))),
            original_graph_laplacian,
        ),
    ),
    graph_op(
        "normalized_laplacian",
        make_weighted,
        Entry(slotfuse.normalized_laplacian),
        baselines(Entry(plain.laplacian), lambda: Entry(theirs().normalized_graph_laplacian)),
    ),
    graph_op(
        "laplacian_apply",
        make_field,
        Entry(slotfuse.laplacian_apply),
        baselines(
            Entry(lambda adjacency, x: plain.laplacian(adjacency) @ x, dense), original_apply
        ),
        rereads=("graph",),
    ),
    graph_op(
        "total_variation",
        make_field,
        Entry(slotfuse.total_variation, finish=batch_mean),
        baselines(Entry(plain.total_variation, dense, batch_mean), original_variation),
    ),
    graph_op(
        "synchrony",
        make_field,
        Entry(slotfuse.synchrony, finish=batch_mean),
        baselines(Entry(plain.synchrony, dense, batch_mean), original_synchrony),
    ),
    graph_op(
        "algebraic_connectivity",
        make_graph,
        Entry(slotfuse.algebraic_connectivity),
        {
            "original": original_connectivity,
            "plain": lambda: Entry(plain.algebraic_connectivity, dense),
            "CuPy": cupy_connectivity,
            "SciPy eigvalsh": scientific.scipy_dense_connectivity,
            "SciPy eigsh": scientific.scipy_sparse_connectivity,
        },
    ),
]
