"""Arguments that the two scans share: packed sequences, initial states and process groups."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from slotfuse.ops.arguments import INTEGERS, Arguments
from slotfuse.ops.kernel_op import holds_data


def check_sequences(
    check: Arguments, cu_seqlens: Tensor | None, group: ProcessGroup | None = None
) -> slice | None:
    """Check `cu_seqlens` against the sizes B and T, and bind N, the number of sequences.

    Returns the tokens that belong to a sequence, as far as the host knows.
    """
    if group is not None and not isinstance(group, ProcessGroup):
        raise TypeError(f"{check.op}: group must be a ProcessGroup, got {type(group).__name__}")
    if cu_seqlens is None:
        check.sizes["N"] = check["B"]
        return None
    if group is not None:
        raise ValueError(f"{check.op}: pass cu_seqlens or group, got both")
    check.tensor("cu_seqlens", cu_seqlens, "N+1", dtypes=INTEGERS)
    if check["N+1"] < 2:
        raise ValueError(f"{check.op}: cu_seqlens must hold at least 2 offsets, got {check['N+1']}")
    if check["B"] != 1:
        raise ValueError(f"{check.op}: cu_seqlens needs a batch of 1, got B = {check['B']}")
    check.sizes["N"] = check["N+1"] - 1
    # Reading offsets from a GPU would stall it. There the kernels clamp them to 0..T.
    if cu_seqlens.is_cpu and not torch.compiler.is_compiling() and holds_data(cu_seqlens):
        offsets = [0, *cu_seqlens.tolist(), check["T"]]
        if offsets != sorted(offsets):
            raise ValueError(
                f"{check.op}: cu_seqlens must be ascending offsets within 0..T = {check['T']}, "
                f"got {cu_seqlens}"
            )
        return slice(offsets[1], offsets[-2])
    return None


def check_state_pair(check: Arguments, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    if not isinstance(state, (tuple, list)) or len(state) != 2:
        raise TypeError(
            f"{check.op}: initial_state must be a pair (keys, values), got {type(state).__name__}"
        )
    return state[0], state[1]


def per_sequence(check: Arguments, name: str, state: Tensor, layout: str) -> Tensor:
    """Check a state that is `layout` or one of those per sequence, and return the latter."""
    check.tensor(name, state, layout, f"N {layout}")
    return state.expand(check["N"], *state.shape) if state.ndim == len(layout.split()) else state
