"""Compiles the Triton kernels for a GPU that need not be there, and prints what each one uses.

    python tests/ahead_of_time.py 90 gated_slot_attention --dtypes bfloat16 --tiles 0

The ops run on CPU tensors with every launch turned into a compilation, so Triton specialises on the
very arguments that it would get. It needs a process of its own, without the interpreter.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
import time

os.environ.pop("TRITON_INTERPRET", None)

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import slotfuse.backend
from slotfuse.testing import all_cases


class AbsentGpu:
    def __init__(self, architecture):
        self.target = GPUTarget("cuda", architecture, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {
        "warps": kernel.metadata.num_warps,
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "wgmma": "wgmma" in kernel.asm["ptx"],
        "atomics": bool(re.search(r"\b(atom|red)\.global", kernel.asm["ptx"])),
    }


def compile_kernels(case, dtypes, tiles):
    seen, run = set(), JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        start = time.process_time()
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            row = {"case": case.name, "dtype": dtype, "tile": tile, "kernel": kernel.name}
            row |= resources(kernel) | {"seconds": round(time.process_time() - start, 1)}
            print(json.dumps(row), flush=True)

    JITFunction.run = compile_only
    for dtype in dtypes:
        for tile in sorted({tile % len(case.tiles) for tile in tiles or range(len(case.tiles))}):
            try:
                case.run(case.inputs("cpu", getattr(torch, dtype), **case.tiles[tile]))
            except RuntimeError as error:
                if "slots in torch.float64" not in str(error):  # a documented limit
                    raise
    JITFunction.run = run


def count_variants(case):
    """How many compilations each kernel would need over 200 batch sizes and lengths."""
    variants, compile_ = {}, JITFunction._do_compile
    JITFunction._do_compile = lambda self, key, *_: variants.setdefault(self, set()).add(key)
    sizes = case.tiles[0]
    has_length = "T" in sizes or "T" in case.tiny
    for step in range(200):
        length = {"T": 2 + 3 * step % 299} if has_length else {}
        inputs = case.inputs("cpu", torch.bfloat16, **sizes | {"B": 1 + step % 3} | length)
        case.run(inputs, cotangents=lambda outputs: list(map(torch.empty_like, outputs)))
    JITFunction._do_compile = compile_
    for kernel, keys in variants.items():
        print(json.dumps({"case": case.name, "kernel": kernel.__name__, "variants": len(keys)}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture", type=int)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16"])
    parser.add_argument("--tiles", nargs="+", type=int, help="indices into each case's tiles")
    parser.add_argument("--count-variants", action="store_true")
    args = parser.parse_args()

    triton.runtime.driver.set_active(AbsentGpu(args.architecture))
    slotfuse.backend._INTERPRETING = True  # lets CPU tensors reach the launchers
    with slotfuse.use_backend("kernel"):
        for case in all_cases():
            if case.toolkit == "triton" and case.name in (args.cases or [case.name]):
                if args.count_variants:
                    count_variants(case)
                else:
                    compile_kernels(case, args.dtypes, args.tiles)


if __name__ == "__main__":
    main()
