"""Graphs of different sizes in one batch: `mask=` and `Graph.from_edge_index`."""

import pickle
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import slotfuse
from slotfuse import Graph, algebraic_connectivity, knn, knn_graph, use_backend

pytestmark = pytest.mark.graph_ops
each_metric = pytest.mark.parametrize("metric", ["cosine", "euclidean"])


def measures(graph, x):
    """Every result for the nodes, and for the graphs."""
    x = x.detach().requires_grad_()
    means = [slotfuse.total_variation(graph, x), slotfuse.synchrony(graph, x)]
    applied = slotfuse.laplacian_apply(graph, x)
    gradients = [torch.autograd.grad(y.square().sum(), x)[0] for y in (*means, applied)]
    return [applied, *gradients], [*means, algebraic_connectivity(graph), graph.edge_counts()]


@each_metric
@pytest.mark.parametrize("filler", [0.0, torch.nan, 3e38])
def test_a_padded_graph_gives_what_it_gives_alone(filler, metric, backend, device):
    mask = torch.rand(3, 70, device=device) < torch.tensor([[0.2], [0.7], [1]], device=device)
    x = torch.randn(3, 70, 4, device=device).where(mask[..., None], filler)
    for_nodes, for_graphs = measures(knn_graph(x, 4, metric=metric, mask=mask), x)
    for b, real in enumerate(mask):
        alone = x[None, b, real]
        expected = measures(knn_graph(alone, 4, metric=metric), alone)
        torch.testing.assert_close([y[None, b, real] for y in for_nodes], expected[0])
        torch.testing.assert_close([y[None, b] for y in for_graphs], expected[1])
        assert not any(y[b, ~real].any() for y in for_nodes)


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_gradient_of_nan_for_padding_reaches_no_real_node(create_graph, backend, device):
    mask = torch.arange(12, device=device)[None] < 9
    x = torch.randn(1, 12, 3, device=device).where(mask[..., None], torch.nan).requires_grad_()
    applied = slotfuse.laplacian_apply(knn_graph(x, 3, mask=mask), x)
    energy = (x * applied)[mask].sum()  # the gradient of `applied` is 0 * NaN for padding
    (gradient,) = torch.autograd.grad(energy, x, create_graph=create_graph)
    torch.testing.assert_close(gradient, 2 * applied)


@each_metric
@pytest.mark.parametrize("k", [3, 5, 40])
def test_a_graph_with_k_nodes_or_fewer_is_complete(k, metric, backend, device):
    sizes = torch.arange(5, device=device)
    mask = torch.arange(5, device=device).flip(0) < sizes[:, None]
    x = torch.randn(5, 5, 2, device=device)
    graph = knn_graph(x, k, metric=metric, mask=mask)
    assert graph.edge_counts().tolist() == [0, 0, 1, 3, 6]
    assert algebraic_connectivity(graph).tolist() == pytest.approx(
        [0, 0, 2, 3 / 2, 4 / 3], abs=1e-5
    )
    assert slotfuse.total_variation(graph, x)[:2].tolist() == [0, 0]
    pair = [[0] * k, [1] * k, [2] * k, [4] + [3] * (k - 1), [3] + [4] * (k - 1)]
    assert knn(x, k, metric=metric, mask=mask)[2].tolist() == pair


def test_a_batch_of_single_nodes(backend, device):
    x = torch.randn(2, 1, 3, device=device)
    mask = torch.tensor([[True], [False]], device=device)
    assert knn(x, 2, mask=mask).tolist() == [[[0, 0]]] * 2
    assert algebraic_connectivity(knn_graph(x, 2, mask=mask)).tolist() == [0, 0]


def test_a_real_node_of_nan_ranks_before_padding(backend, device):
    x = torch.tensor([[[1.0], [1], [torch.nan], [1]]], device=device)
    mask = torch.tensor([[True, False, True, True]], device=device)
    assert knn(x, 3, mask=mask)[0].tolist() == [[3, 2, 0], [1, 1, 1], [0, 3, 2], [0, 2, 3]]


def test_the_mask_is_copied_and_travels_with_the_graph():
    mask = torch.tensor([[True, True, False], [False, True, True]])
    reused = mask.clone()
    graph = knn_graph(torch.randn(2, 3, 2), 1, mask=reused)
    reused.fill_(False)
    joined = Graph.cat([graph[1], knn_graph(torch.randn(1, 3, 2), 1), graph[:1].to("cpu")])
    assert joined.mask.tolist() == [mask[1].tolist(), [True] * 3, mask[0].tolist()]
    assert repr(joined) == "Graph(graphs=3, nodes=3, padded, device=cpu)"


def test_a_graph_that_was_saved_without_a_mask_opens():
    graph = knn_graph(torch.randn(1, 4, 2), 3)
    del vars(graph)["mask"]
    assert algebraic_connectivity(pickle.loads(pickle.dumps(graph))).item() == pytest.approx(4 / 3)


@given(sizes=st.lists(st.integers(0, 40), max_size=4), seed=st.integers(0, 999))
def test_from_edge_index_is_the_inverse_of_edge_index(sizes, seed, device):
    sizes = torch.tensor([*sizes, 33])
    generator = torch.Generator().manual_seed(seed)
    mask = torch.arange(sizes.max()) < sizes[:, None]
    edges = torch.rand(*mask.shape, mask.shape[1], generator=generator) < 0.1
    graph = Graph.from_dense(edges, mask=mask).to(device)
    again = Graph.from_edge_index(graph.edge_index(), graph.batch())
    assert torch.equal(again.bits, graph.bits)
    assert torch.equal(again.degrees, graph.degrees)
    assert torch.equal(again.mask, graph.mask)


@pytest.mark.parametrize("sizes", [[3, 3], [3], [1, 1], [1, 2]])
def test_from_edge_index_gives_a_mask_whatever_the_sizes(sizes, device):
    batch = torch.repeat_interleave(torch.tensor(sizes, device=device))
    graph = Graph.from_edge_index(batch.new_zeros((2, 0)), batch)
    assert torch.zeros(len(sizes), max(sizes), 8, device=device)[graph.mask].shape == (
        sum(sizes),
        8,
    )
    assert algebraic_connectivity(graph).tolist() == [0] * len(sizes)


def test_edge_index_numbers_only_the_real_nodes():
    mask = torch.tensor([[False, True, True], [True, False, True]])
    graph = Graph.from_dense(torch.ones(2, 3, 3, dtype=torch.bool), mask=mask)
    assert graph.edge_index().tolist() == [[0, 1, 2, 3], [1, 0, 3, 2]]
    assert graph.batch().tolist() == [0, 0, 1, 1]


def test_repeated_edges_count_once_and_self_loops_not_at_all():
    edge_index = torch.tensor([[0, 0, 2, 1], [2, 2, 0, 1]], dtype=torch.int32)
    assert Graph.from_edge_index(edge_index).degrees.tolist() == [[1, 0, 1]]
    assert Graph.from_edge_index(edge_index, num_nodes=4).degrees.tolist() == [[1, 0, 1, 0]]
    assert Graph.from_edge_index(edge_index[:, :0]).mask.tolist() == [[False]]
    assert len(Graph.from_edge_index(edge_index[:, :0], edge_index[0, :0])) == 0


@pytest.mark.parametrize(
    ("edges", "batch", "num_nodes", "error", "message"),
    [
        ([[0, 1], [1, 3]], None, 3, ValueError, r"num_nodes - 1 = 2, but edge 1 is \[1, 3\]"),
        ([[0], [2]], [0, 0], None, ValueError, r"num_nodes - 1 = 1, but edge 0 is \[0, 2\]"),
        ([[-1], [2]], None, None, ValueError, r"at least 0, but edge 0 is \[-1, 2\]"),
        ([[-1], [2]], None, 3, ValueError, r"from 0 to .* edge 0 is \[-1, 2\]"),
        ([[0], [2]], [0, 0, 1], None, ValueError, r"same graph.*in graphs \[0, 1\]"),
        ([[0], [2]], [0, 1, 0], None, ValueError, "batch must be ascending.*node 2 has 0"),
        ([[0], [1]], [-1, -1], None, ValueError, "not negative, but node 0 has -1"),
        ([[0], [1]], [0, 0], 3, ValueError, r"batch must have shape \[num_nodes=3\], got \[2\]"),
        ([[0, 1]] * 3, None, None, ValueError, r"shape \[2, E\], got \[3, 2\]"),
        ([[0.0], [1.0]], None, None, TypeError, "edge_index must have dtype"),
        ([[0], [1]], None, 2.0, TypeError, "num_nodes must be an int, got float"),
        ([[0], [1]], None, -2, ValueError, "num_nodes must be at least 0, got -2"),
        ([[0], [10**12]], None, None, ValueError, "J must be at most 65536"),
        ([[0], [2**63 - 1]], None, None, ValueError, "J must be at most 65536"),
        ([[0], [1]], None, 10**30, ValueError, "J must be at most 65536"),
        ([[0], [1]], [0, 0, 10**12], None, ValueError, "skip at most 65536.*node 2 has 10000"),
        ([[0], [1]], [2**63 - 1] * 2, None, ValueError, "skip at most 65536.*node 0 has 9223"),
        ([[0], [0]], [0, 40_000, 80_000], None, ValueError, "skip at most.*node 2 has 80000"),
        ([[0], [1]], [60_000] * 9000, None, ValueError, "16 GiB.*60001 graphs padded to 9000"),
    ],
)
def test_a_bad_edge_index(edges, batch, num_nodes, error, message):
    with pytest.raises(error, match=message):
        Graph.from_edge_index(
            torch.tensor(edges), batch and torch.tensor(batch), num_nodes=num_nodes
        )


@pytest.mark.parametrize("op", [knn, knn_graph])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mask": torch.ones(2, 5)}, TypeError, "mask must have dtype torch.bool"),
        ({"mask": torch.ones(5).bool()}, ValueError, r"mask must have shape \[B=2, J=5\]"),
        ({"metric": "l2"}, ValueError, "metric must be 'cosine' or 'euclidean', got 'l2'"),
    ],
)
def test_a_bad_option(op, options, error, message):
    with pytest.raises(error, match=message):
        op(torch.zeros(2, 5, 3), 2, **options)


@each_metric
def test_the_fallback_runs_under_vmap(metric):
    x, mask = torch.randn(3, 2, 40, 4), torch.rand(3, 2, 40) < 0.7

    def results(x, mask):
        graph = knn_graph(x, 6, metric=metric, mask=mask)
        return graph.laplacian(), algebraic_connectivity(graph), slotfuse.synchrony(graph, x)

    mapped = [each.flatten(0, 1) for each in torch.vmap(results)(x, mask)]
    torch.testing.assert_close(mapped, results(x.flatten(0, 1), mask.flatten(0, 1)))


def test_a_padded_graph_passes_through_a_compiled_function(backend, device):
    def results(graph, x):
        return graph[1:], algebraic_connectivity(graph), slotfuse.total_variation(graph, x)

    x = torch.randn(3, 20, 4, device=device)
    graph = knn_graph(x, 6, mask=torch.rand(3, 20, device=device) < 0.7)
    torch.compiler.reset()
    rest, *values = torch.compile(results, fullgraph=True, backend="aot_eager")(graph, x)
    assert torch.equal(rest.mask, graph.mask[1:])
    torch.testing.assert_close(values, results(graph, x)[1:])


@pytest.mark.usefixtures("cuda_sources")
def test_the_laplacian_under_a_selective_checkpoint_that_keeps_everything(device):
    x = torch.randn(2, 6, 3, device=device, requires_grad=True)
    mask = torch.arange(6, device=device) < torch.tensor([[6], [4]], device=device)

    def diffused(x):
        return knn_graph(x, 2, mask=mask).laplacian() @ x

    keep = partial(
        create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.MUST_SAVE
    )
    with use_backend("kernel"):
        outputs = checkpoint(diffused, x, use_reentrant=False, context_fn=keep), diffused(x)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in outputs))
