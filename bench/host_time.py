"""Measures the host time of each op: what Python spends on a call while the GPU does nothing.

    python -m bench.host_time                        # this checkout
    python -m bench.host_time --against ../other     # and another one, side by side

It needs no GPU. The ops run on small CPU tensors, Triton compiles their kernels for an H100, and a
stand-in driver drops each launch. So the figures cover the checks, the allocations, autograd and
Triton's Python code, and leave out the CUDA driver and the C++ that calls it.

Each checkout runs in a process of its own. They take turns, and the least CPU time of a round
counts. "With backward" differentiates a whole round at once, as a model's backward pass does.
"""

import argparse
import gc
import importlib.util
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

CALLS_PER_ROUND = 50


class StandInDriver:
    """What Triton asks of a driver. Each launch goes to `on_launch`, which is given the kernel."""

    def __init__(self, on_launch: Callable[..., None] = lambda *launch: None) -> None:
        self.utils = self
        self.launcher_cls = lambda source, metadata: partial(on_launch, metadata)

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", 90, 32)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"max_shared_mem": 227 * 1024}

    def load_binary(self, *binary: Any) -> tuple[Any, ...]:
        """The module, the function, its registers, its spills and the most threads it may have."""
        return "module", "function", 0, 0, 1024


class _StandInExtension:
    def __getattr__(self, name: str) -> Callable[..., int]:
        setattr(self, name, lambda *arguments: 64)  # which serves as the size of a workspace
        return getattr(self, name)


def use_stand_ins(checkout: Path) -> None:
    """Import slotfuse from `checkout`, and have it take CPU tensors for those of a GPU."""
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ["SLOTFUSE_BACKEND"] = "kernel"
    torch.set_num_threads(1)
    packages = {"slotfuse": "python/slotfuse", "slotfuse.triton_kernels": "triton_kernels"}
    for name, folder in packages.items():
        spec: Any = importlib.util.spec_from_file_location(name, checkout / folder / "__init__.py")
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])

    import triton

    triton.runtime.driver.set_active(StandInDriver())
    sys.modules["slotfuse._cuda"] = _StandInExtension()  # type: ignore[assignment]
    device_index = torch.cuda._get_device_index
    stand_ins: dict[str, dict[str, Any]] = {
        "slotfuse.backend": {"_INTERPRETING": True},
        "slotfuse.extension": {
            "gpu_obstacle": lambda device: None,
            "takes_cpu_kernels": lambda device: False,
        },
        "slotfuse.ops.arguments": {"can_read": lambda tensor: False},  # as on a GPU
        # PyTorch's Python code for devices and streams still runs, above these.
        "torch._C": {"_cuda_getDevice": lambda: None, "_cuda_getCurrentRawStream": bool},
        "torch.cuda": {
            "_initialized": True,
            "_get_device_index": lambda device, optional: device_index(0, optional),
            "_exchange_device": int,
            "_maybe_exchange_device": int,
        },
    }
    for module, attributes in stand_ins.items():
        vars(importlib.import_module(module)).update(attributes)


@cache
def calls() -> dict[str, Callable[[], Any]]:
    """One call of each op. The tensors are small, so that the CPU's allocator costs little."""
    import slotfuse as sf

    def leaf(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, requires_grad=True)

    wide = partial(leaf, dtype=torch.float32)
    x, weight, token, gates = leaf(1, 4, 16), wide(16), leaf(1, 16), wide(1, 4, 16)
    q, k, cos = leaf(1, 4, 2, 16), leaf(1, 4, 1, 16), torch.zeros(4, 8)
    slots, field, dense = leaf(1, 4, 16, 1, 16), wide(1, 8, 4), wide(1, 8, 8)
    step = leaf(1, 1, 2, 16), *[leaf(1, 1, 1, 16)] * 2, *[wide(1, 1, 16)] * 2
    state = wide(1, 16, 1, 16), wide(1, 16, 1, 16)
    attend = partial(sf.gated_slot_attention, read_before_write=True)
    graph, drives = sf.knn_graph(field, 2), wide(2, 1, 8, 4)
    return {
        "rms_norm": partial(sf.rms_norm, x, weight, 1e-6),
        "add_rms_norm": partial(sf.add_rms_norm, x, x, weight, 1e-6),
        "rope": partial(sf.rope, q, k, cos, cos),
        "rms_norm_rope": partial(sf.rms_norm_rope, q, k, weight, weight, cos, cos, eps=1e-6),
        "belt_shift": partial(sf.belt_shift, x, x, wide(1, 4), token, token, token, 2),
        "slot_gates": partial(sf.slot_gates, x, leaf(1, 4, 1)),
        "gated_scan": partial(sf.gated_scan, gates, x),
        "slot_attention": partial(sf.slot_attention, q, slots, slots),
        "gated_slot_attention": partial(attend, q, k, k, gates, gates),
        "gated_slot_attention, T = 1": partial(attend, *step, initial_state=state),
        "knn": partial(sf.knn, field, 2),
        "knn_graph": partial(sf.knn_graph, field, 2),
        "Graph.from_dense": partial(sf.Graph.from_dense, dense > 0),
        "Graph.adjacency": graph.adjacency,
        "Graph.laplacian": graph.laplacian,
        "normalized_laplacian": partial(sf.normalized_laplacian, dense),
        "laplacian_apply": partial(sf.laplacian_apply, graph, field),
        "total_variation": partial(sf.total_variation, graph, field),
        "synchrony": partial(sf.synchrony, graph, field),
        "algebraic_connectivity": partial(sf.algebraic_connectivity, graph),
        "evolve_field": lambda: sf.evolve_field(field, drives, retention=0.9, alpha=0.1, k=2),
    }


def _names() -> list[str]:
    return list(calls())


def _differentiable(result: Any) -> list[torch.Tensor]:
    """The outputs of a call that a model differentiates, which leaves out a state."""
    outputs = result if isinstance(result, tuple) else (result,)
    return [each for each in outputs if isinstance(each, torch.Tensor) and each.requires_grad]


def time_round(name: str, backward: bool) -> float | None:
    """Microseconds of CPU time for each call, or None if the op, or its backward, is absent."""
    if name.isidentifier() and not hasattr(sys.modules["slotfuse"], name):
        return None
    call = calls()[name]
    gradients = [torch.zeros_like(output) for output in _differentiable(call())]
    if backward and not gradients:
        return None
    gc.collect(0)
    start = time.process_time()
    with torch.set_grad_enabled(backward):
        results = [call() for _ in range(CALLS_PER_ROUND)]
    spent = time.process_time() - start
    if backward:
        outputs = [output for result in results for output in _differentiable(result)]
        start = time.process_time()
        torch.autograd.backward(outputs, gradients * CALLS_PER_ROUND)
        spent += time.process_time() - start
    return spent / CALLS_PER_ROUND * 1e6


def _cell(times: list[float | None]) -> str:
    found = [each for each in times if each is not None]
    ratio = f" ({found[1] / found[0]:.2f})" if len(found) == 2 else ""
    return " -> ".join(f"{each:.1f}" for each in found) + ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ops", nargs="*", help="the rows to measure; all by default")
    parser.add_argument("--against", type=Path, help="the root of a checkout to compare with")
    parser.add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()
    if args.against and not (args.against / "python/slotfuse").is_dir():
        parser.error(f"--against must be a checkout of slotfuse, got {args.against}")

    spawn = multiprocessing.get_context("spawn")
    checkouts = filter(None, [args.against, Path(__file__).parents[1]])
    workers = [ProcessPoolExecutor(1, spawn, use_stand_ins, (path,)) for path in checkouts]
    names = workers[-1].submit(_names).result()
    if unknown := set(args.ops) - set(names):
        parser.error(f"ops must be among {names}, got {sorted(unknown)}")

    def best(name: str, backward: bool) -> list[float | None]:
        rounds = [
            [worker.submit(time_round, name, backward).result() for worker in workers]
            for _ in range(args.rounds)
        ]
        return [None if None in times else min(times) for times in zip(*rounds, strict=True)]

    print("| Op | Forward, us | With backward, us |\n| --- | --- | --- |")
    for name in args.ops or names:
        print(f"| {name} | {_cell(best(name, False))} | {_cell(best(name, True))} |", flush=True)


if __name__ == "__main__":
    main()
