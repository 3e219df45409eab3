"""Makes Triton's interpreter catch what it otherwise hides, and round as a GPU does.

On its own it reads out of bounds unnoticed, runs programs in order, truncates to bfloat16 and
ignores TF32.
"""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter


class Launch:
    """The memory that one launch may touch, and which of its programs touched what."""

    current = None

    def __init__(self, arguments):
        spans = [_span(tensor) for tensor in _tensors(arguments) if tensor.numel()]
        self.starts, self.ends = np.array(spans, dtype=np.uint64).reshape(-1, 2).T
        self.touched = {"load": [], "store": []}

    def access(self, kind, pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data.astype(bool), pointers.data.shape)]
        if addresses.size:
            inside = (self.starts <= addresses.min()) & (addresses.max() < self.ends)
            assert inside.any(), f"a {kind} leaves its tensor"
            self.touched[kind].append((addresses, interpreter.interpreter_builder.grid_idx[0]))

    def check_for_races(self):
        if not self.touched["store"]:
            return
        stored, writers = _by_address(self.touched["store"])
        clash = (stored[1:] == stored[:-1]) & (writers[1:] != writers[:-1])
        assert not clash.any(), "two programs store to one address"
        for addresses, reader in self.touched["load"]:
            at = np.searchsorted(stored, addresses).clip(max=len(stored) - 1)
            clash = (stored[at] == addresses) & (writers[at] != reader)
            assert not clash.any(), "a program loads what another one stores"


def _tensors(argument):
    if isinstance(argument, torch.Tensor):
        yield argument
    elif isinstance(argument, tuple):
        for item in argument:
            yield from _tensors(item)


def _span(tensor):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def _by_address(accesses):
    addresses = np.concatenate([where for where, _ in accesses])
    programs = np.concatenate([np.full(where.size, who) for where, who in accesses])
    order = addresses.argsort(kind="stable")
    return addresses[order], programs[order]


def _tf32(x, nearest=False):
    bits = np.ascontiguousarray(x).view(np.uint32) + np.uint32(0x1000 * nearest)
    return np.where(np.isfinite(x), (bits & np.uint32(0xFFFFE000)).view(np.float32), x)


def _wrapping(owner, name):
    """Replaces `owner.name` by the decorated function, which gets the original first."""
    original = getattr(owner, name)

    def install(replacement):
        setattr(owner, name, lambda *args, **kwargs: replacement(original, *args, **kwargs))

    return install


def behave_like_a_gpu():
    builder = interpreter.InterpreterBuilder
    # Outside debug mode this check reports nothing, and it triples the cost of integer arithmetic.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(
        sanitize_overflow=False
    )

    @_wrapping(interpreter.GridExecutor, "__call__")
    def launch(original, self, *args, **kwargs):
        Launch.current = Launch((*args, *kwargs.values()))
        Launch.current.patched = set()
        with np.errstate(all="ignore"):
            original(self, *args, **kwargs)
        Launch.current.check_for_races()

    @_wrapping(interpreter.InterpretedFunction, "__call__")
    def call_helper(original, self, *args, **kwargs):
        # The original sets the whole language up again on each call, which is most of its time.
        if self.fn.__module__ in Launch.current.patched:
            return self.rewrite()(*args, **kwargs)
        Launch.current.patched.add(self.fn.__module__)
        return original(self, *args, **kwargs)

    @_wrapping(builder, "create_masked_load")
    def load(original, self, pointers, mask, other, *rest):
        Launch.current.access("load", pointers, mask)
        if other is None:  # undefined on a GPU
            element = pointers.get_element_ty()
            ones = np.full(pointers.data.size * max(element.primitive_bitwidth // 8, 1), 255, "u1")
            data = ones.view(interpreter._get_np_dtype(element)).reshape(pointers.data.shape)
            other = interpreter.TensorHandle(data, element)
        return original(self, pointers, mask, other, *rest)

    @_wrapping(builder, "create_masked_store")
    def store(original, self, pointers, value, mask, *rest):
        Launch.current.access("store", pointers, mask)
        return original(self, pointers, value, mask, *rest)

    @_wrapping(builder, "cast_impl")
    def cast(original, self, source, target):
        if tl.bfloat16 not in (source.dtype.scalar, target.scalar):
            return original(self, source, target)
        if source.dtype.scalar == tl.bfloat16:
            wide = (source.data.astype(np.uint32) << 16).view(np.float32)
            return original(self, interpreter.TensorHandle(wide, tl.float32), target)
        rounded = torch.tensor(source.data.astype(np.float32)).bfloat16().view(torch.uint16)
        return interpreter.TensorHandle(rounded.numpy(), tl.bfloat16)

    @_wrapping(builder, "create_dot")
    def dot(original, self, a, b, total, precision, *rest):
        if a.dtype.scalar != tl.float32 or precision.name == "IEEE":
            return original(self, a, b, total, precision, *rest)
        if precision.name == "TF32":
            product = _tf32(a.data) @ _tf32(b.data)
        else:
            big_a, big_b = _tf32(a.data, nearest=True), _tf32(b.data, nearest=True)
            product = _tf32(a.data - big_a) @ big_b + big_a @ _tf32(b.data - big_b) + big_a @ big_b
        return interpreter.TensorHandle(product + total.data, tl.float32)
