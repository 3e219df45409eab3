"""`total_variation` and `synchrony`: means over the edges of a graph."""

from typing import Any

from torch import Tensor

from slotfuse.backend import needs_plain_backward, takes_kernel
from slotfuse.extension import extension_toolkit, launch
from slotfuse.ops.graph import Graph, graph_arguments, without_padding
from slotfuse.ops.kernel_op import holds_data, kernel_op
from slotfuse.precision import wide_dtype
from slotfuse.reference import edge_metrics as reference
from slotfuse.reference.hand_derived import plain_gradients


def total_variation(graph: Graph, x: Tensor) -> Tensor:
    """The mean distance between joined nodes. Coincident nodes give each other no gradient.

    ::

        sum_ij A_ij |x_i - x_j| / max(sum_ij A_ij, 1)

    Args:
        graph: B graphs of J nodes.
        x: ``[B, J, F]``.

    Returns:
        ``[B]`` in the dtype of `x`.
    """
    graph_arguments("total_variation", graph).tensor("x", x, "B J F")
    x = without_padding(graph, x)
    if takes_kernel("total_variation", x, toolkit=extension_toolkit):
        return _variation(graph.bits, graph.degrees, x)[0]
    return reference.total_variation(graph.bits, graph.degrees, x)


def synchrony(graph: Graph, x: Tensor) -> Tensor:
    """The mean cosine between joined nodes.

    ::

        sum_ij A_ij u_i . u_j / max(sum_ij A_ij, 1),  u = x / max(|x|, 1e-8)

    Args:
        graph: B graphs of J nodes.
        x: ``[B, J, F]``.

    Returns:
        ``[B]`` in the dtype of `x`.
    """
    graph_arguments("synchrony", graph).tensor("x", x, "B J F")
    x = without_padding(graph, x)
    if takes_kernel("synchrony", x, toolkit=extension_toolkit):
        return _synchrony(graph.bits, graph.degrees, x)[0]
    return reference.synchrony(graph.bits, graph.degrees, x)


def _new_wide(x: Tensor, rank: int) -> Tensor:
    """A value for each graph (rank 1) or each node (rank 2)."""
    return x.new_empty(x.shape[:rank], dtype=wide_dtype(x))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _, *for_backward = output
    ctx.mark_non_differentiable(*for_backward)
    ctx.save_for_backward(*inputs, *for_backward)


def _variation_gradients(ctx: Any, d_mean: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    bits, degrees, x, terms = ctx.saved_tensors
    if needs_plain_backward(d_mean):
        return plain_gradients(
            reference.total_variation, (bits, degrees, x), ctx.needs_input_grad, d_mean
        )
    return None, None, _variation_backward(bits, degrees, x, terms, d_mean)


@kernel_op("total_variation", save=_save, backward=_variation_gradients, any_order=True)
def _variation(bits: Tensor, degrees: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    mean, terms = x.new_empty(x.shape[:1]), _new_wide(x, 1)
    if holds_data(mean):
        launch("total_variation", bits, degrees, x, _new_wide(x, 2), terms, mean)
    return mean, terms


@kernel_op("total_variation_backward")
def _variation_backward(
    bits: Tensor, degrees: Tensor, x: Tensor, terms: Tensor, d_mean: Tensor
) -> Tensor:
    d_x = x.new_empty(x.shape)
    if holds_data(d_x):
        launch("total_variation_backward", bits, degrees, x, terms, d_mean, d_x)
    return d_x


def _synchrony_gradients(ctx: Any, d_mean: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    bits, degrees, x, inverse_norms, row_sums, terms = ctx.saved_tensors
    if needs_plain_backward(d_mean):
        return plain_gradients(
            reference.synchrony, (bits, degrees, x), ctx.needs_input_grad, d_mean
        )
    return None, None, _synchrony_backward(bits, degrees, x, inverse_norms, row_sums, terms, d_mean)


@kernel_op("synchrony", save=_save, backward=_synchrony_gradients, any_order=True)
def _synchrony(bits: Tensor, degrees: Tensor, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    mean, terms = x.new_empty(x.shape[:1]), _new_wide(x, 1)
    inverse_norms, row_sums = _new_wide(x, 2), _new_wide(x, 2)
    if holds_data(mean):
        launch("synchrony", bits, degrees, x, inverse_norms, row_sums, terms, mean)
    return mean, inverse_norms, row_sums, terms


@kernel_op("synchrony_backward")
def _synchrony_backward(
    bits: Tensor,
    degrees: Tensor,
    x: Tensor,
    inverse_norms: Tensor,
    row_sums: Tensor,
    terms: Tensor,
    d_mean: Tensor,
) -> Tensor:
    d_x = x.new_empty(x.shape)
    if holds_data(d_x):
        launch("synchrony_backward", bits, degrees, x, inverse_norms, row_sums, terms, d_mean, d_x)
    return d_x
