"""slotfuse as users install it, and on machines that lack a part of it."""

import shutil
import site
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest
from tiny_runs import MODELS, arguments, python

import slotfuse

ROOT = Path(__file__).parents[2]


def test_importing_starts_no_cuda_and_loads_no_triton():
    script = """
import contextlib, sys
from slotfuse.cli import main
with contextlib.suppress(SystemExit):
    main(["train", "--help"])
import torch
assert not torch.cuda.is_initialized()
assert not {"torch._dynamo", "triton", "triton_kernels", "slotfuse._cuda"} & set(sys.modules)
"""
    assert "--resume FILE" in python("-c", script)


def test_everything_runs_without_triton_and_with_a_broken_extension(tmp_path):
    package = tmp_path / "slotfuse"
    shutil.copytree(
        Path(slotfuse.__file__).parent, package, ignore=shutil.ignore_patterns("_cuda*", "_cpu_*")
    )
    for name in ("_cuda", "_cpu_avx512", "_cpu_avx2", "_cpu_default"):
        (package / f"{name}{sysconfig.get_config_var('EXT_SUFFIX')}").write_bytes(b"not a library")
    commands = [arguments(model, device=None, sample_bytes=4) for model in MODELS]
    script = f"""
import sys
sys.modules["triton"] = None
from slotfuse.cli import main
assert all(main(command) == 0 for command in {[*commands, ["check"]]})
"""
    out = python("-c", script, cwd=tmp_path)
    assert out.count("backend  PyTorch reference") == out.count("sample:") == len(MODELS)
    assert "not run: Triton is not installed" in out
    assert "for GPUs: built, but cannot be loaded" in out
    assert "for CPUs: built, but cannot be loaded" in out
    assert "\n0 ok, 0 failed" in out


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree without what git ignores, committed to a repository of its own."""
    copy = tmp_path_factory.mktemp("repository")
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    identity = "-c user.name=test -c user.email=test@example.com -c commit.gpgsign=false"
    for command in ("init", "add .", f"{identity} commit -m copy"):
        subprocess.run(["git", *command.split()], cwd=copy, check=True, capture_output=True)
    return copy


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "sdist", "git"])
def test_an_install_trains_outside_the_checkout(route, repository, tmp_path):
    source = f"git+{repository.as_uri()}"
    if route != "git":
        python("-m", "build", f"--{route}", "--outdir", tmp_path / "dist", repository)
        (source,) = (tmp_path / "dist").iterdir()

    prefix = tmp_path / "venv"
    venv.create(prefix)
    interpreter = prefix / "bin" / "python"
    python("-m", "pip", "--python", interpreter, "install", "--no-deps", source)
    (packages,) = prefix.glob("lib/*/site-packages")
    installed = {path.name for path in packages.iterdir()}
    assert installed == {"slotfuse", f"slotfuse-{slotfuse.__version__}.dist-info"}
    for folder, original in (("", "python/slotfuse"), ("triton_kernels", "triton_kernels")):
        for module in (repository / original).rglob("*.py"):
            assert (
                packages / "slotfuse" / folder / module.relative_to(repository / original)
            ).exists()
    assert list((packages / "slotfuse").glob("_cpu_default*"))
    if shutil.which("nvcc"):
        assert list((packages / "slotfuse").glob("_cuda*"))

    # A path in a .pth file lends torch without running the hook of this checkout's own install.
    (packages / "lent.pth").write_text("\n".join(site.getsitepackages()))
    outside = {"interpreter": interpreter, "cwd": tmp_path}
    assert "sample:" in python(prefix / "bin" / "slotfuse", *arguments(sample_bytes=8), **outside)
    script = "import slotfuse.triton_kernels as kernels; print(kernels.__file__)"
    assert python("-c", script, **outside).startswith(str(packages))
