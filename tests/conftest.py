import os
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when slotfuse and Triton are imported
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=15,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--sanitize", action="store_true", help="see `make test-sanitized`")


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if not _is_needless_cpu_variant(item)]
    for item in items:
        if not HAS_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def _is_needless_cpu_variant(item):
    """Only the graph ops have CPU kernels, and with a GPU the tests' tensors are on that."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    if params.get("backend") != "cpu_kernel":
        return False
    toolkit = getattr(params.get("case"), "toolkit", None)
    return HAS_GPU or not (toolkit == "extension" or item.get_closest_marker("graph_ops"))


@pytest.fixture(scope="session", autouse=True)
def _kernels_on_the_cpu(pytestconfig):
    import cpu_kernels

    sanitize = pytestconfig.getoption("sanitize")
    if sanitize or not HAS_GPU:  # a GPU's tests must not depend on a C++ compiler
        cpu_kernels.provide(sanitize)
    if not HAS_GPU:
        import interpreter

        interpreter.behave_like_a_gpu()


@pytest.fixture
def cuda_sources():
    """Has the graph ops run their CUDA kernels, which without a GPU are emulated."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        if not HAS_GPU:
            import host_cuda

            host_cuda.install(monkeypatch)
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_earlier_plans():
    """A plan would outlive whatever an earlier test had patched in a launcher."""
    from slotfuse.plans import forget_plans

    forget_plans()


@pytest.fixture(autouse=True)
def _no_accelerator_left_behind():
    """accelerate, and so `Trainer`, keeps its settings for the whole process."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def matmul_settings():
    """``torch.backends.cuda.matmul``, whose TF32 setting is put back after the test."""
    settings = torch.backends.cuda.matmul
    before = settings.fp32_precision
    yield settings
    settings.fp32_precision = before


@pytest.fixture
def nan_filled_allocations():
    """Makes `torch.empty` hold NaN, so that an entry which no kernel writes cannot pass."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def scans_in_chunks(monkeypatch):
    """Has the scans' references take chunks at a test's small sizes, as they do at real ones."""
    monkeypatch.setattr("slotfuse.reference.chunks._LONGEST_LOOP", 0)


@pytest.fixture
def group_of_one(monkeypatch):
    """A process group of this process alone."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda" if HAS_GPU else "cpu")


@pytest.fixture(params=["kernel", "cpu_kernel", "reference"])
def backend(request):
    """The GPU's kernels, the CPU's where there are any, and the references."""
    from slotfuse import use_backend

    if request.param == "kernel":
        request.getfixturevalue("cuda_sources")
    name = request.param.removeprefix("cpu_")
    with use_backend(name):
        yield name


@pytest.fixture(scope="session")
def originals():
    """Makes the authors' own models importable."""
    folder = os.environ.get("SLOTFUSE_ORIGINALS")
    if not folder:
        pytest.skip("SLOTFUSE_ORIGINALS does not name the folder of the original models")
    sys.path.insert(0, folder)
    return folder
