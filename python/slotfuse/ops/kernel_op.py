"""One definition of a kernel call, serving eager mode, autograd and `torch.compile`."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.nn import Parameter

from slotfuse.torch_internals import in_dispatch_mode, is_batched_gradient, is_lazy_zero

P = ParamSpec("P")
R = TypeVar("R")

Save = Callable[[Any, tuple[Any, ...], Any], None]
Backward = Callable[..., tuple[Tensor | None, ...]]


def holds_data(output: Tensor) -> bool:
    """Whether a newly allocated output is real, rather than a tracer's stand-in for its shape."""
    return type(output) is Tensor and not output.is_meta


def kernel_op(
    name: str, *, save: Save | None = None, backward: Backward | None = None
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Make a function that allocates outputs and launches kernels into ``slotfuse::<name>``.

    The function takes annotated positional arguments, changes none of them, returns new tensors,
    and launches only if `holds_data` for them. So it is also its own shape rule under tracing.

    ``save(ctx, inputs, output)`` and ``backward(ctx, *gradients)`` are those of an autograd
    Function. The gradient of an unused output arrives as None, but never all of them at once.
    `backward` launches through another kernel op.

    Eager calls go straight to the function or its autograd Function, which skips the dispatcher.
    Compilation, dispatch modes and tensor subclasses go through the registered op. So do lazily
    negated views and lazy zeros, whose memory does not hold their values.
    """

    def decorate(launch: Callable[P, R]) -> Callable[P, R]:
        registered = torch.library.custom_op(f"slotfuse::{name}", launch, mutates_args=())
        registered.register_fake(launch)
        untracked: Callable[..., R] = launch
        tracked = untracked
        if save is not None and backward is not None:
            tracked = _attach_autograd(name, launch, registered, save, backward)

        @wraps(launch)
        def call(*args: Any) -> R:
            if torch.compiler.is_compiling() or in_dispatch_mode():
                return registered(*args)
            needs_grad = False
            for arg in args:
                if isinstance(arg, Tensor):
                    if type(arg) not in (Tensor, Parameter) or arg.is_neg() or is_lazy_zero(arg):
                        return registered(*args)
                    needs_grad |= arg.requires_grad
            return (tracked if needs_grad and torch.is_grad_enabled() else untracked)(*args)

        return call  # type: ignore[return-value]

    return decorate


def _attach_autograd(
    name: str, launch: Callable[..., R], registered: Any, save: Save, backward: Backward
) -> Callable[..., R]:
    """Register the derivative of the op, and return the same thing as an autograd Function."""

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.set_materialize_grads(False)
        save(ctx, inputs, output)

    def first_derivative(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        given = [gradient for gradient in gradients if gradient is not None]
        if not given:
            return (None,) * len(ctx.needs_input_grad)
        if torch.is_grad_enabled() or is_batched_gradient(given[0]):
            raise RuntimeError(
                f"{name}: the kernel has no second derivative and takes no batched gradients; "
                "run the forward pass under slotfuse.use_backend('reference')"
            )
        return backward(ctx, *gradients)

    # A Function with its own setup_context would bind a signature on every call.
    def forward(ctx: Any, *inputs: Any) -> R:
        output = launch(*inputs)
        setup_context(ctx, inputs, output)
        return output

    registered.register_autograd(first_derivative, setup_context=setup_context)
    methods = {"forward": staticmethod(forward), "backward": staticmethod(first_derivative)}
    function: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)
    return function.apply
