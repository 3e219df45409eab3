"""`algebraic_connectivity`: how hard a graph is to cut in two."""

import torch
from torch import Tensor

from slotfuse.backend import takes_kernel
from slotfuse.extension import connectivity_workspace, cuda_toolkit, launch
from slotfuse.ops.graph import Graph, graph_arguments
from slotfuse.ops.kernel_op import holds_data, kernel_op
from slotfuse.reference import connectivity as reference

MAX_NODES = 65_536


def algebraic_connectivity(graph: Graph) -> Tensor:
    """The second smallest eigenvalue of ``graph.laplacian()``, to within 1e-5.

    A disconnected graph gives exactly 0, also where the part that is cut off is a single node.
    Nothing waits for the device.

    Args:
        graph: B graphs of at least 2 nodes.

    Returns:
        float32 ``[B]``.
    """
    check = graph_arguments("algebraic_connectivity", graph)
    check.at_least(2, "J")

    limit = f"the kernel takes at most {MAX_NODES} nodes" if check["J"] > MAX_NODES else None
    if takes_kernel("algebraic_connectivity", graph.bits, toolkit=cuda_toolkit, limit=limit):
        return _lanczos(graph.bits, graph.degrees)
    return reference.algebraic_connectivity(graph.bits, graph.degrees)


@kernel_op("algebraic_connectivity")
def _lanczos(bits: Tensor, degrees: Tensor) -> Tensor:
    batch, nodes = degrees.shape
    lambda2 = bits.new_empty((batch,), dtype=torch.float32)
    if holds_data(lambda2):
        workspace = bits.new_empty((batch, connectivity_workspace(nodes)), dtype=torch.uint8)
        launch("algebraic_connectivity", bits, degrees, workspace, lambda2)
    return lambda2
