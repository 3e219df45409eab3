"""Runs the device code of csrc/ on the CPU, behind the real Python ops.

The same sources are compiled by the host's C++ compiler against the headers in include/, and
scheduler.cpp gives each CUDA thread a fiber.
"""

import fcntl
import hashlib
import importlib.util
import os
import subprocess
import sys
import sysconfig
from functools import cache
from pathlib import Path

import pybind11

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
BUILD = HERE.parents[1] / "build" / "host_cuda"

COMPILER = [os.environ.get("CXX", "c++"), "-std=c++17", "-fPIC", "-fvisibility=hidden"]
INCLUDES = [f"-I{HERE / 'include'}", f"-I{CSRC}"]
PYTHON = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
# A misaligned load or an overflowing index works on the host, so have it reported and fatal.
DEVICE_CODE = [
    "-O1",
    "-fno-strict-aliasing",
    "-fsanitize=alignment,shift,signed-integer-overflow,integer-divide-by-zero",
    "-fsanitize-undefined-trap-on-error",
]
MODULE = ["-shared", *(["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else [])]


def install(monkeypatch):
    """Send CPU tensors to the CUDA kernels. The first call that wants a kernel compiles them."""
    from slotfuse import extension, plans

    monkeypatch.setattr(extension, "takes_cpu_kernels", lambda device: False)
    monkeypatch.setattr(extension, "_obstacle", lambda device: None)
    monkeypatch.setattr(extension, "_load", _load)
    monkeypatch.setattr(extension, "_call_on", lambda device, function, *rest: function(*rest))
    monkeypatch.setattr(extension, "_current_stream", lambda device: 0)
    plans.forget_plans()


def build(kernels, *others):
    """A shared library of the CUDA sources `kernels`, the scheduler and the objects `others`."""
    objects = [_compile(source, *DEVICE_CODE) for source in kernels]
    objects += [_compile(HERE / "scheduler.cpp", "-O2"), *others]
    return _made([*COMPILER, *MODULE, *objects], [], ".so")


@cache
def _load():
    host_code = [_compile(source, *PYTHON) for source in sorted(CSRC.glob("*.cpp"))]
    library = build(sorted(CSRC.glob("*.cu")), *host_code)
    spec = importlib.util.spec_from_file_location("_cuda", library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _compile(source, *flags):
    headers = [*CSRC.glob("*.h"), *CSRC.glob("*.cuh"), *HERE.glob("include/*.h")]
    command = [*COMPILER, *INCLUDES, *flags, "-x", "c++", "-c", source]
    return _made(command, [source, *sorted(headers)], ".o")


def _made(command, inputs, suffix):
    """The output of `command`, kept between runs and shared between test workers."""
    contents = [str(command).encode(), *(path.read_bytes() for path in inputs)]
    output = BUILD / (hashlib.sha256(b"".join(contents)).hexdigest()[:16] + suffix)
    BUILD.mkdir(parents=True, exist_ok=True)
    with (BUILD / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not output.exists():
            subprocess.run([*command, "-o", BUILD / "partial"], check=True)
            (BUILD / "partial").rename(output)
    return output
