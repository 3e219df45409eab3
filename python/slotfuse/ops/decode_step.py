"""`decode_step`: all that a CDM block does between its two products, for one token of each row."""

import torch
from torch import Tensor

from slotfuse.backend import takes_kernel
from slotfuse.ops.arguments import INTEGERS, Arguments
from slotfuse.ops.kernel_op import holds_data, kernel_op
from slotfuse.precision import wide_dtype
from slotfuse.reference import decode_step as reference

MAX_HEAD_SIZE = 256
MAX_SLOTS = 128


def decode_step(
    qkv: Tensor,
    route_logits: Tensor,
    eta_logits: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor,
    keys: Tensor,
    values: Tensor,
    slot_keys: Tensor,
    slot_values: Tensor,
    *,
    rate_logits: Tensor | None = None,
    frozen: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attention over a cache and over slots, both of which the token then joins, in place.

    For each row, with p its position and the two halves of `qkv` as q, k, v and q', k', v'::

        keys[p], values[p] = rope(k), v
        out[0] = softmax(rope(q) keys[:p + 1]^T / sqrt(D)) values[:p + 1]
        out[1] = softmax(q' slot_keys^T / sqrt(D)) slot_values
        gates = softmax(route_logits) sigmoid(eta_logits)
        write = gates sigmoid(rate_logits)
        slot_keys += write (k' - slot_keys), and likewise slot_values

    There is no derivative. The cache beyond p is never read, and costs nothing.

    Args:
        qkv: ``[B, 2, H + 2 G, D]``. Each of G heads of keys and values serves H / G query heads.
        route_logits, eta_logits: ``[B, M]`` and ``[B, 1]``.
        cos, sin: ``[N, D/2]``, the rotary tables.
        positions: ``[B]``. One outside the cache or the tables gives NaN and stores no key.
        keys, values: ``[B, P, G, D]``, in the dtype of `qkv`.
        slot_keys, slot_values: ``[B, M, G, D]``, in float32 or wider.
        rate_logits: ``[M]``. Without them, ``write = gates``.
        frozen: ``[B]``, true for rows whose slots stay as they are.

    Returns:
        ``out``, ``[B, 2, H, D]`` in the dtype of `qkv`, and ``gates``, ``[B, M]`` like the slots.
    """
    check, wide = Arguments("decode_step"), (torch.float32, torch.float64)
    check.tensor("qkv", qkv, "B 2 H+2G D")
    check.tensor("keys", keys, "B P G D", dtypes=(qkv.dtype,))
    check.tensor("values", values, "B P G D", dtypes=(qkv.dtype,))
    check.tensor("slot_keys", slot_keys, "B M G D", dtypes=wide)
    check.tensor("slot_values", slot_values, "B M G D", dtypes=(slot_keys.dtype,))
    check.at_least(1, "P", "M", "G", "D")
    size, groups = check["D"], check["G"]
    heads = check["H+2G"] - 2 * groups
    if size % 2 or heads < 1 or heads % groups:
        raise ValueError(
            f"{check.op}: D must be even and H a multiple of G, got D={size}, H={heads}, G={groups}"
        )
    check.sizes["D/2"] = size // 2
    check.tensor("route_logits", route_logits, "B M")
    check.tensor("eta_logits", eta_logits, "B 1")
    check.tensor("cos", cos, "N D/2")
    check.tensor("sin", sin, "N D/2")
    check.at_least(1, "N")
    check.tensor("positions", positions, "B", dtypes=INTEGERS)
    check.optional("rate_logits", rate_logits, "M")
    check.optional("frozen", frozen, "B", dtypes=(torch.bool,))

    state = keys, values, slot_keys, slot_values
    inputs = qkv, route_logits, eta_logits, cos, sin, positions, *state, rate_logits, frozen
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs):
        raise RuntimeError(f"{check.op} has no derivative; call it under torch.no_grad()")
    limit = None
    if size > MAX_HEAD_SIZE or check["M"] > MAX_SLOTS:
        limit = f"the kernel takes head sizes up to {MAX_HEAD_SIZE} and up to {MAX_SLOTS} slots"
    step = _step if takes_kernel(check.op, qkv, limit=limit) else reference.decode_step
    return step(*inputs)


@kernel_op("decode_step", changes=("keys", "values", "slot_keys", "slot_values"))
def _step(
    qkv: Tensor,
    route_logits: Tensor,
    eta_logits: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor,
    keys: Tensor,
    values: Tensor,
    slot_keys: Tensor,
    slot_values: Tensor,
    rate_logits: Tensor | None,
    frozen: Tensor | None,
) -> tuple[Tensor, Tensor]:
    batch, _, packed, size = qkv.shape
    out = qkv.new_empty(batch, 2, packed - 2 * keys.shape[2], size)
    gates = qkv.new_empty(route_logits.shape, dtype=wide_dtype(qkv, slot_keys))
    if holds_data(out):
        from slotfuse.triton_kernels import decode_step as kernels

        attention = cos, sin, positions, keys, values
        memory = route_logits, eta_logits, rate_logits, frozen, slot_keys, slot_values, gates
        kernels.step(qkv, attention, memory, out)
    return out, gates
