"""The rule for when a module may be fused, and when a step may be captured.

To fuse a module is to compute its result from its weights without calling it. That would skip an
adapter, a hook or an overridden method, so only a *plain* module may be fused. Any other module is
called.

A class whose own code fuses its children says so in two class attributes:

- ``fused_parts`` maps the name of each child that is not called to the class expected of it.
- ``fused_methods`` names the methods, other than ``forward``, that are not called either.
"""

from torch import Tensor, nn

from slotfuse.nn.norm import RMSNorm
from slotfuse.torch_internals import has_hooks, is_parametrized, own_parameters


def is_plain(module: nn.Module, kind: type[nn.Module] = nn.Linear, *, parts: bool = True) -> bool:
    """Whether calling `module` does just what the code of `kind` says, with ordinary tensors.

    It does not if it, or one of its fused parts, is wrapped, overridden, hooked, parametrized,
    quantized or sharded. For `nn.RMSNorm`, ours counts too, and the weight must be a vector.
    ``parts=False`` is for a caller that skips the module's own code but still calls its children.
    """
    if kind is nn.RMSNorm:
        weight = getattr(module, "weight", None)
        if not isinstance(weight, Tensor) or weight.dim() != 1:
            return False
        kind = RMSNorm if isinstance(module, RMSNorm) else kind
    if not runs_as(module, kind) or has_hooks(module) or type(module).__call__ is not kind.__call__:
        return False
    return is_plain_inside(module, kind) if parts else _keeps_methods(module, kind)


def is_plain_inside(module: nn.Module, kind: type[nn.Module]) -> bool:
    """`is_plain` for a module that has been called already, so that its own hooks have run."""
    if is_parametrized(module):
        return False
    for parameter in own_parameters(module):
        if parameter is not None and type(parameter) not in (nn.Parameter, Tensor):
            return False
    for name, part_kind in getattr(kind, "fused_parts", {}).items():
        if not is_plain(getattr(module, name), part_kind):
            return False
    return _keeps_methods(module, kind)


def runs_as(module: nn.Module, kind: type[nn.Module], method: str = "forward") -> bool:
    """Whether `module` is a `kind` whose `method` neither a subclass nor the instance replaces."""
    return isinstance(module, kind) and _function(module, method) is getattr(kind, method)


def is_watched(module: nn.Module) -> bool:
    """Whether `module`, or any module inside it, has a hook."""
    return any(has_hooks(part) for part in module.modules())


def can_capture(model: nn.Module) -> bool:
    """Whether a step of `model` is known to do the same when replayed, with no Python running.

    A hook or a method from elsewhere might log, count or read the device, so it rules that out.
    """
    return not is_watched(model) and all(
        getattr(_function(module, name), "__module__", "").startswith(("torch.nn.", "slotfuse."))
        for module in model.modules()
        for name in ("forward", *getattr(module, "fused_methods", ()))
    )


def own_weight(module: nn.Module, name: str = "weight") -> Tensor:
    """A parameter that is read outside a call of `module`, also if accelerate has offloaded it."""
    weight = getattr(module, name)
    hook = getattr(module, "_hf_hook", None) if weight.is_meta else None
    if hook is None:
        return weight
    hook.pre_forward(module)
    try:
        return getattr(module, name)
    finally:
        hook.post_forward(module, None)


def _keeps_methods(module: nn.Module, kind: type[nn.Module]) -> bool:
    return all(runs_as(module, kind, name) for name in getattr(kind, "fused_methods", ()))


def _function(module: nn.Module, name: str) -> object:
    """The function that runs as this method of `module`, or False if that is not a method of it."""
    if name not in module.__dict__:
        return getattr(type(module), name)
    # A wrapper that is taken off leaves the bound method behind in the instance.
    method = module.__dict__[name]
    if getattr(method, "__module__", None) == "accelerate.utils.operations":
        # `unwrap_model` keeps this one by default. It only chooses a precision.
        method = module.__dict__.get(f"_original_{name}")
    return getattr(method, "__self__", None) is module and method.__func__
