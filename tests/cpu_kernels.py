"""Builds the CPU kernels for the tests, where none is installed or sanitizers are wanted."""

import fcntl
import os
import subprocess
import sys
from pathlib import Path

import slotfuse
from slotfuse import extension

ROOT = Path(__file__).parents[1]
SANITIZERS = "-fsanitize=address,undefined -fno-sanitize-recover=all"


def provide(sanitize):
    """Have slotfuse find the kernels. With `sanitize`, Python needs the ASan runtime preloaded."""
    if sanitize or not list(Path(slotfuse.__file__).parent.glob("_cpu_*")):
        folder = ROOT / "build" / ("cpu_sanitized" if sanitize else "cpu")
        _build(folder, SANITIZERS if sanitize else None)
        slotfuse.__path__.insert(0, str(folder / "slotfuse"))
        extension.load_cpu_kernels.cache_clear()
        extension._obstacle.cache_clear()
        assert Path(extension.load_cpu_kernels().__file__).is_relative_to(folder)


def _build(folder, flags):
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    environment |= {"SLOTFUSE_BUILD_CUDA": "0", "SLOTFUSE_BUILD_CPU": "1"}
    if flags:
        environment |= dict.fromkeys(("CFLAGS", "CXXFLAGS", "LDFLAGS"), flags)
    command = [
        sys.executable,
        "setup.py",
        "-q",
        "build_ext",
        "-b",
        folder,
        "-t",
        folder / "objects",
    ]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:  # test workers share the build
        fcntl.flock(lock, fcntl.LOCK_EX)
        subprocess.run(command, cwd=ROOT, env=environment, check=True)
    # To setup.py, a build that fails is only a warning.
    assert list(folder.glob("slotfuse/_cpu_default*")), "the CPU kernels did not compile"
