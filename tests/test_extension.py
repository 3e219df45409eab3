"""Building the CUDA extension, doing without it, and the shim that runs it on the CPU."""

import ctypes
import importlib.util
import os
import platform
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path
from types import SimpleNamespace

import host_cuda
import pytest
import setuptools
import torch

import slotfuse

ROOT = Path(__file__).parents[1]
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


def assert_compiles_without_spills(architecture, folder):
    command = ["nvcc", "-std=c++17", f"-gencode=arch=compute_80,code=sm_{architecture}"]
    command += ["-Werror=all-warnings", "-Xptxas=-v", "-cubin"]
    for source in ROOT.glob("csrc/*.cu"):
        done = subprocess.run([*command, source], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert set(re.findall(r"(\d+) bytes (?:spill|stack frame)", done.stderr)) == {"0"}, source


@needs_nvcc
def test_nvcc_compiles_every_kernel_for_hopper_without_spills(tmp_path):
    assert_compiles_without_spills(90, tmp_path)


@needs_nvcc
@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 86, 89, 120])
def test_nvcc_compiles_every_kernel_for_other_cards_without_spills(architecture, tmp_path):
    assert_compiles_without_spills(architecture, tmp_path)


@pytest.fixture
def configure(monkeypatch, tmp_path):
    """Runs setup.py beside an nvcc that only answers questions, and returns the GPU targets."""

    def run(release=13, **environment):
        nvcc = tmp_path / "bin" / "nvcc"
        nvcc.parent.mkdir()
        answers = f"--version) echo release {release}.0;; *) echo sm_75 sm_80 sm_86 sm_90 sm_120;;"
        nvcc.write_text(f"#!/bin/sh\ncase $1 in {answers} esac\n")
        nvcc.chmod(0o755)
        monkeypatch.setattr(shutil, "which", lambda name: name if name == str(nvcc) else None)
        monkeypatch.setattr(os, "environ", {"CUDA_HOME": str(tmp_path)} | environment)
        monkeypatch.setattr(setuptools, "setup", (settings := {}).update)
        monkeypatch.chdir(ROOT)
        codes = runpy.run_path("setup.py")["CODES"]
        names = [module.name for module in settings["ext_modules"]]
        assert ("slotfuse._cuda" in names) == bool(codes)
        assert ("slotfuse._cpu_default" in names) == ("SLOTFUSE_BUILD_CPU" not in environment)
        return " ".join(codes)

    return run


@pytest.mark.skipif(sys.platform != "linux", reason="the extension is built on Linux only")
@pytest.mark.parametrize(
    ("situation", "targets"),
    [
        ({}, "sm_80 sm_90 sm_120 compute_80"),
        ({"TORCH_CUDA_ARCH_LIST": "7.5;8.6;9.0a+PTX"}, "compute_90 sm_86 sm_90"),
        ({"TORCH_CUDA_ARCH_LIST": "Turing Ampere"}, "compute_86 sm_80 sm_86"),
        ({"TORCH_CUDA_ARCH_LIST": "All"}, "sm_80 sm_90 sm_120 compute_80"),
        ({"TORCH_CUDA_ARCH_LIST": "9.0 13.1"}, "compute_80 sm_90"),
        ({"TORCH_CUDA_ARCH_LIST": "7.0 7.5"}, ""),
        ({"SLOTFUSE_BUILD_CUDA": "0"}, ""),
        ({"SLOTFUSE_BUILD_CPU": "0"}, "sm_80 sm_90 sm_120 compute_80"),
        ({"CUDA_HOME": ""}, ""),
        ({"release": 11}, ""),
    ],
)
def test_what_setup_builds(situation, targets, configure):
    assert configure(**situation) == targets


@needs_nvcc
@pytest.mark.slow
def test_the_sdist_builds_an_extension_that_needs_neither_torch_nor_libcudart(tmp_path):
    def build(kind, source):
        command = [sys.executable, "-m", "build", "--no-isolation", kind, "-o", tmp_path, source]
        subprocess.run(command, check=True, env=os.environ | {"TORCH_CUDA_ARCH_LIST": "9.0+PTX"})

    build("--sdist", ROOT)
    with tarfile.open(*tmp_path.glob("*.tar.gz")) as sdist:
        sdist.extractall(tmp_path / "a path", filter="data")
    build("--wheel", *(tmp_path / "a path").iterdir())
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        name = f"slotfuse/_cuda{sysconfig.get_config_var('EXT_SUFFIX')}"
        library = Path(wheel.extract(name, tmp_path))
    assert not re.search("torch|cuda", subprocess.check_output(["ldd", library], text=True))
    script = "import _cuda; assert _cuda.connectivity_workspace(4096) > 0"
    subprocess.run([sys.executable, "-c", script], cwd=library.parent, check=True)


@pytest.fixture
def extension(monkeypatch, tmp_path):
    """slotfuse.extension as it starts up, on a good GPU, looking for its library in `tmp_path`."""
    spec = importlib.util.find_spec("slotfuse.extension")
    fresh = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(fresh)
    fresh.gpu_obstacle = lambda device: None
    fresh._call_on = lambda device, function: function()
    monkeypatch.setattr(slotfuse, "__path__", [str(tmp_path)])
    editable = [finder for finder in sys.meta_path if "__editable__" in repr(finder)]
    monkeypatch.setattr(sys, "meta_path", [f for f in sys.meta_path if f not in editable])
    for name in ("cuda", *(f"cpu_{each}" for each in fresh.INSTRUCTION_SETS)):
        monkeypatch.delitem(sys.modules, f"slotfuse._{name}", raising=False)
    return fresh


@pytest.mark.parametrize("device", ["cuda:0", "cpu"])
def test_a_missing_extension_is_a_reason(device, extension):
    assert " not built" in extension.extension_toolkit(torch.device(device))


@pytest.mark.parametrize(("device", "name"), [("cuda:0", "_cuda"), ("cpu", "_cpu_default")])
def test_a_broken_extension_is_a_reason(device, name, extension, tmp_path):
    (tmp_path / f"{name}{sysconfig.get_config_var('EXT_SUFFIX')}").write_text("not a library")
    assert "cannot be loaded" in extension.extension_toolkit(torch.device(device))


@pytest.mark.parametrize(
    ("capability", "built", "expected"),
    [
        ("AVX512", "avx512 avx2 default", "avx512"),
        ("AVX512", "avx2 default", "avx2"),
        ("AVX2", "avx512 avx2 default", "avx2"),
        ("DEFAULT", "avx512 avx2 default", "default"),
        ("SVE256", "default", "default"),
    ],
)
def test_the_cpu_build_that_is_loaded(capability, built, expected, extension, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    for name in built.split():
        module = SimpleNamespace(name=name, share_threads=lambda address: None)
        monkeypatch.setitem(sys.modules, f"slotfuse._cpu_{name}", module)
    assert extension.load_cpu_kernels().name == expected


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_a_wheel_builds_without_a_compiler_that_works(compiler, tmp_path):
    source = tmp_path / "source"
    for name in ("python", "triton_kernels", "csrc"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("*.so", "*.pyc"))
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    environment = os.environ | {"CC": compiler, "CXX": compiler, "SLOTFUSE_BUILD_CUDA": "0"}
    command = [sys.executable, "-m", "build", "--no-isolation", "--wheel", "-o", tmp_path, source]
    subprocess.run(command, check=True, env=environment)
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        assert "slotfuse/reference/knn.py" in wheel.namelist()
        assert not any(name.endswith(".so") for name in wheel.namelist())


@pytest.mark.skipif(platform.machine() != "x86_64", reason="elsewhere there is one CPU build")
def test_the_cpu_builds_run_side_by_side_and_share_no_object(tmp_path):
    """This compiler writes its arguments as its output, once two builds have started."""
    compiler, started = tmp_path / "compiler", tmp_path / "started"
    started.mkdir()
    compiler.write_text(f"""#!/bin/sh
for word; do [ "$before" = -o ] && output=$word; before=$word; done
touch {started}/$$
for try in $(seq 100); do [ $(ls {started} | wc -l) -gt 1 ] && break; sleep 0.1; done
[ $(ls {started} | wc -l) -gt 1 ] && echo "$@" > $output
""")
    compiler.chmod(0o755)
    environment = os.environ | {"CC": compiler, "CXX": compiler, "SLOTFUSE_BUILD_CUDA": "0"}
    command = [sys.executable, "setup.py", "-q", "build_ext", "-b", tmp_path, "-t", tmp_path]
    subprocess.run(command, check=True, env=environment, cwd=ROOT)
    libraries = list(tmp_path.glob("slotfuse/_cpu_*"))
    assert len(libraries) == 3
    for library in libraries:
        objects = [Path(word) for word in library.read_text().split() if word.endswith(".o")]
        assert objects
        assert all(library.name.partition(".")[0] in path.read_text() for path in objects)


def test_an_extension_that_the_driver_refuses_is_a_reason(extension):
    def probe():
        raise RuntimeError("CUDA error: no kernel image")

    extension._load = lambda: SimpleNamespace(probe=probe)
    reason = extension.extension_toolkit(torch.device("cuda", 0))
    assert "cannot run on cuda:0 (CUDA error: no kernel image)" in reason


@pytest.mark.parametrize(
    ("fault", "outcome"),
    list(enumerate(["right", "wrong", "wrong", "refused", "refused", "refused"])),
    ids=["none", "no barrier", "unwritten", "divergent barrier", "divergent shuffle", "overrun"],
)
def test_the_shim_exposes_faults(fault, outcome):
    run = ctypes.CDLL(host_cuda.build([host_cuda.HERE / "faults.cu"])).run_reverse
    run.restype = ctypes.c_bool
    out = torch.zeros(64)
    launched = run(fault, ctypes.c_void_p(out.data_ptr()))
    right = out.tolist() == list(reversed(range(64)))
    assert ("refused" if not launched else "right" if right else "wrong") == outcome
