"""Builds this tree into a folder of its own, without a network, and for the present GPU alone."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from bench import ROOT
from bench.processes import guard_of

_BUILT = re.compile(r"__pycache__|\.egg-info|\.so$")
_FOLDERS = ("python", "triton_kernels", "csrc")
_FILES = ("setup.py", "pyproject.toml", "README.md")
_ARCHITECTURE = """import torch
print("%d.%d" % torch.cuda.get_device_capability() if torch.cuda.is_available() else "")"""


def install(target, should_stop):
    """Install slotfuse into `target`, unless the same code is there for the same GPU already."""
    architecture = _present_architecture() or os.environ.get("TORCH_CUDA_ARCH_LIST", "")
    sources = [ROOT / name for name in _FILES] + sorted(
        path
        for name in _FOLDERS
        for path in (ROOT / name).rglob("*")
        if path.is_file() and not _BUILT.search(str(path.relative_to(ROOT)))
    )
    digest = hashlib.sha256(f"{sys.version} {architecture}".encode())
    for path in sources:
        digest.update(bytes(path.relative_to(ROOT)) + path.read_bytes())
    stamp = target / f"{digest.hexdigest()}.stamp"
    if stamp.exists():
        return

    print(f"Building slotfuse for {architecture or 'the CPU'} in {target}", flush=True)
    if architecture:
        if _pip(sources, target, {"TORCH_CUDA_ARCH_LIST": architecture}, should_stop):
            if list(target.glob("slotfuse/_cuda*")):  # without nvcc, the next run should try again
                stamp.touch()
            return
        print("That failed. The graph ops will take their fallbacks.", flush=True)
    if not _pip(sources, target, {"SLOTFUSE_BUILD_CUDA": "0"}, should_stop):
        raise ValueError("pip could not install slotfuse, for the reason above")
    if not architecture:
        stamp.touch()


def _present_architecture():
    done = subprocess.run([sys.executable, "-c", _ARCHITECTURE], stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise ValueError(f"the report needs torch, which {sys.executable} cannot import")
    return done.stdout.strip()


def _pip(sources, target, environment, should_stop):
    """Build from a copy, so that no file of an earlier build can enter this one."""
    shutil.rmtree(target, ignore_errors=True)
    with tempfile.TemporaryDirectory() as folder:
        for path in sources:
            copy = folder / path.relative_to(ROOT)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy)
        # Only the licence's fields need setuptools 77, and the environment may have an older one.
        project = Path(folder, "pyproject.toml")
        project.write_bytes(re.sub(rb"(?m)^license.*\n", b"", project.read_bytes()))
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps"]
        command += ["--no-build-isolation", "--disable-pip-version-check", "--target", target]
        pip = subprocess.Popen(
            [*command, folder], env=os.environ | environment, start_new_session=True
        )
        with guard_of(pip):
            while True:
                try:
                    return pip.wait(0.2) == 0
                except subprocess.TimeoutExpired:
                    if should_stop():
                        raise InterruptedError("stopped while slotfuse was being built") from None
