"""Records one run of a function that allocates tensors and launches kernels, as straight code.

Such a function spends its time deciding things that follow from its arguments' shapes, strides and
dtypes. A recording keeps only what it then did. For `rms_norm`, with `c` for constants::

    def replay(t0, t1, t2, t3):
        t4 = t0.new_empty(8, 64)
        c0((t0, 64, 1), None, (t1, 1), (t4, 64, 1), ...)  # the compiled kernel
        return t4

Anything that is not known to be safe to repeat spoils the recording. The function then keeps
running as it is written, which is slower and just as right.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# The calls of PyTorch that a recording understands, by name. Views are recognised by their memory.
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_QUESTIONS_ABOUT_LAYOUT = {
    *("__get__", "__len__", "dim", "element_size", "is_contiguous", "is_floating_point"),
    *("numel", "promote_types", "size", "stride", "sym_max", "sym_min"),
}
# The layout and dtype of their results do not depend on values, or on autocast.
_COMPUTATIONS = {
    *("add", "clone", "contiguous", "copy_", "fill_", "flatten", "new_zeros", "reshape", "to"),
    *("zero_", "zeros", "zeros_like"),
}
_COMPUTATIONS_INTO_OUT = {"addmm", "mm", "sum"}  # autocast leaves a call with out= alone

RECORDING: ContextVar["Recording | None"] = ContextVar("recording", default=None)
"""The recording that this thread is making, to which a launcher reports its launches."""


class Recorded(NamedTuple):
    """What `record` returns."""

    result: Any
    replay: Callable[..., Any] | None  # None if the run cannot be repeated


def record(function: Callable[..., Any], args: Sequence[Any]) -> Recorded:
    """Call `function`. The replay serves other tensors of the same layout, and the same numbers."""
    # Each argument becomes an object of its own, since one tensor may have been passed twice.
    args = [arg.detach() if isinstance(arg, Tensor) else arg for arg in args]
    recording = Recording(args)
    token = RECORDING.set(recording)
    try:
        with recording:
            result = function(*args)
    finally:
        RECORDING.reset(token)
    return Recorded(result, recording.finish(result))


class _Known(NamedTuple):
    """A tensor that the replay can produce."""

    tensor: Tensor  # held, so that its id stays its own
    code: str
    start: str  # code for any tensor of this dtype that starts at the same address


class Recording(TorchFunctionMode):
    """Sees each call of PyTorch, and writes the lines of the replay."""

    def __init__(self, args: Sequence[Any]) -> None:
        self._inputs = [f"t{index}" for index in range(len(args))]
        self._known = {
            id(arg): _Known(arg, name, name)
            for arg, name in zip(args, self._inputs, strict=True)
            if isinstance(arg, Tensor)
        }
        self._lines: list[str] = []
        self._constants: dict[str, Any] = {}
        self._watching = True
        self._spoiled = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Ignore what a launch itself asks of PyTorch. Call `add_launch` inside this block."""
        self._watching = False
        try:
            yield
        finally:
            self._watching = True

    def add_launch(
        self, launch: Callable[..., Any], args: Sequence[Any], *, addresses: bool = False
    ) -> None:
        """Have the replay call ``launch(*args)``, which uses only each tensor's address and dtype.

        So a view can be replaced by the tensor that it starts with. With `addresses`, `launch`
        gets the ``data_ptr()`` of each tensor.
        """
        form = "{0.start}.data_ptr()" if addresses else "{0.start}"
        self._lines.append(self._call(launch, args, {}, form))

    def finish(self, result: Any) -> Callable[..., Any] | None:
        """The replay, as a function that returns its own `result`."""
        lines = [*self._lines, f"return {self._code(result)}"]
        if self._spoiled:
            return None
        source = "\n    ".join([f"def replay({', '.join(self._inputs)}):", *lines])
        exec(compile(source, "<slotfuse replay>", "exec"), self._constants)
        return self._constants.pop("replay")

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._watching and not self._spoiled:
            self._note(func, args, kwargs or {}, result)
        return result

    def _note(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        name = getattr(func, "__name__", None)
        parts = result if isinstance(result, (tuple, list)) else [result]
        # A further tensor could be an index or a size, which is a value, or be written to.
        of_layout_alone = not _holds_tensor([args[1:], kwargs])
        if name in _ALLOCATIONS and of_layout_alone:
            self._allocate(result)
        elif of_layout_alone and args and parts and all(_is_view(x, args[0]) for x in parts):
            code = self._call(func, args, kwargs)
            for index, part in enumerate(parts):
                self._add_view(part, args[0], code if part is result else f"{code}[{index}]")
        elif name in _COMPUTATIONS or (name in _COMPUTATIONS_INTO_OUT and "out" in kwargs):
            self._assign(result, self._call(func, args, kwargs))
        elif name == "__setitem__":
            self._lines.append(self._call(func, args, kwargs))
        elif name not in _QUESTIONS_ABOUT_LAYOUT:
            self._spoiled = True

    def _allocate(self, tensor: Tensor) -> None:
        """PyTorch parses ``x.new_empty(2, 3)`` sooner than any call with a tuple or a keyword."""
        for other, code, _ in self._known.values():
            alike = (other.dtype, other.device) == (tensor.dtype, tensor.device)
            if alike and code.isidentifier() and _is_row_major(tensor):
                return self._assign(tensor, f"{code}.new_empty{tuple(tensor.shape)}")
        layout = tuple(tensor.shape), tensor.stride()
        options = {"dtype": tensor.dtype, "device": tensor.device}
        return self._assign(tensor, self._call(torch.empty_strided, layout, options))

    def _assign(self, tensor: Tensor, code: str) -> None:
        name = f"t{len(self._inputs) + len(self._lines)}"
        self._lines.append(f"{name} = {code}")
        self._known[id(tensor)] = _Known(tensor, name, name)

    def _add_view(self, view: Tensor, base: Tensor, code: str) -> None:
        """A view gets no line of its own, so the replay makes it only where it is needed."""
        same_start = view.data_ptr() == base.data_ptr() and view.dtype == base.dtype
        start = self._code(base, "{0.start}") if same_start else code
        self._known[id(view)] = _Known(view, code, start)

    def _call(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], form: str = "{0.code}"
    ) -> str:
        arguments = [self._code(arg, form) for arg in args]
        arguments += [f"{name}={self._code(value, form)}" for name, value in kwargs.items()]
        return f"{self._constant(func)}({', '.join(arguments)})"

    def _code(self, value: Any, form: str = "{0.code}") -> str:
        """An expression for `value`, with each tensor in it written as `form` says."""
        if isinstance(value, Tensor) and id(value) in self._known:
            return form.format(self._known[id(value)])
        if value is None or type(value) in (bool, int):
            return repr(value)
        if isinstance(value, (tuple, list)) and not isinstance(value, torch.Size):
            items = "".join([f"{self._code(item, form)}, " for item in value])
            if hasattr(value, "_fields"):
                return f"{self._constant(type(value))}({items})"
            return f"({items})" if isinstance(value, tuple) else f"[{items}]"
        # A tensor from elsewhere, or one inside another object, would be frozen into the replay.
        self._spoiled |= _holds_tensor([value, getattr(value, "__dict__", None)])
        return self._constant(value)

    def _constant(self, value: Any) -> str:
        name = f"c{len(self._constants)}"
        self._constants[name] = value
        return name


def _holds_tensor(value: Any) -> bool:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (tuple, list)):
        return any(map(_holds_tensor, value))
    return isinstance(value, Tensor)


def _is_view(tensor: Any, base: Any) -> bool:
    return (
        isinstance(tensor, Tensor)
        and isinstance(base, Tensor)
        and tensor is not base
        and tensor.untyped_storage() is base.untyped_storage()
    )


def _is_row_major(tensor: Tensor) -> bool:
    """Whether `tensor` has dimensions, and the very strides that `new_empty` would give them."""
    return tensor.ndim > 0 and tensor.stride() == torch.empty(tensor.shape, device="meta").stride()
