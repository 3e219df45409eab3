"""The products with a chunk's slots, none of which builds them.

Keys and values enter alike, and so do outputs and gradients:

    score(q, k)  -> scores         score(do, v)  -> d_probs
    mix(p, v)    -> out            mix(dz, k)    -> dq
"""

import triton
import triton.language as tl

from slotfuse.triton_kernels.gsa.decay import LOG2_E, Gates, visible
from slotfuse.triton_kernels.gsa.dots import deposit, slot_dot, tall_dot, wide_dot
from slotfuse.triton_kernels.gsa.span import Chunk, load_parts, per_token
from slotfuse.triton_kernels.products import dot


@triton.jit
def score(
    queries: tl.tensor,
    tokens: tl.tensor,
    state: tl.tensor,
    gates: Gates,
    PRECISE: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    """Each query's dot product with each slot as it reads it, [C, M]."""
    pairs = visible(dot(queries, tokens.T, S.math), S)  # [C, C]
    with_state = slot_dot(queries, state.T, None, PRECISE, S)
    return gates.rise * slot_dot(pairs, gates.written, with_state, False, S)


@triton.jit
def mix(
    weights: tl.tensor, tokens: tl.tensor, state: tl.tensor, gates: Gates, S: tl.constexpr
) -> tl.tensor:
    """Each token's sum of the slots as it reads them, [C, cols]. `weights` include `rise`."""
    reach = visible(dot(weights, gates.written.T, S.math), S)  # [C, C]: of token j to token t
    return wide_dot(reach, tokens, wide_dot(weights, state, None, S), S)


@triton.jit
def advance(
    state: tl.tensor, tokens: tl.tensor, gates: Gates, FOR_MIX: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """The state after the chunk. Warps share it by columns for `mix`, and by slots for `score`."""
    if FOR_MIX:
        state = tall_dot(tokens.T, gates.written, state.T, S).T
    else:
        state = deposit(state, gates.written, tokens, False, S)
    return gates.kept[:, None] * state


@triton.jit
def as_logits(scores: tl.tensor, scale: tl.float64, S: tl.constexpr) -> tl.tensor:
    """The softmax's input, in bits. The slots that pad a tile get no attention."""
    logits = scores * (tl.full((), scale, S.math.wide) * LOG2_E)
    if S.slots > S.M:
        logits = tl.where(tl.arange(0, S.slots)[None, :] < S.M, logits, -float("inf"))
    return logits


@triton.jit
def load_attention(
    attention: tl.tuple, scale: tl.float64, chunk: Chunk, head: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """The scores that the forward stored, and their softmax, [C, M] each."""
    scores = load_parts(attention.scores, chunk, head, S)
    pointers, inside = per_token(attention.log_sums, chunk, head, S)
    return scores, tl.exp2(as_logits(scores, scale, S) - tl.load(pointers, inside, 0)[:, None])
