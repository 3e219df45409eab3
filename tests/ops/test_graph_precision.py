"""The graph ops on inputs of extreme size, under the TF32 flag, and in forward mode."""

import operator
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import slotfuse
from slotfuse import Graph, use_backend
from slotfuse.reference.connectivity import by_squaring
from slotfuse.testing import all_cases, as_tuple, assert_close, case_named
from slotfuse.testing.graph import second_eigenvalue

pytestmark = pytest.mark.graph_ops
GRAPH_CASES = [case for case in all_cases() if case.toolkit == "extension"]


def extremes(*exponents):
    """Each exponent in float32 and bfloat16, and eight times it in float64."""
    narrow = [(dtype, 2.0**e) for dtype in (torch.float32, torch.bfloat16) for e in exponents]
    wide = [(torch.float64, 2.0 ** (8 * e)) for e in exponents]
    return pytest.mark.parametrize(("dtype", "size"), narrow + wide, ids=str)


def check_scaling(name, dtype, size, degree, device):
    """The op is homogeneous, so the definition at the usual size gives the right values."""
    case = case_named(name)
    inputs = case.inputs(device, dtype)
    (scaled,) = case.activations
    actual = case.run(inputs | {scaled: inputs[scaled] * size})
    for result, value in actual.items():
        if value.is_floating_point():
            actual[result] = value.double() / size ** (degree - result.startswith("d_"))
    case.judge(inputs, actual, case.expected(inputs))


@extremes(70, 100, 125)
def test_neighbours_of_huge_features(dtype, size, backend, device):
    check_scaling("knn", dtype, size, 0, device)


@extremes(50, 70, 110)
def test_synchrony_of_huge_features(dtype, size, backend, device):
    check_scaling("synchrony", dtype, size, 0, device)


@extremes(-120, -80, -66, 63, 70, 120)
def test_variation_of_huge_and_tiny_features(dtype, size, backend, device):
    check_scaling("total_variation", dtype, size, 1, device)


@pytest.mark.parametrize("size", [1e20, 1e30])
@pytest.mark.parametrize("name", ["normalized_laplacian", "laplacian_apply"])
def test_laplacians_of_huge_inputs(name, size, backend, device):
    case = case_named(name)
    inputs, (scaled,) = case.inputs(device), case.activations
    case.check(inputs | {scaled: inputs[scaled] * size})


@pytest.mark.parametrize("where", ["a node", "a shared feature"])
@pytest.mark.parametrize("name", ["total_variation", "synchrony"])
def test_one_huge_part_leaves_the_rest_its_digits(name, where, backend, device):
    case = case_named(name)
    inputs = case.inputs(device)
    if where == "a node":
        inputs["x"][:, 3] *= 1e30
    else:
        inputs["x"][:, :20, 0] = 1e30
    case.check(inputs)


def test_a_norm_past_the_largest_float(backend, device):
    x = torch.tensor([[[3e38, 3e38], [3e38, -1e38], [-3e38, 3e38]]], device=device)
    assert slotfuse.knn(x, 2).tolist() == [[[1, 2], [0, 2], [0, 1]]]
    assert slotfuse.synchrony(slotfuse.knn_graph(x, 1), x).item() == pytest.approx(20**-0.5, 1e-5)


class TensorCores(TorchDispatchMode):
    """Cuts the operands of float32 products to TF32, as a GPU does when the flag allows it."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.bmm):
            cut = [x.view(torch.int32) & -(2**13) for x in args if x.dtype == torch.float32]
            args = [x.view(torch.float32) for x in cut] or args
        return op(*args, **kwargs or {})


@pytest.fixture
def tf32():
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    with use_backend("reference"), TensorCores():
        assert (torch.full((1, 1), 1 + 2**-12) @ torch.ones(1, 1)).item() == 1
        yield
    torch.set_float32_matmul_precision(before)


@pytest.mark.parametrize("case", GRAPH_CASES, ids=lambda case: case.name)
def test_the_fallbacks_ignore_the_tf32_flag(case, tf32, device):
    case.check(case.inputs(device, **case.tiles[0] | {"B": 1, "J": 128}))


def test_connectivity_by_squaring_ignores_the_tf32_flag(tf32, device):
    edges = torch.rand(2, 40, 40, device=device) < 0.2
    graph = Graph.from_dense(edges)
    actual = by_squaring(graph.bits, graph.degrees, graph.degrees >= 0).cpu().double()
    torch.testing.assert_close(actual, second_eigenvalue(edges), rtol=0, atol=1e-5)


@use_backend("reference")
def test_compiled_neighbours_ignore_a_tf32_flag_that_is_set_later():
    products, features = [], torch.randn(1, 9, 3)

    def record(graph, inputs):
        matmuls = [node for node in graph.graph.nodes if node.target is operator.matmul]
        products.extend(node.meta["example_value"].dtype for node in matmuls)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(slotfuse.knn, backend=record, fullgraph=True)
    for precision in ("highest", "high", "highest"):
        torch.set_float32_matmul_precision(precision)
        compiled(features, 2)
    assert products == [torch.float32, torch.float64]


def _of_the_activations(case, function, inputs):
    def call(x):
        return as_tuple(function(**inputs | {case.activations[0]: x}))[0].sin().sum()

    return call


@pytest.mark.parametrize(
    "transform",
    [
        torch.func.grad,
        torch.func.jacfwd,
        torch.func.hessian,
        lambda f: torch.func.jacfwd(torch.func.jacfwd(f)),
    ],
    ids=["grad", "jvp", "jvp of grad", "jvp of jvp"],
)
@pytest.mark.parametrize(
    "name",
    ["normalized_laplacian", "laplacian_apply", "total_variation", "synchrony", "evolve_field"],
)
def test_function_transforms(name, transform):
    case = case_named(name)
    inputs = case.inputs("cpu", torch.float64, **case.tiny)
    x = inputs[case.activations[0]]
    actual = transform(_of_the_activations(case, case.op, inputs))(x)
    functional = torch.autograd.functional
    derivative = functional.jacobian if actual.shape == x.shape else functional.hessian
    assert_close(actual, derivative(_of_the_activations(case, case.definition, inputs), x), 1e-9)


def test_coincident_nodes_have_no_tangent():
    x = torch.tensor([[[1.0, 1], [1, 1], [4, 5]]])
    path = Graph.from_dense(torch.ones(1, 2).diag_embed(1).bool())
    slopes = torch.func.jacfwd(partial(slotfuse.total_variation, path))(x)
    torch.testing.assert_close(slopes[0], torch.tensor([[[0, 0], [-0.3, -0.4], [0.3, 0.4]]]))
