"""The workload of a model, or of a part of one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import slotfuse
from bench.rows import BOTH, PRODUCTS, STEP, WITHOUT_ONEDNN
from bench.trial import Missing, Standard, Trial, need_gpu, one_pass, size_in_bytes
from slotfuse.cuda_graph import CapturedStep

EAGER = ("slotfuse", "slotfuse.patch", "original", "plain")
ALL = (*EAGER, "slotfuse captured", "slotfuse compiled and captured", "torch.compile")
_WARMUP = 3


@dataclass(frozen=True)
class Model:
    name: str
    make: Callable  # sizes as keywords -> (our module, inputs by name), on the default device
    call: Callable  # (our module, **inputs) -> a tensor or a tuple of them
    twin: Callable  # our module -> one of the original's, of the same size
    call_twin: Callable | None = None  # if not `call`
    plain: Callable | None = None  # our module -> one in plain PyTorch, with the same weights
    call_plain: Callable | None = None  # if not the twin's call
    contenders: tuple = ALL
    autocast: bool = True  # to bf16, on a GPU
    cannot_compile: str | None = None  # why torch.compile is not tried on the plain model

    def standard(self, row, device):
        """Our model's result on the reference backend, in float32."""
        model, inputs = self._make(row, device)
        run, leaves = _pass(partial(self.call, model, **inputs), model, inputs, row.passes)
        with slotfuse.use_backend("reference"):
            result = _result(run, leaves, row, device)
        return Standard(result, 1e-1 if self.autocast and device.type == "cuda" else 1e-2)

    def trial(self, contender, row, device):
        captured = "captured" in contender
        if captured:
            need_gpu()
        if contender == "torch.compile" and self.cannot_compile:
            raise Missing(self.cannot_compile)

        model, inputs = self._make(row, device)
        model, call = self.variant(contender, model)
        if "compile" in contender:
            call = torch.compile(call, dynamic=False)

        def mixed():
            with torch.autocast(
                device.type, torch.bfloat16, self.autocast and device.type == "cuda"
            ):
                return call(model, **inputs)

        run, leaves = _pass(mixed, model, inputs, row.passes)
        if contender == WITHOUT_ONEDNN:
            run = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)(run)
        if contender == PRODUCTS:
            return Trial(_products_of(run), dict, held_bytes=None)  # there is no result to check
        held = size_in_bytes(list(model.parameters())) * (3 if row.passes == STEP else 1)
        if captured:  # a replay allocates nothing, so it has no peak to read
            run, held = CapturedStep(run, device, warmup=_WARMUP), None
        replayable = contender == "slotfuse" and "slotfuse captured" in self.contenders
        return Trial(run, lambda: _result(run, leaves, row, device, captured), held, replayable)

    def variant(self, contender, ours):
        """A contender's module, and the function that calls it."""
        call_twin = self.call_twin or self.call
        if contender in ("plain", "torch.compile"):
            if self.plain is None:
                raise Missing("there is no plain version")
            return self.plain(ours), self.call_plain or call_twin
        if contender not in ("original", "slotfuse.patch"):
            return ours, self.call
        twin = with_weights_of(ours, self.twin(ours))
        if contender == "slotfuse.patch":
            slotfuse.patch(twin)
        return twin, call_twin

    def _make(self, row, device):
        torch.manual_seed(0)
        with device:
            return self.make(**row.sizes)


def _products_of(run):
    """A function that repeats the two-dimensional products of `run`, on the same operands."""
    aten, products = torch.ops.aten, []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.overloadpacket in (aten.mm, aten.addmm, aten.addmm_):
                products.append([operand.detach() for operand in args[-2:]])
            return op(*args, **kwargs or {})

    with Recorder():
        run()

    def repeat():
        for left, right in products:
            torch.mm(left, right)

    return repeat


def with_weights_of(ours, twin):
    twin.load_state_dict(ours.state_dict())
    return twin.to(next(ours.parameters()).device)


def _pass(call, model, inputs, passes):
    """The function to time, and the leaves whose gradients it returns."""
    leaves = dict(sorted(model.named_parameters()))
    if passes != STEP:
        leaves |= {k: x for k, x in inputs.items() if torch.is_tensor(x) and x.requires_grad}
        leaves = list(leaves.values()) if passes == BOTH else []
        return one_pass(call, leaves, passes), leaves

    on_gpu = next(model.parameters()).is_cuda
    optimizer = torch.optim.AdamW(leaves.values(), lr=3e-4, fused=True, capturable=on_gpu)

    def step():
        loss = call()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step, []


def _result(run, leaves, row, device, captured=False):
    """What is checked comes from a replay, if there are any."""
    torch.manual_seed(0)
    if row.passes == STEP:
        steps = _WARMUP + 2 if device.type == "cuda" else 2
        losses = torch.stack([run().clone() for _ in range(steps)])
        return {"the loss": losses, "the fall of the loss": losses[0] - losses[-1]}

    for _ in range(_WARMUP if captured else 0):
        run()
    tensors = run()
    n_outputs = len(tensors) - len(leaves)
    result = {f"output {i}": output for i, output in enumerate(tensors[:n_outputs])}
    if leaves:
        pairs = zip(tensors[n_outputs:], leaves, strict=True)
        gradients = [torch.zeros_like(leaf) if grad is None else grad for grad, leaf in pairs]
        result["the gradient"] = torch.cat([gradient.flatten() for gradient in gradients])
    return result
