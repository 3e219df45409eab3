"""`algebraic_connectivity`: how hard a graph is to cut in two."""

import torch
from torch import Tensor

from slotfuse.backend import takes_kernel
from slotfuse.extension import extension_toolkit, launch, workspace_size
from slotfuse.ops.graph import MAX_NODES, Graph, graph_arguments
from slotfuse.ops.kernel_op import holds_data, kernel_op
from slotfuse.reference import connectivity as reference


def algebraic_connectivity(graph: Graph) -> Tensor:
    """The second smallest eigenvalue of ``graph.laplacian()``, to within 1e-5.

    A disconnected graph gives exactly 0, also where the part that is cut off is a single node.
    Padding does not count, and a graph with fewer than two real nodes gives 0.
    Nothing waits for the device.

    Args:
        graph: B graphs, with J at least 2 unless they have a mask.

    Returns:
        float32 ``[B]``.
    """
    check = graph_arguments("algebraic_connectivity", graph)
    check.at_least(2 if graph.mask is None else 1, "J")

    limit = f"the kernel takes at most {MAX_NODES} nodes" if check["J"] > MAX_NODES else None
    if takes_kernel("algebraic_connectivity", graph.bits, toolkit=extension_toolkit, limit=limit):
        return _lanczos(graph.bits, graph.degrees, graph.mask)
    return reference.algebraic_connectivity(graph.bits, graph.degrees, graph.mask)


@kernel_op("algebraic_connectivity")
def _lanczos(bits: Tensor, degrees: Tensor, mask: Tensor | None) -> Tensor:
    batch, nodes = degrees.shape
    lambda2 = bits.new_empty((batch,), dtype=torch.float32)
    if holds_data(lambda2):
        size = workspace_size("connectivity_workspace", bits.device, nodes)
        workspace = bits.new_empty((batch, size), dtype=torch.uint8)
        launch("algebraic_connectivity", bits, degrees, mask, workspace, lambda2)
    return lambda2
