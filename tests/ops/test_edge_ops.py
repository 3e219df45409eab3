"""The Laplacians, `total_variation` and `synchrony`, beyond the pitfall suite."""

import importlib

import pytest
import torch

import slotfuse
from slotfuse import Graph, use_backend
from slotfuse.reference import graph as reference
from slotfuse.testing import assert_close
from slotfuse.testing.graph import (
    KNN_GRAPH,
    LAPLACIAN_APPLY,
    NORMALIZED_LAPLACIAN,
    SYNCHRONY,
    TOTAL_VARIATION,
    make_field,
)

pytestmark = pytest.mark.graph_ops
each_op = pytest.mark.parametrize(
    "case", [LAPLACIAN_APPLY, TOTAL_VARIATION, SYNCHRONY], ids=lambda case: case.name
)


@each_op
def test_a_hub_with_more_words_than_a_warp_has_lanes(case, backend, device):
    inputs = make_field(B=1, J=1030, F=2, degree=0)
    inputs["edges"][0, 1027] = True
    case.check(case.cast(inputs, device))


@each_op
def test_a_graph_without_edges(case, backend, device):
    case.check(case.inputs(device, degree=0))


@each_op
def test_float16_values_whose_squares_overflow(case, backend, device):
    inputs = make_field(J=9)
    case.check(case.cast(inputs | {"x": 300 * inputs["x"]}, device, torch.float16))


def test_coincident_nodes_give_each_other_no_gradient(backend, device):
    x = torch.tensor([[[1.0, 1], [1, 1], [4, 5]]], device=device, requires_grad=True)
    path = Graph.from_dense(torch.ones(1, 2, device=device).diag_embed(1).bool())
    variation = slotfuse.total_variation(path, x)
    variation.backward()
    assert variation.item() == 2.5
    torch.testing.assert_close(x.grad.cpu(), torch.tensor([[[0, 0], [-0.3, -0.4], [0.3, 0.4]]]))


def test_close_nodes_far_from_the_origin_keep_their_distance(backend, device):
    inputs = make_field()
    TOTAL_VARIATION.check(TOTAL_VARIATION.cast(inputs | {"x": 100 + inputs["x"] / 1e3}, device))


@pytest.mark.parametrize("size", [0, 1e-9])
def test_rows_below_the_least_norm(size, backend, device):
    inputs = make_field()
    inputs["x"][:, ::4] *= size
    SYNCHRONY.check(SYNCHRONY.cast(inputs, device))


@each_op
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("nodes", [9, 700])
def test_a_node_that_is_not_finite_spoils_only_its_neighbours(case, value, nodes, backend, device):
    if backend == "reference" and device.type != "cpu":
        pytest.skip("off the CPU, the fallback's dense product spreads it")
    path = torch.ones(2, nodes - 1, device=device).diag_embed(1).bool()
    clean = {"edges": path, "x": torch.randn(2, nodes, 4, device=device)}
    spoilt = clean | {"x": clean["x"].clone()}
    spoilt["x"][1, 4, 0] = value
    name = "output 0" if case is LAPLACIAN_APPLY else "d_x"
    expected, actual = case.run(clean)[name], case.run(spoilt)[name]
    is_finite = actual.isfinite().all(-1)
    assert (~is_finite).nonzero().tolist() == [[1, 3], [1, 4], [1, 5]]
    assert torch.equal(actual[0], expected[0])
    assert_close(actual[is_finite], expected[is_finite], 1e-6)


def test_a_huge_graph_leaves_the_others_their_variation_to_the_bit(backend, device):
    inputs = TOTAL_VARIATION.inputs(device, B=3)
    sizes = torch.tensor([1, 1e30, 1e-30], device=device)[:, None, None]
    mixed = TOTAL_VARIATION.run(inputs | {"x": inputs["x"] * sizes})
    for name, expected in TOTAL_VARIATION.run(inputs).items():
        assert torch.equal(mixed[name][0], expected[0])


@each_op
def test_the_references_on_graphs_too_large_for_their_shortcuts(case):
    with use_backend("reference"):
        case.check(case.inputs("cpu", B=2, J=200, F=17))


def test_weighted_graphs_with_isolated_nodes(backend, device):
    adjacency = NORMALIZED_LAPLACIAN.inputs(device, J=9)["adjacency"]
    adjacency[:, 4] = adjacency[:, :, 4] = 0
    found = NORMALIZED_LAPLACIAN.check({"adjacency": adjacency})
    assert found["output 0"][0, 4].tolist() == [0, 0, 0, 0, 1, 0, 0, 0, 0]


def test_values_equal_the_originals(originals, backend, device):
    original = importlib.import_module("n_transformer")
    x = torch.randn(1, 64, 8, device=device)
    graph = slotfuse.knn_graph(x, 8)
    adjacency = graph.adjacency()
    weighted = adjacency * torch.rand_like(adjacency)
    laplacian, core = original.normalized_graph_laplacian, original.PFFieldCore(None)
    assert_close(slotfuse.normalized_laplacian(weighted), laplacian(weighted), 1e-6)
    assert_close(slotfuse.laplacian_apply(graph, x), laplacian(adjacency) @ x, 1e-6)
    assert_close(slotfuse.total_variation(graph, x)[0], core.total_variation(x, adjacency), 1e-6)
    expected = original.PFIntegrationMeter.synchrony(x, adjacency)
    assert_close(slotfuse.synchrony(graph, x), expected, 1e-6)


@each_op
def test_backward_keeps_nothing_of_size_j_squared(case, backend, device):
    inputs, saved = case.leaves(case.inputs(device, B=1, J=96, F=2)), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        case.op(**inputs)
    assert 0 < max(tensor.numel() for tensor in saved) <= 96 * 3


@pytest.mark.parametrize(
    "case", [KNN_GRAPH, LAPLACIAN_APPLY, TOTAL_VARIATION, SYNCHRONY], ids=lambda case: case.name
)
@pytest.mark.parametrize("tile", [400, 3000], ids=["rows", "graphs"])
def test_the_references_in_tiles(case, tile, monkeypatch):
    monkeypatch.setattr(reference, "_CPU_TILE", tile)
    case.check(case.inputs("cpu", B=3))


@each_op
def test_the_references_run_under_torch_func(case):
    inputs = case.inputs("cpu", J=7)
    fields = torch.stack([inputs["x"], inputs["x"].flip(1)])

    def total(x):
        return case.op(inputs["edges"], x=x).square().sum()

    with use_backend("reference"):
        per_field = torch.func.vmap(torch.func.grad(total))(fields)
        (last,) = torch.autograd.grad(total(x := fields[1].requires_grad_()), x)
    assert_close(per_field[1], last)
