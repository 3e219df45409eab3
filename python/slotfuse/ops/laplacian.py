"""The normalised Laplacian, as a dense matrix and as an operator."""

from typing import Any

import torch
from torch import Tensor

from slotfuse.backend import needs_plain_backward, takes_kernel
from slotfuse.extension import extension_toolkit, launch
from slotfuse.ops.arguments import Arguments
from slotfuse.ops.graph import Graph, graph_arguments, without_padding
from slotfuse.ops.kernel_op import holds_data, kernel_op
from slotfuse.precision import wide_dtype
from slotfuse.reference import laplacian as reference
from slotfuse.reference.hand_derived import plain_gradients


def normalized_laplacian(adjacency: Tensor) -> Tensor:
    """The Laplacian of a dense, weighted graph.

    ::

        L = I - S A S,  S = diag(row sums of A + 1e-8) ^ -1/2

    Args:
        adjacency: ``[B, J, J]`` of weights that are not negative. It need not be symmetric.

    Returns:
        ``[B, J, J]`` in the same dtype. An isolated node has the row of the identity.
    """
    check = Arguments("normalized_laplacian")
    check.tensor("adjacency", adjacency, "B J J")
    if takes_kernel("normalized_laplacian", adjacency, toolkit=extension_toolkit):
        return _dense(adjacency)[0]
    return reference.normalized_laplacian(adjacency)


def laplacian_apply(graph: Graph, x: Tensor) -> Tensor:
    """``graph.laplacian() @ x`` without the dense matrix.

    ::

        y_i = x_i - sum_j A_ij x_j / sqrt(degree_i degree_j)

    Args:
        graph: B graphs of J nodes.
        x: ``[B, J, F]``.

    Returns:
        ``[B, J, F]`` in the dtype of `x`, with zeros for padding.
    """
    graph_arguments("laplacian_apply", graph).tensor("x", x, "B J F")
    x = without_padding(graph, x)
    if takes_kernel("laplacian_apply", x, toolkit=extension_toolkit):
        y = _apply(graph.bits, graph.degrees, x)
    else:
        y = reference.laplacian_apply(graph.bits, graph.degrees, x)
    # The gradient of padding may be NaN too, which a dense product would pass to every real node.
    return without_padding(graph, y) if torch.is_grad_enabled() else y


def _save_dense(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*inputs, output[1])


def _dense_gradients(ctx: Any, d_laplacian: Tensor, _: None) -> tuple[Tensor | None, ...]:
    adjacency, scales = ctx.saved_tensors
    if needs_plain_backward(d_laplacian):
        return plain_gradients(reference.normalized_laplacian, [adjacency], [True], d_laplacian)
    return (_dense_backward(adjacency, scales, d_laplacian),)


@kernel_op("normalized_laplacian", save=_save_dense, backward=_dense_gradients, any_order=True)
def _dense(adjacency: Tensor) -> tuple[Tensor, Tensor]:
    laplacian = adjacency.new_empty(adjacency.shape)
    scales = adjacency.new_empty(adjacency.shape[:2], dtype=wide_dtype(adjacency))
    if holds_data(laplacian):
        launch("normalized_laplacian", adjacency, scales, laplacian)
    return laplacian, scales


@kernel_op("normalized_laplacian_backward")
def _dense_backward(adjacency: Tensor, scales: Tensor, d_laplacian: Tensor) -> Tensor:
    d_adjacency = adjacency.new_empty(adjacency.shape)
    if holds_data(d_adjacency):
        sums = scales.new_empty(scales.shape)
        launch("normalized_laplacian_backward", adjacency, scales, d_laplacian, sums, d_adjacency)
    return d_adjacency


def _save_graph(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:2])


def _apply_gradients(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
    bits, degrees = ctx.saved_tensors
    apply = reference.laplacian_apply if needs_plain_backward(d_y) else _apply
    return None, None, apply(bits, degrees, d_y)  # L is symmetric


@kernel_op("laplacian_apply", save=_save_graph, backward=_apply_gradients, any_order=True)
def _apply(bits: Tensor, degrees: Tensor, x: Tensor) -> Tensor:
    y = x.new_empty(x.shape)
    if holds_data(y):
        launch("laplacian_apply", bits, degrees, x, y)
    return y
