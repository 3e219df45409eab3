"""The graph ops as scikit-learn and SciPy offer them: on a CPU, and one graph after another.

Each gets its input in its own format beforehand.
"""

from functools import partial

import numpy as np
import torch

from bench.trial import cpu_peer
from bench.workloads.op import Entry

NumPyEntry = partial(Entry, uses_numpy=True)


def _stacked(arrays):
    return torch.from_numpy(np.stack(arrays))


def _clouds(features, k):
    return list(features.detach().numpy()), k


def sklearn_neighbours(algorithm, finish, prepare=_clouds):
    neighbors = cpu_peer("sklearn.neighbors")

    def function(clouds, k):
        search = neighbors.NearestNeighbors(n_neighbors=k, algorithm=algorithm)
        return _stacked([search.fit(cloud).kneighbors(return_distance=False) for cloud in clouds])

    return NumPyEntry(function, prepare, finish)


def scipy_neighbours(finish, prepare=_clouds):
    spatial = cpu_peer("scipy.spatial")

    def function(clouds, k):
        options = {"k": k + 1, "workers": torch.get_num_threads()}
        return _stacked([spatial.KDTree(x).query(x, **options)[1][:, 1:] for x in clouds])

    return NumPyEntry(function, prepare, finish)


def unit_clouds(features, k):
    """Unit vectors are nearest by distance where they are nearest by cosine."""
    return _clouds(torch.nn.functional.normalize(features, dim=-1), k)


def scipy_dense_connectivity():
    linalg = cpu_peer("scipy.linalg")

    def function(laplacians):
        options = {"subset_by_index": (1, 1), "check_finite": False}
        return _stacked([linalg.eigvalsh(each, **options)[0] for each in laplacians])

    return NumPyEntry(function, lambda graph: (list(graph.laplacian().numpy()),))


def scipy_sparse_connectivity():
    sparse, linalg = cpu_peer("scipy.sparse"), cpu_peer("scipy.sparse.linalg")

    def function(laplacians):
        options = {"k": 2, "which": "SA", "tol": 1e-3, "return_eigenvectors": False}
        return _stacked([linalg.eigsh(each, **options).max() - 1 for each in laplacians])

    def prepare(graph):  # ARPACK's tolerance is relative, so it gets no eigenvalue of 0
        return ([sparse.csr_array(each + np.eye(len(each))) for each in graph.laplacian().numpy()],)

    return NumPyEntry(function, prepare)
