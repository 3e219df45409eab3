"""`evolve_field`: features that move along their own neighbour graph, step after step."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor

from slotfuse.backend import needs_plain_backward
from slotfuse.extension import launch
from slotfuse.ops.arguments import Arguments
from slotfuse.ops.graph import Graph, check_node_count
from slotfuse.ops.kernel_op import holds_data, kernel_op
from slotfuse.ops.knn import check_neighbours, takes_knn_kernel, unit_workspace
from slotfuse.precision import wide_dtype
from slotfuse.reference import field as reference
from slotfuse.reference.graph import word_count


def evolve_field(
    carried: Tensor, drives: Tensor, retention: float, alpha: float, k: int
) -> tuple[Tensor, Graph]:
    """Every field of a sequence, and the `knn_graph` of each. Time is the first dimension.

    ::

        x_0 = drives_0 + carried
        x_t = drives_t + retention x_{t-1} + alpha L(knn_graph(x_{t-1}, k)) x_{t-1}

    Args:
        carried: ``[B, J, F]``, what the field before the sequence passes on.
        drives: ``[T, B, J, F]``, with T at least 1.
        k: the neighbours that a node chooses, from 1 to J - 1.

    Returns:
        The fields ``[T, B, J, F]`` in float32 or wider, and their T * B graphs in the same order.
    """
    check = Arguments("evolve_field")
    check.tensor("carried", carried, "B J F")
    check.tensor("drives", drives, "T B J F")
    check.at_least(1, "T")
    check_neighbours(check, k)
    check_node_count("evolve_field", check["J"])
    for name, value in (("retention", retention), ("alpha", alpha)):
        if not isinstance(value, (Real, torch.SymFloat, torch.SymInt)):
            raise TypeError(f"evolve_field: {name} must be a number, got {type(value).__name__}")

    wide = wide_dtype(carried, drives)
    arguments = carried.to(wide), drives.to(wide), retention, alpha, k
    on_kernel = takes_knn_kernel("evolve_field", drives, k)
    # The compiler would unroll the reference's loop, so it sees one op on either backend.
    if on_kernel or torch.compiler.is_compiling():
        fields, bits, degrees = _forward(*arguments, on_kernel)
    else:
        fields, bits, degrees = reference.evolve_field(*arguments)
    return fields, Graph(bits.flatten(0, 1), degrees.flatten(0, 1))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _, _, retention, alpha, _, on_kernel = inputs
    ctx.options = retention, alpha, on_kernel
    _, bits, degrees = output
    ctx.save_for_backward(bits, degrees)


def _gradients(ctx: Any, d_fields: Tensor, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    if needs_plain_backward(d_fields):
        bits, degrees = ctx.saved_tensors
        d_drives = reference.evolve_field_backward(d_fields, bits, degrees, *ctx.options[:2])
    else:
        d_drives = _backward(d_fields, *ctx.saved_tensors, *ctx.options)
    return d_drives[0].clone(), d_drives, None, None, None, None


@kernel_op("evolve_field", save=_save, backward=_gradients, any_order=True)
def _forward(
    carried: Tensor, drives: Tensor, retention: float, alpha: float, k: int, on_kernel: bool
) -> tuple[Tensor, Tensor, Tensor]:
    fields = drives.new_empty(drives.shape)
    degrees = drives.new_empty(drives.shape[:3], dtype=torch.int32)
    bits = degrees.new_empty((*degrees.shape, word_count(drives.shape[2])))
    if holds_data(fields):
        if not on_kernel:
            carried, drives = carried.contiguous(), drives.contiguous()
            return reference.evolve_field(carried, drives, retention, alpha, k)
        torch.add(drives[0], carried, out=fields[0])
        unit = unit_workspace(carried)
        launch("evolve_field", drives, retention, alpha, k, unit, fields, bits, degrees)
    return fields, bits, degrees


@kernel_op("evolve_field_backward")
def _backward(
    d_fields: Tensor, bits: Tensor, degrees: Tensor, retention: float, alpha: float, on_kernel: bool
) -> Tensor:
    d_drives = d_fields.new_empty(d_fields.shape)
    if holds_data(d_drives):
        if not on_kernel:
            d_fields = d_fields.contiguous()
            return reference.evolve_field_backward(d_fields, bits, degrees, retention, alpha)
        d_drives[-1] = d_fields[-1]
        launch("evolve_field_backward", bits, degrees, d_fields, retention, alpha, d_drives)
    return d_drives
