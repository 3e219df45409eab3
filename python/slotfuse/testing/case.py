"""`Case`: one entry of the table of ops."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from slotfuse.testing.judging import TOLERANCE, assert_close

Inputs = dict[str, Any]
"""The keyword arguments of a case's `op` and `definition`."""
Sizes = dict[str, Any]
"""The keyword arguments of a case's `make`."""
Results = dict[str, Tensor]
"""The outputs as ``"output 0"`` and so on, and the gradient of an input x as ``"d_x"``."""
Cotangents = Callable[[Sequence[Tensor]], Sequence[Tensor | None]]
"""Gives each output its gradient, or None to leave it unused."""


@dataclass(frozen=True)
class Case:
    """An op, what it should compute, and the inputs on which to try it."""

    name: str
    # Inputs -> a tensor or a flat tuple of tensors, through the public op.
    op: Callable[..., Any]
    # The same, as a plain loop over float64 CPU tensors.
    definition: Callable[..., Any]
    # Sizes, each with a small default and B among them -> inputs, with floating tensors in
    # float64 on the default device. It draws from the global generator.
    make: Callable[..., Inputs]
    # The inputs that take the dtype under test. Other floating inputs are float32 or wider.
    activations: tuple[str, ...]
    # The inputs whose first dimension is B, as that of every output is.
    batched: tuple[str, ...]
    # Floating inputs that have no gradient.
    constants: tuple[str, ...] = ()
    # Sizes for gradcheck and the other checks that call the op many times.
    tiny: Sizes = field(default_factory=dict)
    # More sizes at which to compare with the definition. B = 0 is always tried.
    awkward: tuple[Sizes, ...] = ()
    # Sizes that between them reach each tile setting, a model's usual first and the largest last.
    # They are compiled ahead of time, and run on a GPU.
    tiles: tuple[Sizes, ...] = ()
    # Small sizes for `slotfuse check`, one for each path through the kernels. It runs the first in
    # every dtype, and the others in one.
    probes: tuple[Sizes, ...] = ({},)
    # (inputs, expected results) -> the scale on which a result is judged, where not its own.
    scales: Callable[[Inputs, Results], Results] = lambda inputs, expected: {}
    # Whether the output is instead one number for the batch, from products that follow autocast.
    is_loss: bool = False
    toolkit: Literal["triton", "extension"] = "triton"

    def inputs(
        self, device: torch.device | str, dtype: torch.dtype = torch.float32, **sizes: Any
    ) -> Inputs:
        """Random inputs on `device`, with the activations in `dtype`."""
        return self.cast(self.make(**sizes), device, dtype)

    def cast(
        self, inputs: Inputs, device: torch.device | str, dtype: torch.dtype = torch.float32
    ) -> Inputs:
        """`inputs` on `device`, with the activations in `dtype`."""
        wide = torch.promote_types(dtype, torch.float32)

        def convert(name: str, tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point():
                return tensor.to(device)
            return tensor.to(device, dtype if name in self.activations else wide)

        return map_tensors(convert, inputs)

    def leaves(self, inputs: Inputs) -> Inputs:
        """`inputs` detached, requiring a gradient wherever the op has one."""

        def leaf(name: str, tensor: Tensor) -> Tensor:
            wanted = tensor.is_floating_point() and name not in self.constants
            return tensor.detach().requires_grad_(wanted)

        return map_tensors(leaf, inputs)

    def run(
        self,
        inputs: Inputs,
        function: Callable[..., Any] | None = None,
        cotangents: Cotangents | None = None,
    ) -> Results:
        """Every output and gradient of the op, or of `function` in its place."""
        leaves = self.leaves(inputs)
        outputs = as_tuple((function or self.op)(**leaves))
        return results(leaves, outputs, (cotangents or seeded_cotangents)(outputs))

    def expected(self, inputs: Inputs, cotangents: Cotangents | None = None) -> Results:
        """Every output and gradient of the definition, in float64 on the CPU."""
        return self.run(self.cast(inputs, "cpu", torch.float64), self.definition, cotangents)

    def judge(self, inputs: Inputs, actual: Results, expected: Results) -> float:
        """Hold each result to the tolerance of the inputs' dtype, and return the worst error."""
        dtypes = [inputs[name].dtype for name in self.activations if inputs.get(name) is not None]
        tolerance = max(TOLERANCE[dtype] for dtype in dtypes or [torch.float32])
        scales = self.scales(inputs, expected)
        if actual.keys() != expected.keys():
            raise AssertionError(f"the results are {list(actual)}, not {list(expected)}")
        return max(
            assert_close(actual[name], expected[name], tolerance, name, scale=scales.get(name))
            for name in expected
        )

    def check(
        self,
        inputs: Inputs,
        function: Callable[..., Any] | None = None,
        cotangents: Cotangents | None = None,
    ) -> Results:
        """Hold each output and gradient to the definition, and return them."""
        actual = self.run(inputs, function, cotangents)
        self.judge(inputs, actual, self.expected(inputs, cotangents))
        return actual


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float64)


def as_tuple(outputs: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)


def map_tensors(function: Callable[[str, Tensor], Tensor], inputs: Inputs) -> Inputs:
    """`inputs` with ``function(name, tensor)`` in place of each tensor."""
    return {k: function(k, v) if isinstance(v, Tensor) else v for k, v in inputs.items()}


def exact_in_every_dtype(x: Tensor) -> Tensor:
    """`x` rounded to multiples of 1/32, which even bfloat16 holds exactly up to 8."""
    return (x * 32).round() / 32


def seeded_cotangents(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Random gradients that every dtype holds exactly, the same for the same shapes."""
    generator = torch.Generator().manual_seed(1)
    return [exact_in_every_dtype(torch.randn(x.shape, generator=generator)).to(x) for x in outputs]


def results(
    leaves: Inputs, outputs: Sequence[Tensor], cotangents: Sequence[Tensor | None]
) -> Results:
    """The outputs, and the gradients that `cotangents` give the leaves."""
    found = {f"output {i}": output.detach() for i, output in enumerate(outputs)}
    wanted = {k: v for k, v in leaves.items() if isinstance(v, Tensor) and v.requires_grad}
    used = [
        (output, gradient)
        for output, gradient in zip(outputs, cotangents, strict=True)
        if gradient is not None and output.requires_grad
    ]
    if used:
        torch.autograd.backward([output for output, _ in used], [gradient for _, gradient in used])
    for name, leaf in wanted.items():
        found[f"d_{name}"] = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
    return found
