"""The `GatedSlotAttention` layer of flash-linear-attention."""

from collections.abc import Iterator
from types import FunctionType
from typing import Any

from torch import nn

from slotfuse import fla
from slotfuse.ops.slot_attention import MAX_SLOTS
from slotfuse.patching.classes import Patched
from slotfuse.patching.kind import Kind


class GatedSlotAttention(nn.Module):
    """FLA's own `forward`, in which the names of its two slot ops mean those of `slotfuse.fla`."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if Patched not in cls.__bases__:
            return
        original: Any = cls.__bases__[-1]
        theirs = original.forward
        scope = theirs.__globals__ | {name: getattr(fla, name) for name in fla.__all__}
        del scope["__name__"]  # or torch.compile would look the names up in FLA's module
        forward = FunctionType(theirs.__code__, scope, argdefs=theirs.__defaults__)
        forward.__module__ = theirs.__module__
        cls.forward = forward  # type: ignore[method-assign]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("only a class that slotfuse.patch makes has a forward")


def _too_many_slots(layer: Any) -> Iterator[str]:
    if layer.num_slots > MAX_SLOTS:
        yield f"it has {layer.num_slots} slots, and slotfuse's kernels take up to {MAX_SLOTS}"


KINDS = (
    Kind(
        GatedSlotAttention,
        parts="q_proj k_proj v_proj f_proj g_norm o_proj",
        settings="num_slots gate_logit_normalizer",
        cost="it runs on FLA's kernels",
        probe=None,  # the rest of the layer runs only on a GPU
        misfits=_too_many_slots,
        unfused=lambda layer: (),
        library="flash-linear-attention",
    ),
)
