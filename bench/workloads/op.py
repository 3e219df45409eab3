"""The workload of one op."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

import slotfuse
from bench.rows import BOTH, COMPILED_OP, COMPILER
from bench.trial import Standard, Trial, one_pass, size_in_bytes

_TOLERANCE = {torch.float32: 1e-2, torch.bfloat16: 3e-2, torch.float16: 3e-2}


@dataclass(frozen=True)
class Entry:
    """One contender. Only `function` is timed, so each gets its inputs in the layout it likes."""

    function: Callable
    prepare: Callable = lambda **inputs: tuple(inputs.values())  # inputs -> arguments
    finish: Callable = lambda outputs, inputs: outputs  # -> the outputs that all contenders share
    replayable: bool = True  # False if it launches on a stream of its own, which a graph misses
    uses_numpy: bool = False  # whose memory PyTorch's allocator does not see


def compiled(entry):
    return replace(entry, function=torch.compile(entry.function, dynamic=False))


def baselines(plain, original=None):
    """The entry `plain`, eager and compiled, after the one that `original` loads, if given."""
    theirs = {"original": original} if original else {}
    return theirs | {"plain": lambda: plain, COMPILER: lambda: compiled(plain)}


def on_reference(function):
    def call(*arguments):
        with slotfuse.use_backend("reference"):
            return function(*arguments)

    return call


def compiled_fallback(function, **options):
    """slotfuse's reference, compiled. It serves where the compiler would unroll a plain loop."""
    return Entry(on_reference(torch.compile(function, dynamic=False)), **options)


@dataclass(frozen=True)
class Op:
    name: str
    make: Callable  # (dtype, sizes as keywords) -> inputs by name, on the default device
    ours: Entry
    others: dict  # name -> a function that returns an Entry, or raises Missing
    constants: tuple = ()  # floating inputs without a gradient
    rereads: tuple | None = None  # the inputs that a backward pass must read, if not all
    half_precision: bool = True  # whether a GPU's default dtype is bf16

    @property
    def contenders(self):
        return ["slotfuse", *([COMPILED_OP] if COMPILER in self.others else []), *self.others]

    def standard(self, row, device):
        """The reference backend's result, one precision up."""
        inputs, dtype = self._inputs(row, device), self._dtype(row, device)
        wide = torch.float64 if dtype == torch.float32 else torch.float32
        widened = {name: x.to(wide) if _is_float(x) else x for name, x in inputs.items()}
        exact = replace(self.ours, function=on_reference(self.ours.function))
        result = {name: x.float() for name, x in self._result(exact, widened, row).items()}
        return Standard(result, _TOLERANCE[dtype], self._moved_bytes(inputs, row))

    def trial(self, contender, row, device):
        ours = {"slotfuse": lambda: self.ours, COMPILED_OP: lambda: compiled(self.ours)}
        entry = (ours | self.others)[contender]()
        inputs = self._inputs(row, device)
        prepared = entry.prepare(**self._leaves(inputs))
        arguments = [
            x.detach().requires_grad_(x.requires_grad) if _is_float(x) else x for x in prepared
        ]
        leaves = [x for x in arguments if _is_float(x) and x.requires_grad]
        run = one_pass(lambda: entry.function(*arguments), leaves, row.passes)

        def result():
            # slotfuse replays a plan from its third call on, and that is the one to check.
            for _ in range(2 if contender == "slotfuse" else 1):
                run()
            return self._result(entry, inputs, row)

        return Trial(run, result, None if entry.uses_numpy else 0, entry.replayable)

    def _dtype(self, row, device):
        default = "bfloat16" if device.type == "cuda" and self.half_precision else "float32"
        return getattr(torch, row.sizes.get("dtype", default))

    def _inputs(self, row, device):
        torch.manual_seed(0)
        with device:
            return self.make(**row.sizes | {"dtype": self._dtype(row, device)})

    def _leaves(self, inputs):
        """Copies, since a peer may overwrite its inputs."""
        return {
            name: x.clone().requires_grad_(name not in self.constants) if _is_float(x) else x
            for name, x in inputs.items()
        }

    def _result(self, entry, inputs, row):
        inputs = self._leaves(inputs)
        leaves = {name: x for name, x in inputs.items() if _is_float(x) and x.requires_grad}

        def call():
            return entry.finish(entry.function(*entry.prepare(**inputs)), inputs)

        tensors = one_pass(call, list(leaves.values()), row.passes)()
        gradients = [f"the gradient of {name}" for name in leaves if row.passes == BOTH]
        outputs = [f"output {i}" for i in range(len(tensors) - len(gradients))]
        return dict(zip(outputs + gradients, tensors, strict=True))

    @torch.no_grad()
    def _moved_bytes(self, inputs, row):
        outputs = on_reference(self.ours.function)(*self.ours.prepare(**inputs))
        moved = [inputs, outputs]
        if row.passes == BOTH:
            gradients = [x for k, x in inputs.items() if _is_float(x) and k not in self.constants]
            moved += [[inputs[name] for name in self.rereads or inputs], outputs, gradients]
        return size_in_bytes(moved)


def _is_float(value):
    return torch.is_tensor(value) and value.is_floating_point()
