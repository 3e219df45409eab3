import math

import networkx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from slotfuse import Graph, algebraic_connectivity, knn_graph, use_backend
from slotfuse.reference.connectivity import by_eigenvalues, by_squaring
from slotfuse.testing.graph import second_eigenvalue

pytestmark = pytest.mark.graph_ops


@pytest.fixture(params=["kernel", "cpu_kernel", "reference", "eigenvalues", "squaring"])
def solve(request, device):
    """The reference takes all eigenvalues under a tracer, and squares the matrix off the CPU."""
    if request.param == "kernel":
        request.getfixturevalue("cuda_sources")
    on = "cpu" if request.param == "cpu_kernel" else device

    def connectivity(edges, mask=None):
        graph = Graph.from_dense(edges, mask=mask).to(on)
        if method := {"squaring": by_squaring, "eigenvalues": by_eigenvalues}.get(request.param):
            real = torch.ones_like(graph.degrees).bool() if mask is None else graph.mask
            return method(graph.bits, graph.degrees, real).cpu()
        with use_backend(request.param.removeprefix("cpu_")):
            return algebraic_connectivity(graph).cpu()

    return connectivity


each_kernel = pytest.mark.parametrize("solve", ["kernel", "cpu_kernel"], indirect=True)


def complete(J):
    return torch.ones(J, J, dtype=torch.bool)


def isolated(J):
    return ~complete(J)


def path(J):
    return torch.ones(J - 1, dtype=torch.bool).diag(1)


def ring(J):
    return torch.eye(J, dtype=torch.bool).roll(1, 0)


def star(J):
    return (torch.arange(J) == J // 2).expand(J, J)


def apart(*parts):
    return torch.block_diag(*parts)


def assert_accurate(actual, expected):
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=1e-5)


KNOWN = {
    "two cliques": (apart(complete(20), complete(13)), 0),
    "many pairs": (apart(*[complete(2)] * 20), 0),
    "two paths and a node": (apart(path(40), isolated(1), path(50)), 0),
    "complete": (complete(40), 40 / 39),
    "complete, too dense for lists": (complete(150), 150 / 149),
    "ring": (ring(64), 1 - math.cos(2 * math.pi / 64)),
    "path": (path(256), 1 - math.cos(math.pi / 255)),
    "star": (star(100), 1),
    "one edge": (complete(2), 2),
    "two nodes without an edge": (isolated(2), 0),
    "no edges": (isolated(40), 0),
    "a clique and a node": (apart(complete(9), isolated(1)), 0),
    "a ring and nodes": (apart(isolated(3), ring(12)), 0),
    "two long paths": (apart(path(150), path(140)), 0),
    "two cliques too dense for lists": (apart(complete(100), complete(90)), 0),
}


@pytest.mark.parametrize("name", KNOWN)
def test_known_spectra(name, solve):
    edges, expected = KNOWN[name]
    actual = solve(edges[None])
    assert_accurate(actual, torch.tensor([expected], dtype=torch.float64))
    assert (actual == 0) == (expected == 0)


@pytest.mark.parametrize("name", KNOWN)
def test_padding_among_the_nodes_changes_no_spectrum(name, solve):
    edges, expected = KNOWN[name]
    mask = torch.cat([torch.tensor([False]), torch.randperm(len(edges) + 9) >= 9])
    padded = complete(len(mask))
    padded[mask[:, None] & mask] = edges.flatten()
    actual = solve(padded[None], mask[None])
    assert_accurate(actual, torch.tensor([expected], dtype=torch.float64))
    assert (actual == 0) == (expected == 0)


@pytest.mark.parametrize("added", [0, 1, 2], ids=["nothing", "a node", "a pair"])
def test_the_karate_club_as_in_networkx(added, solve):
    club = networkx.disjoint_union(networkx.karate_club_graph(), networkx.path_graph(added))
    edges = torch.from_numpy(networkx.to_numpy_array(club, weight=None)).bool()
    expected = networkx.algebraic_connectivity(club, weight=None, normalized=True, seed=0)
    assert solve(edges[None]).item() == pytest.approx(expected, rel=5e-5, abs=0)


def test_a_barely_connected_graph_is_not_taken_for_a_disconnected_one(solve):
    edges = apart(complete(50), path(60), complete(50))
    edges[49, 50] = edges[109, 110] = True
    expected = second_eigenvalue(edges[None])
    assert expected < 2e-5
    actual = solve(edges[None])
    assert actual > 0
    assert_accurate(actual, expected)


@pytest.mark.parametrize(("B", "J", "F", "k"), [(3, 256, 16, 16), (2, 200, 3, 4), (1, 600, 8, 8)])
def test_neighbour_graphs(B, J, F, k, solve):
    edges = knn_graph(torch.randn(B, J, F), k).adjacency(torch.bool)
    assert_accurate(solve(edges), second_eigenvalue(edges))


def test_dense_cliques_on_a_thin_bridge(solve):
    edges = apart(complete(120), complete(100))
    edges[0, -1] = True
    assert_accurate(solve(edges[None]), second_eigenvalue(edges[None]))


def test_a_nearly_double_eigenvalue_in_any_order_of_the_nodes(solve):
    edges = ring(90) | ring(90).roll(1, 0)
    edges[0, 3] = True
    batch = torch.stack([edges[order][:, order] for order in torch.rand(12, 90).argsort()])
    assert_accurate(solve(batch), second_eigenvalue(batch))


def random_graphs(B, J, kinds, seed):
    """Nodes of one kind have the same neighbours, so few kinds make Lanczos break down early."""
    generator = torch.Generator().manual_seed(seed)
    density = torch.rand(B, 1, 1, generator=generator) ** 2
    joins = torch.rand(B, kinds, kinds, generator=generator) < density
    kind = torch.randint(kinds, (B, J), generator=generator)
    return joins[torch.arange(B)[:, None, None], kind[:, :, None], kind[:, None]]


@given(J=st.integers(2, 70), kinds=st.sampled_from([2, 5, 200]), seed=st.integers(0, 999))
def test_random_graphs(J, kinds, seed, solve):
    edges = random_graphs(8, J, kinds, seed)
    assert_accurate(solve(edges), second_eigenvalue(edges))


@pytest.mark.parametrize(("J", "kinds"), [(160, 3), (170, 4), (170, 200)])
def test_random_graphs_on_either_side_of_the_fallbacks_change_of_method(J, kinds, solve):
    edges = random_graphs(4, J, kinds, seed=1)
    assert_accurate(solve(edges), second_eigenvalue(edges))


@pytest.mark.parametrize("J", [2, 160, 161])
def test_an_empty_batch(J, backend, device):
    graph = Graph.from_dense(torch.zeros(0, J, J, dtype=torch.bool, device=device))
    assert algebraic_connectivity(graph).shape == (0,)


def test_one_node_has_no_second_eigenvalue():
    with pytest.raises(ValueError, match="J must be at least 2, got 1"):
        algebraic_connectivity(Graph.from_dense(isolated(1)[None]))


@pytest.mark.gpu
def test_thousands_of_graphs_without_waiting_for_the_device(backend):
    features = torch.randn(2048, 256, 16, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        graph = knn_graph(features, 16)
        connectivity = algebraic_connectivity(graph)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    expected = second_eigenvalue(graph[::64].adjacency(torch.bool))
    assert_accurate(connectivity[::64].cpu(), expected)


@pytest.mark.slow
@pytest.mark.parametrize(("J", "kinds"), [(10, 200), (17, 200), (24, 200), (64, 5)])
def test_start_vectors_that_nearly_miss_the_eigenvector(J, kinds, solve):
    edges = random_graphs(5000, J, kinds, seed=0)
    assert_accurate(solve(edges), second_eigenvalue(edges))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "J", "expected"),
    [
        (path, 2048, 1 - math.cos(math.pi / 2047)),
        (ring, 8192, 1 - math.cos(2 * math.pi / 8192)),
        (star, 8192, 1),
        (complete, 8192, 8192 / 8191),
    ],
)
@each_kernel
def test_the_kernel_on_large_graphs(make, J, expected, solve):
    assert solve(make(J)[None]).item() == pytest.approx(expected, abs=1e-5)


@each_kernel
def test_a_hub_of_thousands_of_edges_costs_the_kernel_no_accuracy(solve):
    edges = torch.zeros(1, 4096, 4096, dtype=torch.bool)
    edges[0, 596] = True  # the worst of a thousand places for an uncompensated sum
    assert_accurate(solve(edges), torch.ones(1).double())


@pytest.mark.parametrize("solve", ["cpu_kernel"], indirect=True)
def test_a_graph_too_dense_for_the_lists_of_a_cpu(solve):
    edges = torch.rand(1, 1100, 1100) < 0.9
    assert_accurate(solve(edges), second_eigenvalue(edges))
