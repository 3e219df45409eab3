"""Sees every operator, adds up its cost, and follows the memory, without computing much."""

import weakref
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from bench.counting import operators
from bench.counting.operators import tensors_in

_BLOCK = 512  # PyTorch's CUDA allocator rounds each request up to this
_MOST_COMPUTED, _MOST_ZEROED = 1024, 65536  # elements of a tensor that does not hold integers


@dataclass
class Count:
    """`calls`, `launches` and `moved`, which is in bytes, go by the operator's or kernel's name."""

    calls: Counter = field(default_factory=Counter)
    launches: Counter = field(default_factory=Counter)
    moved: Counter = field(default_factory=Counter)
    peak_bytes: int = 0

    @property
    def total_launches(self):
        return self.launches.total()

    @property
    def total_moved(self):
        return self.moved.total()

    def each_of(self, extra, shorter):
        """The cost of one of the `extra` steps that this run took beyond the run `shorter`."""
        columns = [
            Counter({name: n / extra for name, n in (ours - theirs).items()})
            for ours, theirs in zip(self._columns(), shorter._columns(), strict=True)
        ]
        return Count(*columns, self.peak_bytes)

    def _columns(self):
        return self.calls, self.launches, self.moved


class Counting(TorchDispatchMode):
    """Inside it, operators on large tensors only allocate their results.

    Operators on integers and on small tensors do run, since the host may read what they give.

    Args:
        label: From an operator's name to the name under which it is counted.
    """

    def __init__(self, label=str):
        super().__init__()
        self.count = Count()
        self._label = label
        self._live = {}  # bytes, by the id of the storage
        self._live_bytes = 0
        self._layouts = {}
        self._last_zeros = None

    def restart(self):
        """Forget what was counted so far, but not the tensors that still exist."""
        self.count = Count(peak_bytes=self._live_bytes)

    def add(self, name, launches, moved):
        name = self._label(name)
        self.count.calls[name] += 1
        self.count.launches[name] += launches
        self.count.moved[name] += moved

    def hold(self, tensors):
        """Note tensors that have existed all along."""
        self.count.peak_bytes += self._follow(tensors)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if op.is_view or name in operators.NO_LAUNCH or op.namespace in ("prim", "profiler"):
            return op(*args, **kwargs)
        if op.namespace != "aten":
            raise NotImplementedError(f"the counter cannot see the kernels inside {op}")
        inputs = tensors_in((args, kwargs))
        self.hold(inputs)
        if name in operators.COPY_FIRST and self._is_in_place_when_unwatched(name, args[0]):
            name += "_"
            op = getattr(getattr(torch.ops.aten, name), op._overloadname)

        result = self._run(op, args, kwargs, inputs)
        if name not in operators.ALLOCATIONS:
            self.add(name, *operators.cost(name, args, kwargs, result))
        self._last_zeros = result.data_ptr() if name in ("new_zeros", "zeros") else None
        self._follow(tensors_in(result))
        self.count.peak_bytes = max(self.count.peak_bytes, self._live_bytes)
        return result

    def _is_in_place_when_unwatched(self, name, target):
        """PyTorch's derivatives scatter into new zeros, but into a copy under a dispatch mode."""
        in_backward = torch._C._current_graph_task_id() != -1
        is_new = target.data_ptr() == self._last_zeros
        return in_backward and is_new and hasattr(torch.ops.aten, f"{name}_")

    def _run(self, op, args, kwargs, inputs):
        if op.overloadpacket is torch.ops.aten._assert_async:  # the values are not real
            return None
        call = op, _described(args), _described(tuple(kwargs.items()))
        if call not in self._layouts:
            self._layouts[call] = _result_on_meta(op, args, kwargs)
        layout = self._layouts[call]
        is_allocation = op.overloadpacket.__name__ in operators.ALLOCATIONS
        is_cheap = all(_has_values(x, _MOST_COMPUTED) for x in inputs + tensors_in(layout))
        if layout is NotImplemented or (is_cheap and _runs_on_cpu(op) and not is_allocation):
            return op(*args, **kwargs)
        if op._schema.is_mutable and op._schema.returns:
            outs = [kwargs[each.name] for each in op._schema.arguments if each.is_out]
            return tuple(outs) if len(outs) > 1 else (outs or args)[0]
        return _mapped(_blank, layout)

    def _follow(self, tensors):
        """Returns how many bytes were new."""
        new_bytes = 0
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if id(storage) not in self._live:
                size = self._live[id(storage)] = -(-storage.nbytes() // _BLOCK) * _BLOCK
                self._live_bytes += size
                new_bytes += size
                weakref.finalize(storage, self._free, id(storage)).atexit = False
        return new_bytes

    def _free(self, key):
        self._live_bytes -= self._live.pop(key)


class _Layout(NamedTuple):
    shape: tuple
    stride: tuple
    dtype: torch.dtype


def _described(value):
    if isinstance(value, torch.Tensor):
        return _Layout(value.shape, value.stride(), value.dtype)
    if isinstance(value, tuple | list):
        return tuple(map(_described, value))
    return type(value), value


def _mapped(function, value):
    if isinstance(value, tuple | list):
        return type(value)([_mapped(function, item) for item in value])
    return function(value) if isinstance(value, torch.Tensor) else value


def _like(tensor, device):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _result_on_meta(op, args, kwargs):
    """The result without its values, or NotImplemented if its shape depends on values."""
    if op == torch.ops.aten.addmm.dtype_out:  # for which torch 2.11 has no working rule
        return _like(kwargs["out"], "meta")
    on_meta = {key: _mapped(lambda x: _like(x, "meta"), value) for key, value in kwargs.items()}
    if any(each.name == "device" and each.kwarg_only for each in op._schema.arguments):
        on_meta["device"] = torch.device("meta")
    try:
        return op(*_mapped(lambda x: _like(x, "meta"), args), **on_meta)
    except (NotImplementedError, RuntimeError):
        return NotImplemented


def _blank(layout):
    tensor = _like(layout, "cpu")
    return tensor.zero_() if _has_values(tensor, _MOST_ZEROED) else tensor


def _has_values(tensor, most):
    return tensor.numel() <= most or tensor.dtype in (torch.int32, torch.int64)


@cache
def _runs_on_cpu(op):
    return not op.name().startswith("aten::_scaled_dot_product")
