"""Package layout."""

from setuptools import find_packages, setup

setup(
    # Triton ships its own top-level `triton_kernels`, so ours installs inside the package.
    packages=[*find_packages("python"), "slotfuse.triton_kernels"],
    package_dir={"slotfuse": "python/slotfuse", "slotfuse.triton_kernels": "triton_kernels"},
    package_data={"slotfuse": ["py.typed"]},
)
