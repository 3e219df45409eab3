"""The numerical probe: a stand-in runs with its own methods and with ours."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from slotfuse.backend import use_backend
from slotfuse.models.decoding import seeded
from slotfuse.patching.classes import swap, swap_back
from slotfuse.patching.kind import Call, Kind, own_names

CPU = torch.device("cpu")

# A gradient far below the largest is rounding noise, so errors count against this much of that.
_NOISE_FLOOR = 1e-2


class Outcome(NamedTuple):
    outputs: list[Any]
    gradients: list[Tensor | None]


@contextmanager
def probing() -> Iterator[None]:
    """The same conditions whatever the caller has set up, whose random state is left alone."""
    dtype, onednn = torch.get_default_dtype(), torch.backends.mkldnn.enabled
    torch.set_default_dtype(torch.float32)
    # oneDNN may have been allowed to round float32 products to bfloat16.
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    try:
        with (
            seeded(0, CPU),
            CPU,
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            use_backend("reference"),
        ):
            yield
    finally:
        torch.set_default_dtype(dtype)
        torch.backends.mkldnn.enabled = onednn


def disagreement(
    stand_in: nn.Module, kind: Kind, calls: Sequence[Call], replaced: frozenset[str]
) -> str | None:
    """How our methods differ from the stand-in's: in training, with gradients, or in evaluation."""
    for call in calls:
        for training in (True, False) if call.gradients else (False,):
            problem = _compare(stand_in, kind, call, replaced, training)
            if problem is not None:
                return f"its {call.method} {problem}"
    return None


def _compare(
    stand_in: nn.Module, kind: Kind, call: Call, replaced: frozenset[str], training: bool
) -> str | None:
    state = _state(stand_in)
    try:
        expected = _run(stand_in, call, training)
    except Exception as error:  # the user's code may raise anything
        return None if call.raises_in_original else f"fails on the probe with {_brief(error)}"
    changed = [name for name, mark in _state(stand_in).items() if state.get(name) != mark]
    if changed:
        return f"changes {', '.join(sorted(changed))}, which the original's does not"

    swap(stand_in, kind.ours, replaced, kind.attach(stand_in))
    try:
        actual = _run(stand_in, call, training)
    except Exception as error:
        return f"has no fused form for this module: {_brief(error)}"
    finally:
        swap_back(stand_in)

    if len(actual.outputs) != len(expected.outputs):
        return "returns other values than the original's"
    outputs = zip(actual.outputs, expected.outputs, strict=True)
    if not all(_agree(*pair, call.tolerance) for pair in outputs):
        return "gives other results than the original's"
    if not _gradients_agree(actual.gradients, expected.gradients, call.tolerance):
        return "gives other gradients than the original's"
    return None


def _run(module: nn.Module, call: Call, training: bool) -> Outcome:
    inputs = [x for x in _leaves((call.args, call.kwargs)) if _is_tracked(x)]
    inputs += module.parameters()
    module.train(training)
    with seeded(1, CPU), torch.set_grad_enabled(training):
        outputs = list(_leaves(getattr(module, call.method)(*call.args, **call.kwargs)))
    tracked = {place: x for place, x in enumerate(outputs) if training and _is_tracked(x)}
    directions = [
        torch.randn(x.shape, generator=torch.Generator().manual_seed(place))
        for place, x in tracked.items()
    ]
    torch.autograd.backward(list(tracked.values()), directions)
    gradients = [x.grad for x in inputs]
    for x in inputs:
        x.grad = None
    return Outcome(outputs, gradients)


def _leaves(value: Any) -> Iterator[Any]:
    """The values inside containers, and the keys under which they stand."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        value = [(key, value[key]) for key in sorted(value)]
    if isinstance(value, (list, tuple)):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _is_tracked(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _agree(actual: Any, expected: Any, tolerance: float) -> bool:
    if isinstance(actual, float) and isinstance(expected, float):
        return abs(actual - expected) <= tolerance * max(abs(expected), 1)
    if not (isinstance(actual, Tensor) and isinstance(expected, Tensor)):
        return type(actual) is type(expected) and actual == expected
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if not expected.is_floating_point():
        return torch.equal(actual, expected)
    return _size(actual - expected) <= tolerance * max(_size(expected), _NOISE_FLOOR)


def _gradients_agree(
    actual: Sequence[Tensor | None], expected: Sequence[Tensor | None], tolerance: float
) -> bool:
    sizes = [_size(gradient) for gradient in expected]
    floor = _NOISE_FLOOR * max(sizes, default=0)
    for ours, theirs, size in zip(actual, expected, sizes, strict=True):
        error = _size(ours) + size if ours is None or theirs is None else _size(ours - theirs)
        if not error <= tolerance * max(size, floor):
            return False
    return True


def _size(x: Tensor | None) -> float:
    return 0.0 if x is None else float(x.detach().norm())


def _state(module: nn.Module) -> dict[str, tuple[Any, ...]]:
    """A mark of each attribute, which changes if it is assigned, written to or appended to."""
    values = {name: getattr(module, name) for name in own_names(module)}
    return {
        name: (
            value if isinstance(value, (int, float)) else id(value),
            value._version if isinstance(value, Tensor) else None,
            len(value) if isinstance(value, (list, dict, set)) else None,
        )
        for name, value in values.items()
    }


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0]
