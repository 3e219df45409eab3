"""Package layout, and the build of the graph kernels in csrc/ for GPUs and for CPUs."""

import copy
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

OLDEST_NVCC = 12
OLDEST_ARCHITECTURE = 80
# What TORCH_CUDA_ARCH_LIST takes in place of numbers. Older cards are ignored.
NAMED_ARCHITECTURES = {
    "Ampere+Tegra": "8.7",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell+Tegra": "11.0",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
}

# The CPU kernels are built once for each set of instructions, and slotfuse/extension.py loads the
# best that the machine has. So a wheel runs on any processor of its architecture.
CPU_FLAGS = ["-std=c++17", "-O3", "-g0", "-fvisibility=hidden", "-pthread"]
CPU_FLAGS += ["-ffp-contract=fast", "-fno-math-errno", "-fno-wrapv"]
INSTRUCTION_SETS: dict[str, list[str]] = {"default": []}
if platform.machine() == "x86_64" and "universal" not in sysconfig.get_platform():
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma"]
    INSTRUCTION_SETS["avx512"] = ["-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq", "-mfma"]

# nvcc also links, since only it knows where its libraries are. The CUDA runtime is linked in and
# kept private, so it cannot clash with torch's.
NINJA_RULES = """\
rule compile
  command = {nvcc} -std=c++17 -O2 -Xcompiler=-fPIC,-fvisibility=hidden $flags -c $in -o $out
rule link
  command = {nvcc} -shared -cudart=static -Xlinker=--exclude-libs=ALL,-s $in -o $out
"""


def output_of(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout


def find_nvcc() -> str | None:
    """A recent enough nvcc from CUDA_HOME, PATH or the usual place, unless the build is off."""
    if sys.platform != "linux" or os.environ.get("SLOTFUSE_BUILD_CUDA") == "0":
        return None
    home = os.environ.get("CUDA_HOME")
    for candidate in (home and f"{home}/bin/nvcc", "nvcc", "/usr/local/cuda/bin/nvcc"):
        nvcc = candidate and shutil.which(candidate)
        release = nvcc and re.search(r"release (\d+)", output_of(nvcc, "--version"))
        if release and int(release[1]) >= OLDEST_NVCC:
            return nvcc
    return None


def gpu_codes(nvcc: str) -> list[str]:
    """The machine code (sm_90) and PTX (compute_90) to embed."""
    listed = re.findall(r"\d+", output_of(nvcc, "--list-gpu-code"))
    known = sorted({int(number) for number in listed if int(number) >= OLDEST_ARCHITECTURE})
    wanted = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    if wanted in ("", "All", "Common"):
        # Code for x.0 runs on every x.y, and the driver compiles the PTX for cards yet to come.
        majors = [number for number in known if number % 10 == 0]
        return [*(f"sm_{number}" for number in majors), f"compute_{OLDEST_ARCHITECTURE}"]
    for name, numbers in NAMED_ARCHITECTURES.items():
        wanted = wanted.replace(name, numbers)
    codes: set[str] = set()
    for major, minor, ptx in re.findall(r"(\d+)\.(\d)[af]?(\+PTX)?", wanted):
        number = int(major + minor)
        if number in known:
            codes |= {f"sm_{number}", *([f"compute_{number}"] if ptx else [])}
        elif number >= OLDEST_ARCHITECTURE:  # newer than this nvcc, so left to the driver
            codes.add(f"compute_{OLDEST_ARCHITECTURE}")
    return sorted(codes)


def ninja_path(path: str | Path) -> str:
    return re.sub(r"[ :]", r"$\g<0>", str(Path(path).resolve()))


class BuildKernels(build_ext):
    def build_extensions(self) -> None:
        self.parallel = self.parallel or len(self.extensions)
        super().build_extensions()

    def build_extension(self, ext: Extension) -> None:
        try:
            import pybind11
        except ImportError as error:  # possible only without pip's build isolation
            raise CompileError("the graph kernels need pybind11") from error

        ext.include_dirs += [pybind11.get_include()]
        if ext is CUDA_EXTENSION:
            self.build_with_nvcc(ext)
        else:  # in a folder of its own, since these builds give their objects the same names
            apart = copy.copy(self)
            apart.build_temp = str(Path(self.build_temp, ext.name))
            build_ext.build_extension(apart, ext)

    def build_with_nvcc(self, ext: Extension) -> None:
        import ninja

        # The kernels use nothing newer, so one PTX serves every target and is generated only once.
        lowest = min(int(code.partition("_")[2]) for code in CODES)
        machine_code = [code for code in CODES if code.startswith("sm_")]
        targets = [f"-gencode=arch=compute_{lowest},code={code}" for code in machine_code]
        targets += [f"-gencode=arch={c},code={c}" for c in CODES if c not in machine_code]
        headers = [f"-I{path}" for path in (*ext.include_dirs, sysconfig.get_path("include"))]

        lines = [NINJA_RULES.format(nvcc=shlex.quote(NVCC))]
        depends = " ".join(map(ninja_path, ext.depends))
        objects = [f"{Path(source).name}.o" for source in ext.sources]
        for source, output in zip(ext.sources, objects, strict=True):
            lines.append(f"build {output}: compile {ninja_path(source)} | {depends}")
            lines.append(f"  flags = {shlex.join(targets if source.endswith('.cu') else headers)}")
        library = ninja_path(self.get_ext_fullpath(ext.name))
        lines.append(f"build {library}: link {' '.join(objects)}\n")

        folder = Path(self.build_temp)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "build.ninja").write_text("\n".join(lines))
        if subprocess.run([Path(ninja.BIN_DIR) / "ninja", "-C", folder], check=False).returncode:
            raise CompileError(
                f"{NVCC} could not build the graph kernels, for the reason above. "
                "Set SLOTFUSE_BUILD_CUDA=0 to install without them."
            )


def csrc(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in Path("csrc").glob(pattern))


def cpu_extension(instructions: str) -> Extension:
    return Extension(
        f"slotfuse._cpu_{instructions}",
        csrc("*.cpp", "cpu/*.cpp"),
        depends=csrc("*.h", "cpu/*.h"),
        include_dirs=["csrc"],
        define_macros=[("SLOTFUSE_CPU_MODULE", f"_cpu_{instructions}")],
        extra_compile_args=CPU_FLAGS + INSTRUCTION_SETS[instructions],
        extra_link_args=["-pthread"],
        language="c++",
        optional=True,  # without a compiler that works, the fallbacks run
    )


NVCC = find_nvcc()
CODES = gpu_codes(NVCC) if NVCC else []
CUDA_EXTENSION = Extension("slotfuse._cuda", csrc("*.cu", "*.cpp"), depends=csrc("*.cuh", "*.h"))
EXTENSIONS = [CUDA_EXTENSION] if CODES else []
if sys.platform != "win32" and os.environ.get("SLOTFUSE_BUILD_CPU") != "0":
    EXTENSIONS += map(cpu_extension, INSTRUCTION_SETS)

setup(
    # Triton ships its own top-level `triton_kernels`, so ours installs inside the package.
    packages=[
        *find_packages("python"),
        "slotfuse.triton_kernels",
        *(f"slotfuse.triton_kernels.{name}" for name in find_packages("triton_kernels")),
    ],
    package_dir={"slotfuse": "python/slotfuse", "slotfuse.triton_kernels": "triton_kernels"},
    package_data={"slotfuse": ["py.typed", "patching/families/*.json"]},
    ext_modules=EXTENSIONS,
    cmdclass={"build_ext": BuildKernels},
)
