"""The modes in which a step runs. A stream enters them for each step, and never across a yield."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import copy
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn

from slotfuse.backend import current_backend, use_backend
from slotfuse.nn.fusion import can_capture
from slotfuse.torch_internals import float32_matmul_precision

# For each model in training mode that is taking steps, how many, and which modules were switched.
_evaluating: WeakKeyDictionary[nn.Module, tuple[int, WeakSet[nn.Module]]] = WeakKeyDictionary()
_evaluating_lock, _global_random_lock = threading.RLock(), threading.RLock()


class Modes:
    """No gradients and no dropout, with the autocast and backend of the moment of the call."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model, self._parts, self._device = model, list(model.modules()), device
        self.capture = can_capture(model)
        with _autocast_around_forward(model) or nullcontext():
            self._mixed = torch.is_autocast_enabled(device.type)
            self._dtype = torch.get_autocast_dtype(device.type)
        self._backend = current_backend()
        self.key = self._mixed and self._dtype, self._backend, float32_matmul_precision()

    @contextmanager
    def entered(self) -> Iterator[None]:
        same_backend = current_backend() == self._backend
        with (
            torch.inference_mode(False),  # or no later call outside it could write the buffers
            torch.no_grad(),
            # A graph would go on reading autocast's copy of a weight, after that has been freed.
            torch.autocast(self._device.type, self._dtype, self._mixed, not self.capture),
            nullcontext() if same_backend else use_backend(self._backend),  # type: ignore[arg-type]
            self._in_eval_mode(),
        ):
            yield

    @contextmanager
    def _in_eval_mode(self) -> Iterator[None]:
        """The last thread to leave gives the modules their modes back."""
        with _evaluating_lock:
            users, switched = _evaluating.get(self._model) or (0, WeakSet())
            for module in self._parts:
                if module.training:
                    vars(module)["training"] = False
                    switched.add(module)
            _evaluating[self._model] = users + 1, switched
        try:
            yield
        finally:
            with _evaluating_lock:
                users, switched = _evaluating.pop(self._model)
                if users > 1:
                    _evaluating[self._model] = users - 1, switched
                else:
                    for module in switched:
                        vars(module)["training"] = True


@contextmanager
def as_global(generator: torch.Generator | None) -> Iterator[None]:
    """Let `generator` stand in for its device's global one, which is left as it was."""
    if generator is None:
        yield
        return
    device = generator.device
    default = torch.default_generator
    if device.type != "cpu":
        module = torch.get_device_module(device)
        current = module.current_device()  # which also makes the generators
        default = module.default_generators[current if device.index is None else device.index]
    with _global_random_lock:
        outer = default.get_state()
        default.set_state(generator.get_state())
        try:
            yield
        finally:
            generator.set_state(default.get_state())
            default.set_state(outer)


def seeded(seed: int, device: torch.device) -> AbstractContextManager[None]:
    """A context whose random draws on `device` depend on `seed` alone."""
    return as_global(torch.Generator(device).manual_seed(seed))


def _autocast_around_forward(model: nn.Module) -> torch.autocast | None:
    """The one that accelerate's ``unwrap_model`` leaves, since steps do not call ``forward``."""
    wrapper = vars(model).get("forward")
    while wrapper is not None:
        for cell in getattr(wrapper, "__closure__", None) or ():
            if isinstance(found := cell.cell_contents, torch.autocast):
                return copy(found)  # entering one changes it
        wrapper = getattr(wrapper, "__wrapped__", None)
    return None
