import io
import subprocess
import sys

import pytest
import torch

import slotfuse
from slotfuse import Graph
from slotfuse.testing.graph import undirected

pytestmark = pytest.mark.graph_ops


@pytest.fixture
def edges(device):
    return undirected(torch.rand(4, 35, 35, device=device) < 0.1)


@pytest.fixture
def graph(edges):
    return Graph.from_dense(edges)


def holds(graph, edges):
    same_edges = torch.equal(graph.adjacency(torch.bool), edges)
    return same_edges and torch.equal(graph.degrees, edges.sum(-1).int())


def test_it_takes_a_bit_for_each_pair(graph, edges):
    assert (len(graph), graph.num_nodes, graph.device) == (4, 35, edges.device)
    assert (graph.bits.shape, graph.bits.dtype) == ((4, 35, 2), torch.int32)
    assert torch.equal(2 * graph.edge_counts(), edges.sum((1, 2)))
    assert repr(graph) == f"Graph(graphs=4, nodes=35, device={edges.device})"


def test_from_dense_symmetrises_and_drops_self_loops(backend, device):
    directed = torch.tensor([[[1, 1, 0], [0, 1, 0], [0, 1, 0]]], dtype=torch.bool, device=device)
    assert Graph.from_dense(directed).adjacency().tolist() == [[[0, 1, 0], [1, 0, 1], [0, 1, 0]]]


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16], ids=str)
def test_dense_forms_in_other_dtypes(dtype, backend, graph, edges):
    torch.testing.assert_close(graph.adjacency(dtype), edges.to(dtype), rtol=0, atol=0)
    expected = slotfuse.normalized_laplacian(edges.double()).to(dtype)
    torch.testing.assert_close(graph.laplacian(dtype), expected)


@pytest.mark.parametrize(
    "index", [slice(1, None, 2), slice(0, 0), [3, 0], torch.tensor([True, False, False, True])]
)
def test_indexing_selects_graphs(index, backend, graph, edges):
    assert holds(graph[index], edges[index])


def test_iterating_and_concatenating_are_inverses(graph, edges):
    assert holds(graph[-1], edges[-1:])
    assert holds(Graph.cat(list(graph)), edges)


def test_edge_index_is_that_of_the_block_diagonal_matrix(graph, edges):
    assert torch.equal(graph.edge_index(), torch.block_diag(*edges).nonzero().T)
    assert Graph.from_dense(edges & False).edge_index().shape == (2, 0)


def test_to_moves_both_tensors(graph, edges):
    assert holds(graph.to("cpu").to(edges.device), edges)
    assert graph.to("meta").bits.is_meta
    assert graph.to("meta").degrees.is_meta


def test_a_fresh_process_loads_it_with_weights_only_and_starts_nothing(graph):
    file = io.BytesIO()
    torch.save({"graph": graph.to("cpu")}, file)
    script = """
import io, sys, torch, slotfuse
graph = torch.load(io.BytesIO(sys.stdin.buffer.read()), weights_only=True)["graph"]
assert not {"triton", "slotfuse._cuda"} & set(sys.modules) and not torch.cuda.is_initialized()
print(graph.edge_counts().tolist())
"""
    printed = subprocess.check_output([sys.executable, "-c", script], input=file.getvalue())
    assert printed.decode().strip() == str(graph.edge_counts().tolist())


def test_it_enters_and_leaves_a_compiled_function(backend, graph, edges):
    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def rotate(graph):
        rotated = Graph.cat([graph[1:], graph[0]])
        return rotated, rotated.edge_counts()

    rotated, counts = rotate(graph)
    assert holds(rotated, edges.roll(-1, 0))
    assert torch.equal(counts, graph.edge_counts().roll(-1))


def test_stray_bits_past_the_last_node_are_never_followed(backend, graph):
    stray = graph.bits.clone()
    stray[..., -1] |= -(2**3)
    x = torch.randn(4, 35, 3, device=graph.device)
    damaged = Graph(stray, graph.degrees)
    assert torch.equal(slotfuse.laplacian_apply(damaged, x), slotfuse.laplacian_apply(graph, x))
    connectivity = slotfuse.algebraic_connectivity
    assert torch.equal(connectivity(damaged), connectivity(graph))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda g, a: Graph.from_dense(a[:, :3]), ValueError, r"\[B, J, J\], got \[4, 3, 35\]"),
        (lambda g, a: Graph.from_dense(a[0]), ValueError, r"\[B, J, J\], got \[35, 35\]"),
        (lambda g, a: Graph.from_dense(a.float()), TypeError, "torch.bool, got torch.float32"),
        (lambda g, a: Graph.cat([]), ValueError, "at least one"),
        (lambda g, a: Graph.cat([g, Graph.from_dense(a[:, :3, :3])]), ValueError, "35 nodes.*3"),
        (lambda g, a: g[0, 1], TypeError, "only the batch"),
        (lambda g, a: g.laplacian(torch.bool), TypeError, "dtype must be.*got torch.bool"),
        (lambda g, a: Graph(g.bits[..., :1], g.degrees).adjacency(), ValueError, "W=2"),
        (lambda g, a: slotfuse.normalized_laplacian(a[:, :3].float()), ValueError, "J, J"),
        (lambda g, a: slotfuse.synchrony(a, a.float()), TypeError, "must be a Graph, got Tensor"),
        (lambda g, a: slotfuse.laplacian_apply(g, a[:, :3].float()), ValueError, "J=35"),
        (lambda g, a: slotfuse.total_variation(g, a[0].float()), ValueError, "B=4, J=35, F"),
    ],
)
def test_bad_input(call, error, message, graph, edges):
    with pytest.raises(error, match=message):
        call(graph, edges)


@pytest.mark.parametrize("name", ["retention", "alpha"])
@pytest.mark.parametrize("value", [torch.tensor(0.5, requires_grad=True), None])
def test_the_coefficients_of_a_field_must_be_numbers(name, value):
    coefficients = {"retention": 0.5, "alpha": 0.5, name: value}
    with pytest.raises(TypeError, match=f"evolve_field: {name} must be a number, got"):
        slotfuse.evolve_field(torch.zeros(1, 4, 2), torch.zeros(2, 1, 4, 2), k=2, **coefficients)
