"""Every private interface of PyTorch that slotfuse relies on. No other source file names one.

Each function answers a question for which PyTorch has no public call, and has a test in
tests/test_torch_internals.py that fails when a new version of PyTorch changes the answer.
"""

import inspect
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as module_globals
from torch.utils import _python_dispatch as dispatch

Function = TypeVar("Function", bound=Callable[..., Any])


# What is running around a call


def in_function_transform() -> bool:
    """Whether a transform of `torch.func`, such as `vmap` or `grad`, is running."""
    return torch._C._are_functorch_transforms_active()


def in_ddp_forward() -> bool:
    """Whether `DistributedDataParallel` is calling the module that it wraps."""
    return nn.parallel.DistributedDataParallel._active_ddp_module is not None


def in_forward_mode() -> bool:
    """Whether forward-mode differentiation is on, as it is inside `forward_ad.dual_level`."""
    return forward_ad._current_level >= 0


def in_dispatch_mode() -> bool:
    """Whether a `TorchDispatchMode`, such as a FLOP counter or fake tensors, sees each operator."""
    return torch._C._len_torch_dispatch_stack() > 0


def backward_pass_id() -> int:
    """A number that is the same throughout one backward pass, and differs in every other."""
    return torch._C._current_graph_task_id()


def float32_matmul_precision(library: str = "cuda") -> str:
    """``torch.backends.<library>.matmul.fp32_precision``, in a fraction of the time."""
    return torch._C._get_fp32_precision_getter(library, "matmul")


class CheckpointPass(NamedTuple):
    """One of the two runs of a function under ``checkpoint(..., use_reentrant=False)``."""

    checkpoint: object  # the same in both runs
    is_recomputation: bool


def running_checkpoint() -> CheckpointPass | None:
    """The non-reentrant checkpoint whose forward or recomputation this is, if any.

    Both passes install hooks for saved tensors, and both hooks close over the same frame object.
    """
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    if hooks is None or getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint":
        return None
    pack = inspect.unwrap(hooks[0])
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    if "target_frame_ref" in cells:
        return CheckpointPass(cells["target_frame_ref"].cell_contents(), True)
    return CheckpointPass(cells["frame"].cell_contents, False) if "frame" in cells else None


def always_recomputed(function: Function) -> Function:
    """Hide the operators of `function` from a selective checkpoint, which then keeps none of them.

    It raises if a tensor that it kept is changed, so this is for code that works in place.
    """

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not in_dispatch_mode():
            return function(*args, **kwargs)
        innermost = type(dispatch._get_current_dispatch_mode())
        hidden = innermost.__module__ == "torch.utils.checkpoint"
        with dispatch._pop_mode_temporarily() if hidden else nullcontext():
            return function(*args, **kwargs)

    return call  # type: ignore[return-value]


# Tensors


def values_are_in_memory(tensor: Tensor) -> bool:
    """Whether a kernel finds the values of `tensor` at its address.

    It does not for a lazily negated view, for one of autograd's lazy zeros, or for a wrapper that
    has outlived its `torch.func` transform.
    """
    try:
        tensor.data_ptr()
    except RuntimeError:
        return False
    return not (tensor.is_neg() or tensor._is_zerotensor())


def materialized(gradient: Tensor) -> Tensor:
    """`gradient`, with real zeros for autograd's lazy ones, whose products cannot be changed."""
    if not gradient._is_zerotensor():
        return gradient
    return torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device)


def is_batched_gradient(gradient: Tensor) -> bool:
    """Whether `gradient` comes from ``torch.autograd.grad(..., is_grads_batched=True)``."""
    return torch._C._functorch.is_legacy_batchedtensor(gradient)


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """``target.copy_(source)`` for each pair, in a few launches."""
    if targets:
        torch._foreach_copy_(targets, sources)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """``F.linear`` by oneDNN, on ordinary CPU tensors. It has no derivative."""
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def distance_gradient(weights: Tensor, x: Tensor, distances: Tensor) -> Tensor:
    """``sum_j weights_ij (x_i - x_j) / distances_ij`` over the distances that are not 0."""
    return torch.ops.aten._cdist_backward.default(weights, x, x, 2.0, distances)


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fail with `message` unless `condition` holds, without making the host wait for a GPU."""
    torch._assert_async(condition, message)


def current_stream_handle(device_index: int) -> int:
    """``torch.cuda.current_stream(device_index).cuda_stream``, without building the object."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """``function.apply`` without its Python part, which only serves `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


# Modules


def has_hooks(module: nn.Module) -> bool:
    """Whether calling `module` runs any hook, its own or a global one."""
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or module_globals._global_forward_pre_hooks
        or module_globals._global_forward_hooks
        or module_globals._global_backward_pre_hooks
        or module_globals._global_backward_hooks
    )


def forward_hooks(module: nn.Module) -> dict[int, Any]:
    """Its own forward hooks. Deleting an entry removes a hook whose handle nobody has kept."""
    return module._forward_hooks


def is_compiled(module: nn.Module) -> bool:
    """Whether ``module.compile()`` has been called."""
    return module._compiled_call_impl is not None


def is_parametrized(module: nn.Module) -> bool:
    """As `parametrize.is_parametrized`, which raises and catches an error for each plain module."""
    return "parametrizations" in module._modules


def own_parameters(module: nn.Module) -> Iterable[Tensor | None]:
    """``module.parameters(recurse=False)`` without its generators. An absent bias is None."""
    return module._parameters.values()


def share_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    """As `setattr`, which accelerate's ``init_empty_weights`` changes to store a copy."""
    module._parameters[name] = parameter


class ObservedModule(nn.Module):
    """A module that is told when it is converted or loaded, alone or inside a parent."""

    def converting(self, convert: Callable[[Tensor], Tensor]) -> AbstractContextManager[None]:
        """A context around `to`, `to_empty` and the like, which `convert` each tensor."""
        return nullcontext()

    def before_loading(self, state: dict[str, Any], prefix: str, assign: bool) -> None:
        """Called before this module and its children load their entries of `state`, a copy."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        with self.converting(fn):
            return super()._apply(fn, recurse)

    def _load_from_state_dict(  # type: ignore[override]
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        self.before_loading(state, prefix, metadata.get("assign_to_params_buffers", False))
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def unsaved_buffers(module: nn.Module) -> set[str]:
    """The names of its own buffers that are left out of the state dict."""
    return module._non_persistent_buffers_set & module._buffers.keys()


def own_members(module: nn.Module) -> dict[str, Any]:
    """Its children, parameters and buffers by name. Public calls skip None and repeated ones."""
    return {**module._modules, **module._parameters, **module._buffers}


# Compilation


def constant_under_compile(function: Function) -> Function:
    """As `torch.compiler.assume_constant_result`, which imports Dynamo and with it Triton."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def library_path() -> str:
    """The file of PyTorch's own extension. Its dependencies include PyTorch's OpenMP runtime."""
    return str(torch._C.__file__)


def is_under_fsdp(module: nn.Module) -> bool:
    """Whether FSDP may free the parameters of `module` once they have been used."""
    return getattr(module, "_is_fsdp_managed_module", False)
