import importlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from slotfuse import algebraic_connectivity, knn, knn_graph, use_backend
from slotfuse.testing.graph import KNN, joined, make_features, nearest

pytestmark = pytest.mark.graph_ops


def check(features, k, device):
    expected = nearest(features.double(), k)
    assert torch.equal(knn(features.to(device), k).cpu(), expected)
    graph = knn_graph(features.to(device), k)
    assert torch.equal(graph.adjacency(torch.bool).cpu(), joined(expected))
    assert torch.equal(graph.degrees.cpu(), joined(expected).sum(-1).int())
    return graph


@pytest.mark.parametrize(("J", "k"), [(40, 39), (128, 101), (129, 128), (270, 64)])
def test_long_lists(J, k, backend, device):
    KNN.check(KNN.inputs(device, B=1, J=J, k=k))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("value", [1.0, 0.0, torch.nan, torch.inf])
def test_among_equal_rows_the_lowest_indices_become_hubs(value, dtype, backend, device):
    features = torch.full((1, 260, 3), value, dtype=dtype, device=device)
    expected = [[j for j in range(4) if j != i][:3] for i in range(260)]
    assert knn(features, 3).tolist() == [expected]
    assert knn_graph(features, 3).degrees.tolist() == [[259] * 3 + [3] * 257]


def test_antipodal_rows_rank_after_zero_rows_and_before_nan(backend, device):
    rows = [[1.0, 0], [torch.nan, 1], [-1, 0], [0, 0], [2, 0]]
    indices = knn(torch.tensor([rows], device=device), 4)[0].tolist()
    assert indices == [[4, 3, 2, 1], [0, 2, 3, 4], [3, 0, 4, 1], [0, 2, 4, 1], [0, 3, 2, 1]]


@given(J=st.integers(2, 45), share=st.floats(0, 1), seed=st.integers(0, 999))
def test_rows_drawn_from_a_few_directions_tie_towards_the_lower_index(
    J, share, seed, backend, device
):
    axes = torch.cat([torch.eye(3), -torch.eye(3), torch.tensor([[0.0] * 3, [torch.nan] * 3])])
    picks = torch.randint(len(axes), (2, J), generator=torch.Generator().manual_seed(seed))
    check(axes[picks], 1 + int(share * (J - 2)), device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_ties_across_the_blocks_of_a_long_row(dtype, backend, device):
    axes = torch.cat([torch.eye(40), -torch.eye(40)]).to(dtype)
    check(axes[torch.randint(80, (1, 203))], 5, device)


def test_the_last_digit_of_a_float64_distance_counts(backend, device):
    line = torch.tensor([0, 1 + 2**-51, -1, 5], dtype=torch.float64, device=device)
    assert knn(line.view(1, 4, 1), 1, metric="euclidean")[0, 0].item() == 2


def test_a_hub_is_joined_to_every_node(backend, device):
    features = torch.cat([torch.eye(70), torch.ones(1, 70)])[None]
    assert check(features, 1, device).degrees.tolist() == [[1] * 70 + [70]]


def test_smooth_features_find_neighbours_across_tile_edges(backend, device):
    angles = torch.linspace(0, 1.4, 520) + torch.arange(520) % 3 * 3e-4
    features = torch.stack([angles.cos(), angles.sin()], -1)[None].double()
    assert torch.equal(knn(features.to(device), 5).cpu(), nearest(features, 5))


@pytest.mark.parametrize("autocast", [False, True])
def test_neighbours_a_milliradian_apart_keep_their_order(autocast, backend, device):
    angles = torch.tensor([0.0, 0.011, -0.010, 1.0], device=device) + 0.7
    with torch.autocast(device.type, enabled=autocast):
        indices = knn(torch.stack([angles.cos(), angles.sin()], -1)[None], 2)
    assert indices[0, 0].tolist() == [2, 1]


def test_nan_in_one_sample_gives_a_sound_graph_and_changes_no_other(backend, device):
    features = torch.randn(3, 40, 4, device=device)
    spoilt = features.clone()
    spoilt[1, ::3, 0] = torch.nan
    graph, clean = check(spoilt.cpu(), 5, device), knn_graph(features, 5)
    assert torch.equal(graph.bits[::2], clean.bits[::2])
    assert algebraic_connectivity(graph).isfinite().all()


def test_graphs_equal_the_originals(originals, backend, device):
    original = importlib.import_module("n_transformer")
    features = make_features(B=2, J=256, F=16, k=16)["features"].float().to(device)
    indices = original.knn_indices(features, 16)
    assert torch.equal(knn(features, 16), indices)
    graph, adjacency = knn_graph(features, 16), original.build_adjacency(indices, 256)
    assert torch.equal(graph.adjacency(), adjacency)
    torch.testing.assert_close(graph.laplacian(), original.normalized_graph_laplacian(adjacency))


@pytest.mark.parametrize("op", [knn, knn_graph])
@pytest.mark.parametrize(
    ("shape", "k", "error", "message"),
    [
        ((2, 5, 3), 0, ValueError, "k must be from 1 to J - 1 = 4, got 0"),
        ((2, 5, 3), 5, ValueError, "k must be from 1 to J - 1 = 4, got 5"),
        ((2, 5, 3), 2.0, TypeError, "k must be an int, got float"),
        ((5, 3), 2, ValueError, r"features must have shape \[B, J, F\], got \[5, 3\]"),
        ((2, 5, 0), 2, ValueError, "F must be at least 1"),
    ],
)
def test_bad_input(op, shape, k, error, message):
    with pytest.raises(error, match=message):
        op(torch.zeros(shape), k)


def test_more_neighbours_than_the_cuda_kernel_takes(cuda_sources, device):
    inputs = KNN.inputs(device, B=1, J=131, k=129)
    with use_backend("kernel"), pytest.raises(RuntimeError, match="k up to 128"):
        knn(**inputs)
    with use_backend("reference"):
        KNN.check(inputs)


@pytest.mark.slow
@pytest.mark.parametrize(("F", "k"), [(32, 16), (256, 128)])
def test_the_largest_promised_sizes(F, k, backend, device):
    features = torch.randn(1, 8192, F, device=device)
    indices = knn(features, k)[0]
    unit = torch.nn.functional.normalize(features[0].double(), dim=-1)
    cosines = (unit @ unit.T).fill_diagonal_(-2)
    assert (indices.sort().values.diff() > 0).all()
    torch.testing.assert_close(
        cosines.gather(1, indices), cosines.topk(k).values, rtol=0, atol=1e-6
    )


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
def test_the_fallback_makes_nothing_larger_than_a_tile_or_its_result(metric, monkeypatch):
    sizes = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.nbytes if torch.is_tensor(result) else 0)
            return result

    monkeypatch.setattr("slotfuse.reference.graph._CPU_TILE", 2**15)
    with use_backend("reference"), Watch():
        graph = knn_graph(torch.randn(1, 1024, 2), 4, metric=metric)
    assert max(sizes) == graph.bits.nbytes


def test_too_many_nodes_for_a_graph_are_refused_before_any_work():
    features = torch.zeros(1, 1, 3).expand(1, 65_537, 3)
    with pytest.raises(ValueError, match=r"at most 65536, got 65537; slotfuse\.knn finds"):
        knn_graph(features, 4)


# Torch 2.16 has no `torch.jit.trace`, but TensorBoard's graphs still use the tracer behind it.
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit.trace`")
def test_torch_jit_traces_the_fallback():
    traced = torch.jit._trace.trace(lambda x: knn_graph(x, 3).bits, torch.randn(2, 9, 3))
    features = torch.randn(2, 9, 3)
    assert torch.equal(traced(features), knn_graph(features, 3).bits)


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("nodes", [7, 37, 67])
def test_copies_of_a_node_rank_by_their_index(nodes, dtype, metric, backend, device):
    kinds = torch.randint(3, (nodes,), device=device)
    features = torch.randn(2, 3, 33, dtype=dtype, device=device)[:, kinds]
    indices = knn(features, nodes - 1, metric=metric)
    assert (indices.diff()[kinds[indices].diff() == 0] > 0).all()
