"""A small call of every op, on which `slotfuse check` compares the kernel with the fallback."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from slotfuse.backend import Backend, Toolkit, triton_toolkit, use_backend
from slotfuse.extension import cuda_toolkit
from slotfuse.graph import Graph
from slotfuse.nn.rotary import RotaryEmbedding
from slotfuse.ops.belt import belt_shift
from slotfuse.ops.connectivity import algebraic_connectivity
from slotfuse.ops.edge_metrics import synchrony, total_variation
from slotfuse.ops.gated_slot_attention import gated_slot_attention
from slotfuse.ops.gates import slot_gates
from slotfuse.ops.knn import knn, knn_graph
from slotfuse.ops.laplacian import laplacian_apply, normalized_laplacian
from slotfuse.ops.norm import add_rms_norm, rms_norm
from slotfuse.ops.rope import rms_norm_rope, rope
from slotfuse.ops.scan import gated_scan
from slotfuse.ops.slot_attention import slot_attention
from slotfuse.reference import gates as reference_gates

# CDM's heads and slots. T ends inside a second chunk, and J inside a second word of bits.
B, T, H, G, D, M, J = 2, 37, 4, 2, 48, 16, 40


class Inputs:
    """Draws a call's arguments, the same values for the same `dtype` on any device.

    With `widened` they are held in float64, so that the fallback adds no rounding of its own.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype, *, widened: bool) -> None:
        self.device, self._dtype, self._widened = device, dtype, widened
        self._generator = torch.Generator().manual_seed(0)
        self.leaves: dict[str, Tensor] = {}

    def normal(self, *shape: int) -> Tensor:
        """Multiples of 1/32, which every dtype holds exactly."""
        return (torch.randn(shape, generator=self._generator) * 32).round() / 32

    def activation(self, name: str, *shape: int) -> Tensor:
        return self.leaf(name, self.normal(*shape).to(self._dtype))

    def weight(self, name: str, *shape: int) -> Tensor:
        return self.leaf(name, self.normal(*shape))

    def leaf(self, name: str, value: Tensor) -> Tensor:
        dtype = torch.float64 if self._widened else value.dtype
        self.leaves[name] = value.to(self.device, dtype).requires_grad_()
        return self.leaves[name]

    def tables(self) -> tuple[Tensor, Tensor]:
        return RotaryEmbedding(D, T, device=self.device).tables(self.device)

    def edges(self) -> Tensor:
        return (self.normal(B, J, J) > 1.2).to(self.device)

    def graph(self) -> Graph:
        with use_backend("reference"):
            return Graph.from_dense(self.edges())


@dataclass(frozen=True)
class Probe:
    op: str
    toolkit: Toolkit
    call: Callable[[Inputs], Any]

    def results(
        self, backend: Backend, device: torch.device, dtype: torch.dtype
    ) -> dict[str, Tensor]:
        """Every output and gradient by name, on the CPU."""
        inputs = Inputs(device, dtype, widened=backend == "reference")
        with use_backend(backend):
            outputs = list(_tensors(self.call(inputs)))
        found = {f"output {index}": output for index, output in enumerate(outputs)}
        if tracked := [output for output in outputs if output.requires_grad]:
            upstream = [inputs.normal(*output.shape).to(output) for output in tracked]
            gradients = torch.autograd.grad(tracked, list(inputs.leaves.values()), upstream)
            found |= zip((f"gradient of {name}" for name in inputs.leaves), gradients, strict=True)
        return {name: value.detach().cpu() for name, value in found.items()}


def _tensors(result: Any) -> Iterator[Tensor]:
    if isinstance(result, Tensor):
        yield result
    elif isinstance(result, Graph):
        yield from (result.bits, result.degrees)
    else:
        for part in result:
            yield from _tensors(part)


def _slot_gates(x: Inputs) -> Any:
    return slot_gates(x.activation("route_logits", B, T, M), x.activation("eta_logits", B, T, 1))


def _gated_scan(x: Inputs) -> Any:
    gates, values = x.leaf("gates", x.normal(B, T, M).sigmoid()), x.activation("values", B, T, D)
    return gated_scan(gates, values, initial_state=x.weight("initial_state", M, D))


def _slot_attention(x: Inputs) -> Any:
    k, v = (x.activation(name, B, 3, M, G, D) for name in "kv")
    return slot_attention(x.activation("q", B, 3, H, D), k, v)


def _gated_slot_attention(x: Inputs, length: int = T) -> Any:
    write, log_keep = reference_gates.slot_gates(x.normal(B, length, M), x.normal(B, length, 1))
    return gated_slot_attention(
        x.activation("q", B, length, H, D),
        x.activation("k", B, length, G, D),
        x.activation("v", B, length, G, D),
        x.leaf("write", write),
        x.leaf("log_keep", log_keep),
        read_before_write=True,
        initial_state=(x.weight("initial keys", M, G, D), x.weight("initial values", M, G, D)),
    )


def _rms_norm(x: Inputs) -> Any:
    return rms_norm(x.activation("x", B, T, H * D), x.weight("weight", H * D), 1e-6)


def _add_rms_norm(x: Inputs) -> Any:
    terms = x.activation("x", B, T, H * D), x.weight("residual", B, T, H * D)
    return add_rms_norm(*terms, x.weight("weight", H * D), 1e-6)


def _rope(x: Inputs) -> Any:
    return rope(x.activation("q", B, T, H, D), x.activation("k", B, T, G, D), *x.tables())


def _rms_norm_rope(x: Inputs) -> Any:
    q, k = x.activation("q", B, T, H, D), x.activation("k", B, T, G, D)
    weights = x.weight("q_weight", D), x.weight("k_weight", D)
    return rms_norm_rope(q, k, *weights, *x.tables(), eps=1e-6)


def _belt_shift(x: Inputs) -> Any:
    return belt_shift(
        x.activation("e", B, M, D),
        x.weight("m", B, M, D),
        x.leaf("shift_prob", x.normal(B, M).sigmoid()),
        x.activation("expand", B, D),
        x.weight("e_spawn", B, D),
        x.weight("m_spawn", B, D),
        M // 4,
        clamp_values=x.weight("clamp_values", B, M, D),
        clamp_mask=(x.normal(B, M) > 1).to(x.device),
    )


def _neighbours(op: Callable[[Tensor, int], Any], x: Inputs) -> Any:
    return op(x.activation("features", B, J, 16), 5)


def _normalized_laplacian(x: Inputs) -> Any:
    return normalized_laplacian(x.leaf("adjacency", x.normal(B, J, J).relu()))


def _over_edges(op: Callable[[Graph, Tensor], Tensor], x: Inputs) -> Any:
    return op(x.graph(), x.activation("x", B, J, 16))


PROBES = (
    Probe("slot_gates", triton_toolkit, _slot_gates),
    Probe("gated_scan", triton_toolkit, _gated_scan),
    Probe("slot_attention", triton_toolkit, _slot_attention),
    Probe("gated_slot_attention", triton_toolkit, _gated_slot_attention),
    Probe("gated_slot_attention, T = 1", triton_toolkit, partial(_gated_slot_attention, length=1)),
    Probe("rms_norm", triton_toolkit, _rms_norm),
    Probe("add_rms_norm", triton_toolkit, _add_rms_norm),
    Probe("rope", triton_toolkit, _rope),
    Probe("rms_norm_rope", triton_toolkit, _rms_norm_rope),
    Probe("belt_shift", triton_toolkit, _belt_shift),
    Probe("knn", cuda_toolkit, partial(_neighbours, knn)),
    Probe("knn_graph", cuda_toolkit, partial(_neighbours, knn_graph)),
    Probe("Graph.from_dense", cuda_toolkit, lambda x: Graph.from_dense(x.edges())),
    Probe("Graph.adjacency", cuda_toolkit, lambda x: x.graph().adjacency()),
    Probe("Graph.laplacian", cuda_toolkit, lambda x: x.graph().laplacian()),
    Probe("normalized_laplacian", cuda_toolkit, _normalized_laplacian),
    Probe("laplacian_apply", cuda_toolkit, partial(_over_edges, laplacian_apply)),
    Probe("total_variation", cuda_toolkit, partial(_over_edges, total_variation)),
    Probe("synchrony", cuda_toolkit, partial(_over_edges, synchrony)),
    Probe("algebraic_connectivity", cuda_toolkit, lambda x: algebraic_connectivity(x.graph())),
)
