"""Probes, which run a stand-in for a module: for ``force=True``, and for an edited rule."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from slotfuse.backend import use_backend
from slotfuse.patching.classes import Recipe, methods_of, swap
from slotfuse.patching.kind import Kind
from slotfuse.torch_internals import own_members

# Relative to a tensor's norm. The error of float32 itself is some ten times less.
_TOLERANCE = 3e-4
# A tensor far smaller than the largest is rounding noise, and is judged by this much of that.
_NOISE_FLOOR = 1e-2


def disagreement(module: nn.Module, kind: Kind, recipe: Recipe) -> str | None:
    """How `module` differs from what `recipe` would make of it, in training or in eval mode."""
    return _in_isolation(lambda: _compare(module, kind, recipe))


def rule_problem(module: nn.Module, kind: Kind) -> str | None:
    """Why our methods could not work with the edited rule of `module`."""
    return _in_isolation(lambda: kind.rule_problem(_stand_in(module, kind.stubs, {})))


def _in_isolation(probe: Callable[[], str | None]) -> str | None:
    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
        use_backend("reference"),
    ):
        torch.default_generator.manual_seed(0)
        try:
            return probe()
        except Exception as error:  # the user's code may raise anything
            return f"the probe fails with {type(error).__name__}: {error}".partition("\n")[0]


def _compare(module: nn.Module, kind: Kind, recipe: Recipe) -> str | None:
    if kind.probe is None:
        return "force does not apply to it"
    plain = _stand_in(module, kind.stubs, {})
    calls = kind.probe(plain)
    patched = copy.copy(plain)
    swap(patched, recipe, kind.attach(patched))
    for name in sorted(calls.keys() & methods_of(recipe.theirs).keys()):
        theirs, ours = (_parameters(cls, name) for cls in (recipe.theirs, recipe.ours))
        if theirs != ours[: len(theirs)]:
            return f"its {name} takes other arguments than ours"
        for training in (True, False):
            try:
                expected = _run(plain, name, calls[name], training)
            except Exception:
                if name in kind.broken:
                    continue
                raise
            actual = _run(patched, name, calls[name], training)
            for what in ("results", "gradients"):
                if not _agree(actual[what], expected[what]):
                    return f"its {name} gives other {what} than ours on the probe"
    return None


def _stand_in(module: nn.Module, stubs: Mapping[str, Any], made: dict[int, Any]) -> nn.Module:
    """A copy of `module` on the CPU, without hooks, so that the real one is never run.

    Its parameters are random. The real ones may be sharded, in half precision or on the meta
    device, and an initial value of 0 or 1 would hide whatever is done with it.
    """
    stand_in = object.__new__(type(module))
    nn.Module.__init__(stand_in)
    for name, value in vars(module).items():
        if name not in vars(stand_in) and not hasattr(type(module), name):
            vars(stand_in)[name] = value if callable(value) else copy.copy(value)
    for name, member in own_members(module).items():
        if name in stubs:
            made[id(member)] = stubs[name](module)
        elif id(member) not in made:
            is_module = isinstance(member, nn.Module)
            made[id(member)] = _stand_in(member, {}, made) if is_module else _values(member)
        setattr(stand_in, name, made[id(member)])
    return stand_in


def _values(tensor: Tensor | None) -> Tensor | None:
    if tensor is None:
        return None
    if isinstance(tensor, nn.Parameter) and tensor.dim() > 1:
        return nn.Parameter(torch.randn(tensor.shape) * tensor.shape[-1] ** -0.5)
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(0.2 + torch.rand(tensor.shape))  # safe as a bias and as a scale
    dtype = torch.get_default_dtype() if tensor.is_floating_point() else tensor.dtype
    values = 1 + torch.rand(tensor.shape) if tensor.is_meta else tensor.detach()
    return nn.Buffer(values.to("cpu", dtype, copy=True))


def _run(module: nn.Module, method: str, args: Any, training: bool) -> dict[str, list[Any]]:
    torch.default_generator.manual_seed(1)
    with torch.set_grad_enabled(training):
        results = list(_leaves(getattr(module.train(training), method)(*args)))
    inputs, outputs = (
        [x for x in values if isinstance(x, Tensor) and x.requires_grad and training]
        for values in ([*_leaves(args), *module.parameters()], results)
    )
    if not outputs:
        return {"results": results, "gradients": []}
    torch.default_generator.manual_seed(2)
    directions = [torch.randn(output.shape) for output in outputs]
    gradients = torch.autograd.grad(outputs, inputs, directions, materialize_grads=True)
    return {"results": results, "gradients": list(gradients)}


def _leaves(value: Any) -> Iterator[Any]:
    """The values inside containers, and the keys under which they stand."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        value = [(key, value[key]) for key in sorted(value)]
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _agree(actual: list[Any], expected: list[Any]) -> bool:
    sizes = [x.detach().double().norm() for x in expected if isinstance(x, Tensor)]
    floor = _NOISE_FLOOR * max((size for size in sizes if size.isfinite()), default=0)

    def same(ours: Any, theirs: Any) -> bool:
        if not (isinstance(ours, Tensor) and isinstance(theirs, Tensor)):
            return type(ours) is type(theirs) and ours == theirs
        ours, theirs = ours.detach().double(), theirs.detach().double()
        allowed = _TOLERANCE * max(theirs.norm(), floor)
        return ours.shape == theirs.shape and bool((ours - theirs).norm() <= allowed)

    return len(actual) == len(expected) and all(map(same, actual, expected))


def _parameters(cls: type, method: str) -> list[tuple[str, object]]:
    parameters = inspect.signature(getattr(cls, method)).parameters.values()
    return [(parameter.name, parameter.default) for parameter in parameters]
