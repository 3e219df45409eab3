"""The only serial part of a sequence: field, graph, field."""

from typing import Any

import torch
from torch import Tensor

from slotfuse.extension import launch
from slotfuse.graph import Graph
from slotfuse.ops.kernel_op import holds_data, kernel_op
from slotfuse.ops.knn import knn_graph, takes_knn_kernel, unit_workspace
from slotfuse.ops.laplacian import laplacian_apply
from slotfuse.reference.graph import word_count


def evolve_field(
    carried: Tensor, drives: Tensor, retention: float, alpha: float, neighbours: int
) -> tuple[Tensor, Graph]:
    """Every field of a sequence, and the `knn_graph` of each.

    ::

        F_0 = drives_0 + carried
        F_t = drives_t + retention F_{t-1} + alpha L(knn_graph(F_{t-1})) F_{t-1}

    On the kernels the loop is one call of the extension, and its backward keeps only the graphs.
    It is also one op under `torch.compile`, which would otherwise unroll it.

    Args:
        carried: ``[B, J, k]``, what the field before the sequence passes on.
        drives: ``[T, B, J, k]``, with T at least 1.

    Returns:
        The fields ``[T, B, J, k]`` and their T * B graphs in the same order.
    """
    as_one_op = torch.compiler.is_compiling() or takes_knn_kernel("knn_graph", carried, neighbours)
    run = _forward if as_one_op else _walk
    fields, bits, degrees = run(carried, drives, retention, alpha, neighbours)
    return fields, Graph(bits.flatten(0, 1), degrees.flatten(0, 1))


def _pass_on(source: Tensor, graph: Graph, x: Tensor, retention: float, alpha: float) -> Tensor:
    return source.add(x, alpha=retention).add_(laplacian_apply(graph, x), alpha=alpha)


def _walk(
    carried: Tensor, drives: Tensor, retention: float, alpha: float, neighbours: int
) -> tuple[Tensor, Tensor, Tensor]:
    first, *later = drives.unbind()
    fields = [first + carried]
    graphs = [knn_graph(fields[0], neighbours)]
    for drive in later:
        fields.append(_pass_on(drive, graphs[-1], fields[-1], retention, alpha))
        graphs.append(knn_graph(fields[-1], neighbours))
    bits = torch.stack([graph.bits for graph in graphs])
    return torch.stack(fields), bits, torch.stack([graph.degrees for graph in graphs])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.options = inputs[2:]
    ctx.save_for_backward(*output[1:])


def _gradients(ctx: Any, d_fields: Tensor, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    bits, degrees = ctx.saved_tensors
    d_drives = _backward(d_fields, bits, degrees, *ctx.options)
    return d_drives[0].clone(), d_drives, None, None, None


@kernel_op("evolve_field", save=_save, backward=_gradients)
def _forward(
    carried: Tensor, drives: Tensor, retention: float, alpha: float, neighbours: int
) -> tuple[Tensor, Tensor, Tensor]:
    fields = drives.new_empty(drives.shape)
    degrees = drives.new_empty(drives.shape[:3], dtype=torch.int32)
    bits = degrees.new_empty((*degrees.shape, word_count(drives.shape[2])))
    if holds_data(fields):
        if not takes_knn_kernel("knn_graph", carried, neighbours):
            return _walk(carried.contiguous(), drives.contiguous(), retention, alpha, neighbours)
        torch.add(drives[0], carried, out=fields[0])
        unit = unit_workspace(carried)
        launch("evolve_field", drives, retention, alpha, neighbours, unit, fields, bits, degrees)
    return fields, bits, degrees


@kernel_op("evolve_field_backward")
def _backward(
    d_fields: Tensor, bits: Tensor, degrees: Tensor, retention: float, alpha: float, neighbours: int
) -> Tensor:
    """The Laplacians are symmetric, so the gradient obeys the same recurrence, run backwards."""
    d_drives = d_fields.new_empty(d_fields.shape)
    if not holds_data(d_drives):
        return d_drives
    d_drives[-1] = d_fields[-1]
    if takes_knn_kernel("knn_graph", d_fields, neighbours):
        launch("evolve_field_backward", bits, degrees, d_fields, retention, alpha, d_drives)
    else:
        for t in reversed(range(len(d_fields) - 1)):
            graph = Graph(bits[t], degrees[t])
            d_drives[t] = _pass_on(d_fields[t], graph, d_drives[t + 1], retention, alpha)
    return d_drives
