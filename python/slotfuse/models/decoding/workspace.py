"""What outlives a call to `generate`: buffers, prepared weights and captured steps.

A CUDA graph holds addresses and numbers. So a workspace is used again only if the model's
`description` is unchanged, and its prepared weights are overwritten on every call. No version
counter is trusted, since fused optimizers and writes through ``.data`` leave those alone.

Workspaces are kept beside their model and hold none of its modules. They are therefore no part of
a copy, a pickle or a state dict, and they go when the model goes.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from slotfuse.cuda_graph import CapturedStep
from slotfuse.torch_internals import copy_each

R = TypeVar("R")

MAX_IDLE = 4
"""How many workspaces a model keeps. A call needs one to itself, for its own batch size."""

GRAPH_DEVICES = ("cuda",)

_CONSTANTS = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device})
_CONTAINERS = frozenset({dict, OrderedDict, set})
_idle: WeakKeyDictionary[nn.Module, list["Workspace"]] = WeakKeyDictionary()
_idle_lock = threading.RLock()


class Workspace:
    """The memory that a decoder's steps work in, and the graphs that were captured over it.

    Attributes:
        capture: Whether steps are captured.
        generator: The source of this call's random numbers, or None for the global one.
    """

    def __init__(
        self, model: Hashable, call: Hashable, device: torch.device, capture: bool
    ) -> None:
        self.made_for = model, call
        self.device = device
        self.capture = capture and device.type in GRAPH_DEVICES
        self.generator: torch.Generator | None = None
        self._tensors: dict[Hashable, Tensor] = {}
        self._weights: list[Tensor] = []
        self._graphs: dict[Hashable, CapturedStep[Any]] = {}
        self._running: list[Callable[[], Any]] = []  # a graph must not keep its step's model alive

    def buffer(self, name: Hashable, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """The tensor called `name`, as its last user left it, or at first zeros.

        It is at least as large as `shape`. Growing keeps the contents, and drops the graphs.
        """
        old = self._tensors.get(name)
        if old is not None:
            shape = tuple(map(max, shape, old.shape))
            if shape == old.shape:
                return old
        new = self._tensors[name] = torch.zeros(tuple(shape), dtype=dtype, device=self.device)
        if old is not None:
            new[tuple(map(slice, old.shape))] = old
            self._graphs.clear()
        return new

    def hold(self, prepared: R) -> R:
        """Move the tensors inside `prepared` to where the graphs read them. Call it once a call."""
        if not self.capture:
            return prepared
        fresh = list({id(x): x for x in _tensors_in(prepared)}.values())
        if not self._graphs or list(map(_layout, fresh)) != list(map(_layout, self._weights)):
            self._graphs.clear()
            self._weights = [x.detach() for x in fresh]
            return prepared
        pairs = zip(self._weights, fresh, strict=True)
        moved = [(kept, x) for kept, x in pairs if kept.data_ptr() != x.data_ptr()]
        copy_each([_unexpanded(kept) for kept, _ in moved], [_unexpanded(x) for _, x in moved])
        for kept, x in moved:
            x.data = kept
        return prepared

    def replay(self, name: Hashable, step: Callable[[], R]) -> R:
        """``step()``, from the graph called `name` where steps are captured.

        `step` may use the model's own tensors, buffers and held weights. It must read no device
        value on the host, and its result is overwritten by the next replay.
        """
        if not self.capture:
            return step()
        running = self._running
        if name not in self._graphs:
            self._graphs[name] = CapturedStep(lambda: running[0](), self.device, warmup=1)
        running.append(step)
        try:
            return self._graphs[name]()
        finally:
            running.clear()


@contextmanager
def borrowed(
    model: nn.Module, call: Hashable, device: torch.device, capture: bool
) -> Iterator[Workspace]:
    """A workspace that no one else is using. One that an error has interrupted is not kept."""
    if device.type not in GRAPH_DEVICES:  # making one takes less time than finding one
        yield Workspace(None, None, device, capture)
        return
    described, call = description(model), (call, device, capture)
    with _idle_lock:
        idle = _idle.setdefault(model, [])
        idle[:] = [each for each in idle if each.made_for[0] == described]
        fitting = [each for each in idle if each.made_for[1] == call]
        workspace = fitting[-1] if fitting else Workspace(described, call, device, capture)
        idle[:] = [each for each in idle if each is not workspace]
    # Should the model be moved during a stream, its graph must not read memory that was freed.
    in_use = [x.detach() for x in (*model.parameters(), *model.buffers())]
    yield workspace
    if device.type == "cuda":  # its next user may be on another CUDA stream
        torch.cuda.current_stream(device).synchronize()
    del in_use
    with _idle_lock:
        idle[:] = [*idle, workspace][-MAX_IDLE:]


def release(model: nn.Module) -> None:
    """Free the buffers, prepared weights and graphs that `model` keeps between generations."""
    with _idle_lock:
        _idle.pop(model, None)


def description(model: nn.Module) -> tuple[Any, ...]:
    """All that a step of `model` may depend on, but for the values inside its tensors."""
    return tuple([(type(module), _describe(vars(module), 4)) for module in model.modules()])


def _describe(value: Any, depth: int) -> Hashable:
    if type(value) in _CONSTANTS:
        return value
    if type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided:
        return value.data_ptr(), _layout(value)
    if depth and isinstance(value, dict):  # most of a module's are empty
        items = [item for item in value.items() if type(item[1]) not in _CONTAINERS or item[1]]
        return tuple([(key, _describe(x, depth - 1)) for key, x in items])
    if depth and isinstance(value, (list, tuple, set)):
        return tuple([_describe(x, depth - 1) for x in value])
    if depth and hasattr(value, "__dict__") and not (callable(value) or torch.is_tensor(value)):
        return _describe(vars(value), depth)  # such as a config
    return id(value)


def _layout(x: Tensor) -> Hashable:
    return x.shape, x.stride(), x.dtype, x.device


def _unexpanded(x: Tensor) -> Tensor:
    """`x` with each of its elements once, so that it can be written."""
    return x[tuple(slice(None if stride else 1) for stride in x.stride())] if 0 in x.stride() else x


def _tensors_in(value: Any) -> Iterator[Tensor]:
    """Those in sequences and in objects' attributes, but not a module's own."""
    if isinstance(value, Tensor):
        if not isinstance(value, nn.Parameter):
            yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _tensors_in(item)
    elif hasattr(value, "__dict__") and not isinstance(value, (nn.Module, type)):
        yield from _tensors_in(list(vars(value).values()))
