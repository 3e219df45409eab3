"""The table of ops under test. Each module of this package lists some in `CASES`.

A `Case` puts an op through the pitfall suite, gradcheck, opcheck and ahead-of-time compilation.
"""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from judging import TOLERANCE, assert_close


@dataclass(frozen=True)
class Case:
    name: str
    # Keyword arguments -> a tensor or a flat tuple of tensors, through the public op.
    op: Callable
    # The same, as a plain loop over float64 CPU tensors.
    definition: Callable
    # Sizes as keywords, each with a small default and B among them -> keyword arguments, with
    # floating tensors in float64 on the CPU. It draws from the global generator.
    make: Callable
    # The inputs that take the dtype under test. Other floating inputs are float32 or wider.
    activations: tuple[str, ...]
    # The inputs whose first dimension is B, as that of every output is.
    batched: tuple[str, ...]
    # Floating inputs that have no gradient.
    constants: tuple[str, ...] = ()
    # Sizes for gradcheck and the other checks that call the op many times.
    tiny: dict = field(default_factory=dict)
    # More sizes at which to compare with the definition. B = 0 is always tried.
    awkward: tuple[dict, ...] = ()
    # Sizes that between them reach each tile setting, a model's usual first and the largest last.
    # They are compiled ahead of time, and run on a GPU.
    tiles: tuple[dict, ...] = ()
    # (inputs, expected results) -> {result: the scale on which it is judged}, if not its own.
    scales: Callable = lambda inputs, expected: {}
    # "triton" or "cuda"
    toolkit: str = "triton"

    def inputs(self, device, dtype=torch.float32, **sizes):
        return self.cast(self.make(**sizes), device, dtype)

    def cast(self, inputs, device, dtype=torch.float32):
        wide = torch.promote_types(dtype, torch.float32)

        def convert(name, tensor):
            if not tensor.is_floating_point():
                return tensor.to(device)
            return tensor.to(device, dtype if name in self.activations else wide)

        return map_tensors(convert, inputs)

    def leaves(self, inputs):
        """`inputs` detached, requiring a gradient wherever the op has one."""

        def leaf(name, tensor):
            wanted = tensor.is_floating_point() and name not in self.constants
            return tensor.detach().requires_grad_(wanted)

        return map_tensors(leaf, inputs)

    def run(self, inputs, function=None, cotangents=None):
        """Every output and gradient of the op, or of `function` in its place, by name.

        `cotangents` maps the outputs to their gradients, with None for an unused one.
        """
        leaves = self.leaves(inputs)
        outputs = as_tuple((function or self.op)(**leaves))
        return results(leaves, outputs, (cotangents or seeded_cotangents)(outputs))

    def expected(self, inputs, cotangents=None):
        exact = map_tensors(
            lambda _, x: x.cpu().double() if x.is_floating_point() else x.cpu(), inputs
        )
        return self.run(exact, self.definition, cotangents)

    def judge(self, inputs, actual, expected):
        dtypes = [inputs[name].dtype for name in self.activations if inputs.get(name) is not None]
        tolerance = max(TOLERANCE[dtype] for dtype in dtypes or [torch.float32])
        scales = self.scales(inputs, expected)
        assert actual.keys() == expected.keys()
        for name in expected:
            assert_close(actual[name], expected[name], tolerance, name, scale=scales.get(name))

    def check(self, inputs, function=None, cotangents=None):
        """Hold each output and gradient to the definition, and return them."""
        actual = self.run(inputs, function, cotangents)
        self.judge(inputs, actual, self.expected(inputs, cotangents))
        return actual


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def map_tensors(function, inputs):
    return {k: function(k, v) if isinstance(v, torch.Tensor) else v for k, v in inputs.items()}


def seeded_cotangents(outputs):
    """Random gradients that every dtype holds exactly, the same for the same shapes."""
    generator = torch.Generator().manual_seed(1)
    draws = [(torch.randn(x.shape, generator=generator) * 32).round() / 32 for x in outputs]
    return [draw.to(x) for draw, x in zip(draws, outputs, strict=True)]


def results(leaves, outputs, cotangents):
    found = {f"output {i}": output.detach() for i, output in enumerate(outputs)}
    wanted = {k: v for k, v in leaves.items() if isinstance(v, torch.Tensor) and v.requires_grad}
    used = [
        (output, gradient)
        for output, gradient in zip(outputs, cotangents, strict=True)
        if gradient is not None and output.requires_grad
    ]
    if used:
        torch.autograd.backward(*zip(*used, strict=True))
    for name, leaf in wanted.items():
        found[f"d_{name}"] = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
    return found


def all_cases():
    modules = [f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__)]
    return [case for module in modules for case in importlib.import_module(module).CASES]
