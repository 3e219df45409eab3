import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from weakref import WeakKeyDictionary

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from slotfuse import backend, slot_gates, use_backend
from slotfuse.testing.gates import GATES


@pytest.fixture
def logits(device):
    return tuple(GATES.leaves(GATES.inputs(device)).values())


def took_the_kernel(output):
    return "SlotGates" in output.grad_fn.name()


def test_contexts_nest_and_unwind_after_an_error(logits):
    with use_backend("kernel"):
        with pytest.raises(ZeroDivisionError), use_backend("reference"):  # noqa: PT012
            assert not took_the_kernel(slot_gates(*logits)[0])
            raise ZeroDivisionError
        assert took_the_kernel(slot_gates(*logits)[0])


@pytest.mark.parametrize("ending_order", [(0, 1), (1, 0)])
def test_blocks_of_two_threads_may_overlap(ending_order):
    names = ["reference", "kernel"]
    threads, blocks = [ThreadPoolExecutor(1) for _ in names], list(map(use_backend, names))

    def seen():
        """By the two threads, and by this one, which has no block."""
        theirs = [thread.submit(backend.current_backend).result() for thread in threads]
        return [*theirs, backend.current_backend()]

    for thread, block in zip(threads, blocks, strict=True):
        thread.submit(block.__enter__).result()
    assert seen() == ["reference", "kernel", "kernel"]
    first, last = ending_order
    threads[first].submit(blocks[first].__exit__, None, None, None).result()
    assert seen() == [names[last]] * 3
    threads[last].submit(blocks[last].__exit__, None, None, None).result()
    assert [*seen(), backend._compiled_backend] == ["auto"] * 4


def test_blocks_of_one_thread_may_overlap_as_those_of_coroutines_do():
    first, second = use_backend("reference"), use_backend("kernel")
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert backend.current_backend() == "kernel"
    second.__exit__(None, None, None)
    assert backend.current_backend() == "auto"


def test_a_checkpoint_from_outside_any_block_keeps_the_default(monkeypatch):
    monkeypatch.setattr(backend, "_backend_around", WeakKeyDictionary())
    seen = []

    def step(x):
        seen.append(backend.current_backend())
        return x.sin()

    loss = checkpoint(step, torch.ones((), requires_grad=True), use_reentrant=False)
    with use_backend("kernel"):
        loss.backward()
    assert seen == ["auto", "auto"]


def test_auto_takes_the_kernel_only_on_a_gpu(logits, device):
    with use_backend("auto"):
        assert took_the_kernel(slot_gates(*logits)[0]) == (device.type == "cuda")


def test_an_unknown_name_is_refused():
    with pytest.raises(ValueError, match="must be 'auto', 'kernel' or 'reference', got 'triton'"):
        use_backend("triton").__enter__()
    assert backend.current_backend() == "auto"


def test_the_environment_sets_the_default():
    program = "import slotfuse.backend as b; print(b.current_backend())"
    environment = os.environ | {"SLOTFUSE_BACKEND": "reference"}
    assert (
        subprocess.check_output([sys.executable, "-c", program], env=environment) == b"reference\n"
    )


def test_the_kernel_backend_raises_where_no_kernel_applies(monkeypatch):
    monkeypatch.setattr(backend, "_INTERPRETING", False)
    with use_backend("kernel"), pytest.raises(RuntimeError, match=r"slot_gates: .* are on cpu"):
        slot_gates(torch.zeros(3), torch.zeros(1))


def test_falling_back_on_a_gpu_warns_once_with_the_reason(monkeypatch):
    monkeypatch.setattr(backend, "_HAS_TRITON", False)
    on_gpu = SimpleNamespace(is_cuda=True, is_meta=False, device=torch.device("cuda"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [backend.takes_kernel("an_op", on_gpu) for _ in range(3)] == [False] * 3
    assert [str(warning.message) for warning in caught] == [
        "slotfuse.an_op falls back to PyTorch: Triton is not installed"
    ]


def test_compiled_code_follows_the_backend(logits):
    graphs = []
    compiled = torch.compile(
        slot_gates, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph
    )
    for name in ("kernel", "reference", "kernel"):
        with use_backend(name):
            compiled(*logits)
    assert ["slotfuse" in code for code in graphs] == [True, False]


def test_use_backend_inside_a_compiled_function(logits):
    def forced(*arguments):
        with use_backend("kernel"):
            return slot_gates(*arguments)

    outputs = torch.compile(forced, fullgraph=True, backend="aot_eager")(*logits)
    assert all(map(torch.equal, outputs, forced(*logits)))
    assert backend.current_backend() == "auto"


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_that_switches_backends_halfway(reentrant, logits):
    def mixed(route, eta):
        route, _ = slot_gates(route, eta)
        with use_backend("kernel"):
            return slot_gates(route, eta)[0]

    with use_backend("reference"):
        expected = torch.autograd.grad(mixed(*logits).square().sum(), logits)
        output = checkpoint(mixed, *logits, use_reentrant=reentrant)
    output.square().sum().backward()
    torch.testing.assert_close([x.grad for x in logits], list(expected))


def test_checkpoints_on_other_threads_keep_their_backend(logits):
    def step(route, eta):
        return checkpoint(lambda *x: slot_gates(*x)[0].sin(), route, eta, use_reentrant=False)

    with use_backend("kernel"):
        expected = torch.autograd.grad(step(*logits).sum(), logits)
        loss = ThreadPoolExecutor().submit(step, *logits).result().sum()
    with use_backend("reference"):
        actual = ThreadPoolExecutor().submit(torch.autograd.grad, loss, logits).result()
    assert all(map(torch.equal, actual, expected))


def test_what_the_kernels_cannot_differentiate_is_refused(logits):
    with use_backend("kernel"):
        with forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
            slot_gates(*logits)
        with pytest.raises(RuntimeError, match="no batched gradients"):
            torch.autograd.functional.jacobian(slot_gates, logits, vectorize=True)


@pytest.mark.filterwarnings("ignore:slotfuse.slot_gates falls back")
def test_function_transforms_run_on_the_reference(logits):
    def total(route, eta):
        return slot_gates(route, eta)[1].sum()

    per_sample = torch.vmap(torch.func.grad(total))(*logits)
    torch.testing.assert_close(per_sample, torch.autograd.grad(total(*logits), logits[0])[0])
