"""Euclidean neighbours, and the graph ops beside scikit-learn and networkx on their own data."""

import networkx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import datasets, neighbors

import slotfuse
from slotfuse import Graph, knn, knn_graph
from slotfuse.testing.graph import nearest

pytestmark = pytest.mark.graph_ops


def check(points, k, device):
    expected = nearest(points.double(), k, "euclidean")
    assert torch.equal(knn(points.to(device), k, metric="euclidean").cpu(), expected)


@pytest.mark.parametrize(("dtype", "offset"), [(torch.float32, 2**21), (torch.float64, 2**50)])
def test_clusters_far_from_the_origin_and_from_each_other(dtype, offset, backend, device):
    """No shift of the origin brings both near it."""
    points = torch.randint(64, (1, 70, 3)).to(dtype) / 4
    points[:, ::2] += offset
    points[:, 1::2] -= offset
    check(points, 5, device)


@pytest.mark.parametrize(
    ("dtype", "exponent"),
    [(torch.float32, e) for e in (-140, -80, 70, 120)]
    + [(torch.float64, e) for e in (-1040, 1000)],
)
def test_the_scale_of_a_cloud_does_not_matter(dtype, exponent, backend, device):
    points = torch.randint(-60, 60, (1, 40, 3)).double()
    scaled = torch.cat([points * 2.0**exponent, points]).to(device, dtype)
    expected = nearest(points, 4, "euclidean").expand(2, -1, -1)
    assert torch.equal(knn(scaled, 4, metric="euclidean").cpu(), expected)


def test_an_outlier_leaves_the_rest_their_digits(backend, device):
    points = torch.randn(1, 40, 3)
    expected = nearest(points.double(), 4, "euclidean")
    points = torch.cat([points, torch.full((1, 1, 3), 1e30)], 1).to(device)
    assert torch.equal(knn(points, 4, metric="euclidean")[:, :40].cpu(), expected)


@given(J=st.integers(2, 80), share=st.floats(0, 1), seed=st.integers(0, 999))
def test_lattice_points_tie_towards_the_lower_index_and_nan_ranks_last(
    J, share, seed, backend, device
):
    values = torch.tensor([0.0, 1, 2, 3] * 4 + [torch.nan, torch.inf, -torch.inf])
    picks = torch.randint(len(values), (2, J, 2), generator=torch.Generator().manual_seed(seed))
    check(values[picks], 1 + int(share * (J - 2)), device)


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer", "digits"])
def test_neighbours_are_as_near_as_those_of_scikit_learn(name, metric, backend, device):
    """These data have ties, so the distances are compared and not the indices."""
    points = torch.from_numpy(getattr(datasets, f"load_{name}")().data[:300]).float()
    search = neighbors.NearestNeighbors(n_neighbors=8, metric=metric).fit(points.double())
    expected = torch.from_numpy(search.kneighbors()[0])
    indices = knn(points[None].to(device), 8, metric=metric)[0].cpu()
    own, found = points.double()[:, None], points.double()[indices]
    if metric == "cosine":
        distances = 1 - torch.cosine_similarity(own, found, dim=-1)
    else:
        distances = (own - found).norm(dim=-1)
    torch.testing.assert_close(distances, expected, rtol=1e-6, atol=1e-6)


def test_a_padded_batch_of_clouds_as_in_scikit_learn_and_networkx(backend, device):
    cancer = torch.from_numpy(datasets.load_breast_cancer().data)
    clouds = ((cancer - cancer.mean(0)) / cancer.std(0))[:200].split([100, 37, 63])
    points = torch.nn.utils.rnn.pad_sequence(clouds, batch_first=True).to(device)
    graph = knn_graph(points, 5, metric="euclidean", mask=points.any(-1))
    for b, cloud in enumerate(clouds):
        expected = networkx.Graph(neighbors.kneighbors_graph(cloud, 5))
        assert_same_as_networkx(graph[b], expected)


def test_the_social_networks_of_networkx_in_one_batch(backend, device):
    makers = "karate_club", "florentine_families", "les_miserables", "davis_southern_women"
    networks = [getattr(networkx, f"{name}_graph")() for name in makers]
    edge_index = torch.tensor(list(networkx.disjoint_union_all(networks).edges)).T
    batch = torch.repeat_interleave(torch.tensor(list(map(len, networks))))
    graph = Graph.from_edge_index(edge_index.to(device), batch.to(device))
    for b, network in enumerate(networks):
        assert_same_as_networkx(graph[b], network)


def assert_same_as_networkx(graph, network):
    nodes = len(network)
    laplacian = networkx.normalized_laplacian_matrix(network, weight=None).toarray()
    padded = torch.nn.functional.pad(torch.from_numpy(laplacian), (0, graph.num_nodes - nodes) * 2)
    torch.testing.assert_close(graph.laplacian(torch.float64)[0].cpu(), padded)
    assert graph.edge_counts().item() == network.number_of_edges()
    expected = networkx.algebraic_connectivity(network, weight=None, normalized=True, seed=0)
    assert slotfuse.algebraic_connectivity(graph).item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("J", "k"), [(300, 2), (301, 16), (530, 5)])
def test_long_rows_with_ties_and_a_first_tile_of_padding(J, k, backend, device):
    points = torch.randint(40, (1, J, 2)).float()
    mask = (torch.arange(J) >= 260)[None]
    expected = nearest(points.double(), k, "euclidean", mask)
    found = knn(points.to(device), k, metric="euclidean", mask=mask.to(device))
    assert torch.equal(found.cpu(), expected)


@given(
    shape=st.sampled_from([(130, 16, 3), (60, 70, 20), (260, 8, 2)]),
    spread=st.sampled_from([2, 30, 1000]),
    offset=st.sampled_from([0, 2**12, 2**22]),
    real_share=st.sampled_from([None, 0.03, 0.7]),
    oddity=st.sampled_from([0, 0, 0, torch.nan, torch.inf]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    seed=st.integers(0, 999),
)
def test_the_fallback_trusts_a_matrix_product_only_where_it_can(
    shape, spread, offset, real_share, oddity, dtype, seed
):
    """Two clusters on a lattice, on which the distances within each are exact in float32."""
    (J, F, k), generator = shape, torch.Generator().manual_seed(seed)
    points = torch.randint(min(spread, 600 // F + 2), (2, J, F), generator=generator).to(dtype)
    points[:, ::2, 0] += offset
    points[1, 5, 1] += oddity
    mask = real_share and torch.rand(2, J, generator=generator) < real_share
    if mask is not None and offset:
        mask[:, 1::2] = False  # or a node might need a neighbour at a distance that is rounded
    with slotfuse.use_backend("reference"):
        found = knn(points, k, metric="euclidean", mask=mask)
    assert torch.equal(found, nearest(points.double(), k, "euclidean", mask))


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_fallback_that_reads_no_values_keeps_the_same_rules(metric, dtype):
    """GPUs and tracers take it, and so does a CPU under `vmap`."""
    axes = torch.cat([torch.eye(3), -torch.eye(3), torch.tensor([[0.0] * 3, [torch.nan] * 3])])
    points, mask = axes[torch.randint(8, (2, 45))].to(dtype), torch.rand(2, 45) < 0.7
    found = torch.vmap(lambda x: knn(x, 40, metric=metric, mask=mask))(points[None])
    assert torch.equal(found[0], nearest(points.double(), 40, metric, mask))
