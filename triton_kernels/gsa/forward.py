"""The forward kernels. `carry` runs between them.

S' = 2^total S + (write * decay_to_end)^T [k, v]
p  = softmax(scale * score(q, k))               out = mix(p, v)
"""

import triton
import triton.language as tl

from slotfuse.triton_kernels.gsa.chunk import Chunk, locate, store_slots
from slotfuse.triton_kernels.gsa.decay import Gates, decay_to_end, is_sharp, load_gates
from slotfuse.triton_kernels.gsa.reads import deposit, mix, score
from slotfuse.triton_kernels.products import softmax_over_slots


@triton.jit(do_not_specialize=["T", "N"])
def own_states_kernel(
    k: tl.tuple,
    v: tl.tuple,
    write: tl.tuple,
    log_keep: tl.tuple,
    key_states: tl.tuple,
    value_states: tl.tuple,
    decays_out: tl.tensor,
    cu_seqlens: tl.tuple | None,
    T: tl.tensor,
    N: tl.tensor,
    S: tl.constexpr,
) -> None:
    chunk = locate(cu_seqlens, T, N, S)
    if chunk.length > 0:
        gates = load_gates(write, log_keep, chunk, S)
        slots = tl.arange(0, S.slots)
        decays_out += (chunk.boundary.to(tl.int64) * S.G + chunk.group) * S.M
        tl.store(decays_out + slots, tl.exp2(gates.total), slots < S.M)
        decay = decay_to_end(gates)
        deposit(write, decay, k, key_states, chunk.boundary + 1, chunk, 1, S.Dk, S)
        deposit(write, decay, v, value_states, chunk.boundary + 1, chunk, 1, S.Dv, S)


@triton.jit
def _attend(
    tensors: tl.tuple,
    scale: tl.tensor,
    chunk: Chunk,
    gates: Gates,
    S: tl.constexpr,
    SHARP: tl.constexpr,
) -> None:
    q, k, v, key_states, value_states, out, probs_out = tensors
    for head in range(chunk.group * S.R, (chunk.group + 1) * S.R):
        logits = scale * score(q, head, k, key_states, chunk, gates, S.Dk, S, SHARP)
        probs = softmax_over_slots(logits, S.M)
        store_slots(probs_out, chunk, head, probs, S)
        mix(probs, head, v, value_states, out, chunk, gates, S.Dv, S, SHARP)


@triton.jit(do_not_specialize=["T", "N"])
def output_kernel(
    tensors: tl.tuple,
    write: tl.tuple,
    log_keep: tl.tuple,
    scale: tl.float64,
    cu_seqlens: tl.tuple | None,
    T: tl.tensor,
    N: tl.tensor,
    S: tl.constexpr,
) -> None:
    chunk = locate(cu_seqlens, T, N, S)
    if chunk.length > 0:
        gates = load_gates(write, log_keep, chunk, S)
        if is_sharp(gates):
            _attend(tensors, tl.full((), scale, S.math.wide), chunk, gates, S, True)
        else:
            _attend(tensors, tl.full((), scale, S.math.wide), chunk, gates, S, False)
