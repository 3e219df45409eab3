"""One definition of a kernel call, serving eager mode, autograd and `torch.compile`."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.nn import Parameter

from slotfuse.backend import needs_plain_backward
from slotfuse.plans import OPTION_TYPES, planned
from slotfuse.torch_internals import (
    bare_apply,
    in_dispatch_mode,
    values_are_in_memory,
)

P = ParamSpec("P")
R = TypeVar("R")

Save = Callable[[Any, tuple[Any, ...], Any], None]
Backward = Callable[..., tuple[Tensor | None, ...]]

_PLAIN_TENSORS = (Tensor, Parameter)


def holds_data(output: Tensor) -> bool:
    """Whether a newly allocated output is real, rather than a tracer's stand-in for its shape."""
    return type(output) is Tensor and not output.is_meta


def kernel_op(
    name: str,
    *,
    save: Save | None = None,
    backward: Backward | None = None,
    changes: tuple[str, ...] = (),
    any_order: bool = False,
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Make a function that allocates outputs and launches kernels into ``slotfuse::<name>``.

    The function takes annotated positional arguments, changes none of them, returns new tensors,
    and launches only if `holds_data` for them. So it is also its own shape rule under tracing.
    One without a derivative may write to the arguments that `changes` names, in place. It may also
    take lists of tensors, and is then never replayed.

    ``save(ctx, inputs, output)`` and ``backward(ctx, *gradients)`` are those of an autograd
    Function. The gradient of an unused output arrives as None, but never all of them at once.
    `backward` launches through another kernel op. A pass that `needs_plain_backward` is refused,
    unless `any_order` says that `backward` serves that too.

    Eager calls skip the dispatcher, and those that repeat are replayed from a plan. So what the
    function does must follow from its arguments' layouts and options; see `slotfuse.plans`.
    Compilation, dispatch modes and tensor subclasses go through the registered op. So do tensors
    whose memory does not hold their values, such as lazily negated views.
    """

    def decorate(launch: Callable[P, R]) -> Callable[P, R]:
        registered = torch.library.custom_op(f"slotfuse::{name}", launch, mutates_args=changes)
        registered.register_fake(launch)
        tracked = untracked = planned(launch)
        if save is not None and backward is not None:
            tracked = _attach_autograd(name, untracked, registered, save, backward, any_order)

        @wraps(launch)
        def call(*args: Any) -> R:
            if torch.compiler.is_compiling() or in_dispatch_mode():
                return registered(*args)
            needs_grad = has_list = False
            for arg in args:
                if type(arg) in _PLAIN_TENSORS and values_are_in_memory(arg):
                    needs_grad = needs_grad or arg.requires_grad
                elif type(arg) not in OPTION_TYPES:
                    if type(arg) is not list or not all(map(_is_plain, arg)):
                        return registered(*args)
                    has_list = True
            if has_list:
                return launch(*args)  # type: ignore[call-arg]
            return (tracked if needs_grad and torch.is_grad_enabled() else untracked)(*args)

        return call  # type: ignore[return-value]

    return decorate


def _is_plain(tensor: Any) -> bool:
    return type(tensor) in _PLAIN_TENSORS and values_are_in_memory(tensor)


def _attach_autograd(
    name: str,
    launch: Callable[..., R],
    registered: Any,
    save: Save,
    backward: Backward,
    any_order: bool,
) -> Callable[..., R]:
    """Register the derivative of the op, and return the same thing as an autograd Function."""

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.set_materialize_grads(False)
        save(ctx, inputs, output)

    def first_derivative(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        for given in gradients:
            if given is not None:
                break
        else:
            return (None,) * len(ctx.needs_input_grad)
        if not any_order and needs_plain_backward(given):
            raise RuntimeError(
                f"{name}: the kernel has no second derivative and takes no batched gradients; "
                "run the forward pass under slotfuse.use_backend('reference')"
            )
        return backward(ctx, *gradients)

    # A Function with its own setup_context would bind a signature on every call.
    def forward(ctx: Any, *inputs: Any) -> R:
        output = launch(*inputs)
        ctx.set_materialize_grads(False)
        save(ctx, inputs, output)
        return output

    registered.register_autograd(first_derivative, setup_context=setup_context)
    methods = {"forward": staticmethod(forward), "backward": staticmethod(first_derivative)}
    function: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)
    return bare_apply(function)
