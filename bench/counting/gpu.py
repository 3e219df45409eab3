"""Makes slotfuse and PyTorch treat CPU tensors as they treat those on an H100."""

import pkgutil
import sys
from contextlib import ExitStack, contextmanager
from importlib import import_module
from unittest.mock import patch

import torch
import torch._dynamo  # It notes the attributes of Tensor for good, so it must not see ours.
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

import slotfuse
from bench.counting.counter import Counting
from bench.counting.extension import kernels_of
from bench.counting.operators import bytes_in
from slotfuse import backend, extension, plans, torch_internals, triton_kernels
from slotfuse.nn import projections
from slotfuse.triton_kernels import launch, rows

MULTIPROCESSORS = 132

# What CUDA's autocast does and the CPU's does not, from ATen/autocast_mode.h.
_INPUTS_IN_FLOAT32 = {
    *("__pow__", "__rdiv__", "__rpow__", "__rtruediv__", "cosine_similarity", "exp", "expm1"),
    *("group_norm", "layer_norm", "log", "log10", "log1p", "log2", "logsumexp", "normalize"),
    *("pow", "reciprocal", "rms_norm", "rsqrt", "softplus", "square"),
}
_RESULT_IN_FLOAT32 = {"cumprod", "cumsum", "linalg_vector_norm", "log_softmax", "softmax", "sum"}
_ONLY_CAST_ON_CPU = {"cat", "index_copy", "stack"}


@contextmanager
def counting_as_on_a_gpu(label=str):
    """Yields the `Counting` that sees each launch of the block. No kernel runs or is compiled."""
    counting = Counting(label)

    def triton_launch(kernel, programs, device, args, settings):
        module = kernel.fn.__module__.removeprefix(f"{triton_kernels.__name__}.")
        counting.add(f"triton {module}.{kernel.fn.__name__}", 1, bytes_in((args, settings)))

    def extension_launch(name, *arguments):
        dense = [x.contiguous() if torch.is_tensor(x) else x for x in arguments]
        counting.add(f"cuda {name}", kernels_of(name, dense), bytes_in(dense))

    def workspace_size(name, device, nodes):  # for connectivity, usual graphs fit in shared memory
        return nodes if name == "knn_columns" else 0

    per_multiprocessor = rows.resident_programs
    replacements = [
        (launch._through_triton, triton_launch),
        (extension.launch, extension_launch),
        (extension.workspace_size, workspace_size),
        (extension._obstacle, lambda device: None),
        (backend._gpu_obstacle, lambda device: None),
        (rows.resident_programs, lambda *args: MULTIPROCESSORS * per_multiprocessor(*args)),
        # An op must run its own code each time: not as one registered operator, nor from a plan.
        (torch_internals.in_dispatch_mode, lambda: False),
        (plans.record, lambda function, args: (function(*args), None)),
    ]
    alignment = projections.COLUMN_ALIGNMENT
    with ExitStack() as stack:
        for context in (
            *_replaced_everywhere(replacements),
            patch.dict(alignment, cpu=alignment["cuda"]),
            patch.object(torch.Tensor, "is_cuda", property(lambda x: not x.is_meta)),
            patch.object(torch.Tensor, "is_cpu", False),
            slotfuse.use_backend("kernel"),
            _CudaChoices(counting),
            counting,
        ):
            stack.enter_context(context)
        plans.forget_plans()
        stack.callback(plans.forget_plans)
        yield counting


def _replaced_everywhere(replacements):
    """A patch for each name under which a module of slotfuse knows one of the functions."""
    for found in pkgutil.walk_packages(triton_kernels.__path__, f"{triton_kernels.__name__}."):
        import_module(found.name)  # one that is imported later would keep a replacement
    new = {id(function): replacement for function, replacement in replacements}
    modules = [module for name, module in sys.modules.items() if name.startswith("slotfuse")]
    return [
        patch.object(module, name, new[id(value)])
        for module in modules
        for name, value in vars(module).items()
        if id(value) in new
    ]


class _CudaChoices(TorchFunctionMode):
    """The choices that PyTorch makes by device before an operator reaches a dispatch mode."""

    def __init__(self, counting):
        super().__init__()
        self._counting = counting

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if function is torch.Tensor.backward:
            with self:  # a backward pass may attend or drop out too, when it recomputes
                return _backward(args[0])
        if torch.is_autocast_enabled("cpu"):
            if name in _INPUTS_IN_FLOAT32:
                args = [x.float() if _is_narrow(x) else x for x in args]
            elif name in _RESULT_IN_FLOAT32 and _is_narrow(args[0]) and not kwargs.get("dtype"):
                kwargs = kwargs | {"dtype": torch.float32}
            elif function is F.cross_entropy:  # only its last part is widened
                log_probs, options = args[0].log_softmax(1), ("ignore_index", "reduction")
                return F.nll_loss(log_probs, args[1], **{key: kwargs[key] for key in options})
            elif name in _ONLY_CAST_ON_CPU:
                with torch.autocast("cpu", enabled=False):
                    return function(*args, **kwargs)
        if function is F.rms_norm:
            return _FusedRMSNorm.apply(self._counting, args[0], kwargs.get("weight"))
        return _ON_CUDA.get(function, function)(*args, **kwargs)


def _is_narrow(x):
    return torch.is_tensor(x) and x.dtype in (torch.bfloat16, torch.float16)


def _backward(loss):
    """``loss.backward()``, which would switch this function mode off."""
    torch.autograd.graph._engine_run_backward(
        (loss,), (torch.ones_like(loss),), False, False, (), True, accumulate_grad=True
    )


def _dropout(x, p=0.5, training=True, inplace=False):
    return torch.native_dropout(x, p, True)[0] if training and p else x


def _attention(
    q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False
):
    """FlashAttention where it applies, else the memory-efficient kernel, else plain operators."""
    aten, mask = torch.ops.aten, attn_mask
    if torch.is_autocast_enabled("cpu"):
        dtype = torch.get_autocast_dtype("cpu")
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
        mask = mask.to(dtype) if mask is not None and mask.is_floating_point() else mask
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, q.new_full((), -torch.inf))
    with torch.autocast("cpu", enabled=False):
        if mask is None and _is_narrow(q):
            return aten._scaled_dot_product_flash_attention(q, k, v, dropout_p, is_causal)[0]
        if k.shape[1] != q.shape[1]:
            options = {"scale": scale, "enable_gqa": enable_gqa}
            plain = aten._scaled_dot_product_attention_math
            return plain(q, k, v, mask, dropout_p, is_causal, **options)[0]
        if mask is not None:
            if any(stride % 8 for stride in mask.stride()[:-1]):
                mask = F.pad(mask, (0, 8 - mask.shape[-1] % 8))[..., : mask.shape[-1]]
            mask = mask.expand(*q.shape[:3], k.shape[2])
        trains = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
        efficient = aten._scaled_dot_product_efficient_attention
        return efficient(q, k, v, mask, trains, dropout_p, is_causal)[0]


_ON_CUDA = {F.dropout: _dropout, F.scaled_dot_product_attention: _attention}


class _FusedRMSNorm(torch.autograd.Function):
    """PyTorch's own RMS norm, which has kernels only for a GPU."""

    @staticmethod
    def forward(ctx, counting, x, weight):
        x = x.contiguous()
        ctx.counting = counting
        ctx.save_for_backward(x, weight)
        counting.add("_fused_rms_norm", 1, bytes_in((x, x, weight)))
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        ctx.counting.add("_fused_rms_norm_backward", 1, 3 * x.nbytes)
        if weight is None:
            return None, torch.empty_like(x), None
        ctx.counting.add("_fused_rms_norm_backward", 1, 2 * x.nbytes)
        return None, torch.empty_like(x), torch.empty_like(weight)
