"""Plans: a kernel call that repeats is replayed from a recording, and decides nothing again.

A plan is looked up by everything that a launcher or Triton may base a decision on, which is the
call's signature. Tile settings are the exception: forcing one calls `forget_plans`.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from slotfuse.recording import record
from slotfuse.torch_internals import float32_matmul_precision

R = TypeVar("R")

MAX_PLANS = 256
"""How many signatures each function remembers. One more, and it starts afresh."""

OPTION_TYPES = frozenset({type(None), bool, int, float, str, torch.dtype})
"""What a planned function may be given besides tensors."""

_ALIGNMENT = 16  # Triton compiles a kernel apart for addresses that are multiples of this
_tables: list[dict[tuple[Any, ...], Callable[..., Any] | None]] = []


def planned(function: Callable[..., R]) -> Callable[..., R]:
    """`function`, recorded on its second call with a signature and replayed from the third.

    Waiting for the second call keeps sizes that never repeat from paying for a recording.
    """
    plans: dict[tuple[Any, ...], Callable[..., Any] | None] = {}  # None: seen once
    _tables.append(plans)

    def call(*args: Any) -> R:
        parts: list[Any] = [float32_matmul_precision()]
        for arg in args:
            if type(arg) in OPTION_TYPES:
                parts += (type(arg), arg)  # 1, 1.0 and True are equal, and compile differently
            else:
                alignment = arg.data_ptr() % _ALIGNMENT
                parts += (arg.shape, arg.stride(), arg.dtype, arg.device, alignment)
        signature = tuple(parts)

        plan = plans.get(signature)
        if plan is not None:
            return plan(*args)
        if signature in plans:
            result, replay = record(function, args)
            plans[signature] = replay or function
            return result
        if len(plans) >= MAX_PLANS:
            plans.clear()
        plans[signature] = None
        return function(*args)

    return call


def forget_plans() -> None:
    """Drop every plan. Call it after changing anything else that a launcher reads."""
    for plans in _tables:
        plans.clear()
