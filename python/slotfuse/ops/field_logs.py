"""`field_logs`: the two measures that the N-Transformer logs for each token. It is not public."""

from torch import Tensor

from slotfuse.backend import takes_kernel
from slotfuse.ops.arguments import Arguments
from slotfuse.ops.kernel_op import holds_data, kernel_op
from slotfuse.precision import wide_dtype
from slotfuse.reference import field_logs as reference


def field_logs(field: Tensor, adjacency: Tensor, scale: Tensor, lots: Tensor | None) -> Tensor:
    """How long a field's edges are, and how far its spread is from the preferred one.

    ::

        variation = sum_ij A_ij |x_i - x_j| / max(sum_ij A_ij, 1)
        penalty   = |scale| (mean_ij 2 (1 - cos(x_i, x_j)) - 0.8)^2

    Args:
        field: ``[B, J, F]``.
        adjacency: ``[B, J, J]`` or ``[1, J, J]``, with any weights.
        scale: a scalar.
        lots: ``[J]`` distinct numbers. The penalty is then over the 128 nodes with the highest.

    Returns:
        ``[B, 2]``, the variation and the penalty, in float32 or wider and without a gradient.
    """
    check = Arguments("field_logs")
    check.tensor("field", field, "B J F")
    check.tensor("adjacency", adjacency, "B J J", "1 J J")
    check.tensor("scale", scale, "")
    check.optional("lots", lots, "J")
    check.at_least(1, "J")
    compute = _forward if takes_kernel("field_logs", field) else reference.field_logs
    return compute(field.detach(), adjacency.detach(), scale.detach(), lots)


@kernel_op("field_logs")
def _forward(field: Tensor, adjacency: Tensor, scale: Tensor, lots: Tensor | None) -> Tensor:
    logs = field.new_empty((field.shape[0], 2), dtype=wide_dtype(field))
    if holds_data(logs):
        from slotfuse.triton_kernels import field_logs

        field_logs.forward(field, adjacency, scale, lots, logs)
    return logs
