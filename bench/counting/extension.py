"""How many kernels each function of the CUDA extension launches, as csrc/ is written."""

_KERNELS = {
    "algebraic_connectivity": 1,
    "graph_adjacency": 1,
    "graph_from_dense": 1,
    "graph_laplacian": 1,
    "knn": 2,
    "knn_graph": 2,
    "laplacian_apply": 1,
    "normalized_laplacian": 2,
    "normalized_laplacian_backward": 2,
    "synchrony": 3,
    "synchrony_backward": 1,
    "total_variation": 2,
    "total_variation_backward": 1,
}


def kernels_of(name, arguments):
    """`name` and `arguments` are those of `slotfuse.extension.launch`."""
    steps = len(arguments[0])
    if name == "evolve_field":  # a graph for each step, and an update between each two
        return steps * _KERNELS["knn_graph"] + steps - 1
    return steps - 1 if name == "evolve_field_backward" else _KERNELS[name]
