"""Modules over `rms_norm` and `add_rms_norm`."""

import torch
from torch import Tensor, nn

from slotfuse.ops.norm import add_rms_norm, rms_norm


class RMSNorm(nn.RMSNorm):
    """`torch.nn.RMSNorm` on the fused kernel, with the same arguments and state dict."""

    def forward(self, x: Tensor, *, out_dtype: torch.dtype | None = None) -> Tensor:
        if _needs_torch(x, self.weight):
            return super().forward(x).to(dtype=out_dtype)
        y = rms_norm(_rows(self, "x", x), _flat_weight(self), self.eps, out_dtype=out_dtype)
        return y if y.dim() == x.dim() else y.view_as(x)


class AddRMSNorm(nn.RMSNorm):
    """Returns the norm of ``x + residual``, and that sum. Built like `torch.nn.RMSNorm`."""

    def forward(  # type: ignore[override]
        self, x: Tensor, residual: Tensor, *, out_dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Tensor]:
        terms = _rows(self, "x", x), _rows(self, "residual", residual)
        y, total = add_rms_norm(*terms, _flat_weight(self), self.eps, out_dtype=out_dtype)
        return (y, total) if y.dim() == x.dim() else (y.view_as(x), total.view_as(x))


def _needs_torch(x: Tensor, weight: Tensor | None) -> bool:
    """Whether only PyTorch's module takes this call: sharded, nested, complex, traced."""
    return (
        isinstance(x, torch.fx.Proxy)
        or hasattr(x, "device_mesh")
        or hasattr(weight, "device_mesh")
        or x.is_nested
        or x.is_complex()
    )


def _rows(module: nn.RMSNorm, name: str, x: Tensor) -> Tensor:
    """`x` with the normalised dimensions merged into one."""
    shape = module.normalized_shape
    if x.shape[-len(shape) :] != shape:
        raise ValueError(
            f"{type(module).__name__}: the shape of {name} must end in {list(shape)}, "
            f"got {list(x.shape)}"
        )
    return x.flatten(-len(shape))


def _flat_weight(module: nn.RMSNorm) -> Tensor | None:
    weight: Tensor | None = module.weight
    return None if weight is None else weight.flatten()
