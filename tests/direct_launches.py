"""A replay hands Triton's launcher just what Triton would have. tests/test_plans.py runs this."""

from pathlib import Path

import pytest
import torch

from bench import host_time

host_time.use_stand_ins(Path(__file__).parents[1])

import triton  # noqa: E402

from slotfuse import rms_norm, slot_attention, slot_gates  # noqa: E402
from slotfuse.plans import forget_plans  # noqa: E402
from slotfuse.triton_kernels import launch, norm, tuning  # noqa: E402

LAUNCHES = []
DRIVER = host_time.StandInDriver(lambda *arguments: LAUNCHES.append(arguments))
triton.runtime.driver.set_active(DRIVER)
HOOKS = slice(7, 10)  # after the kernel, the grid, the stream, the function and its metadata
X, WEIGHT = torch.zeros(3, 16), torch.zeros(16)


def addresses(value, output):
    if type(value) is tuple:
        return [addresses(item, output) for item in value]
    if isinstance(value, torch.Tensor):
        return "output" if value.data_ptr() == output.data_ptr() else value.data_ptr()
    return value


def last_launch(x=X, calls=1):
    """Whether the last of `calls` went through Triton, and what else the launcher was given."""
    for _ in range(calls):
        output = rms_norm(x, WEIGHT)
    given = addresses(LAUNCHES[-1], output)
    through_triton = given[HOOKS] != [None] * 3
    del given[HOOKS]
    return through_triton, given


@pytest.fixture(autouse=True)
def _planned():
    forget_plans()
    last_launch(calls=2)


@pytest.mark.skipif(not launch._KNOWN_TRITON, reason="this Triton launches everything itself")
def test_each_layout_gets_its_own_code_and_the_same_arguments():
    layouts = [X.clone(), torch.zeros(49)[1:].view(3, 16), torch.zeros(16, 3).T, X.bfloat16()]
    forget_plans()
    expected = [last_launch(x)[1] for x in layouts]
    assert len({given[0].hash for given in expected}) == len(layouts)
    for through_triton in (True, False, False):
        assert [last_launch(x) for x in layouts] == [(through_triton, each) for each in expected]


def test_multiply_adds_are_fused_whatever_the_default(monkeypatch):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    kernel, *_ = last_launch(X.half())[1]
    assert kernel.enable_fp_fusion


def compiled_kernels(op, *args):
    """The kernels that the first call, the recorded one and a replay launch."""
    return [(op(*args), LAUNCHES[-1][0])[1] for _ in range(3)]


def test_the_tf32_setting_chooses_the_code():
    q, slots, found = torch.zeros(1, 16), torch.zeros(16, 1, 16), []
    for precision in ("ieee", "tf32", "ieee"):
        torch.backends.cuda.matmul.fp32_precision = precision
        found.append({kernel.hash for kernel in compiled_kernels(slot_attention, q, slots, slots)})
    assert len(found[0]) == len(found[1]) == 1
    assert found[0] == found[2] != found[1]


def test_a_forced_tile_setting_chooses_the_code():
    def warps():
        return {kernel.num_warps for kernel in compiled_kernels(slot_gates, X, X[:, :1])}

    (usual,) = warps()
    with tuning.RULES["slot_gates"].forcing(warps=2 * usual):
        assert warps() == {2 * usual}
    assert warps() == {usual}


def test_the_stream_is_the_current_one(monkeypatch):
    monkeypatch.setattr(DRIVER, "get_current_stream", lambda device: 77)
    assert last_launch()[1][4] == 77


@pytest.mark.parametrize("name", ["launch_enter_hook", "launch_exit_hook"])
def test_a_launch_hook_gets_tritons_launch(name, monkeypatch):
    monkeypatch.setattr(getattr(triton.knobs.runtime, name), "calls", [print])
    assert last_launch()[0]
    monkeypatch.setattr(triton.knobs.runtime, name, print)
    assert last_launch()[0]


def test_a_kernels_own_hook_is_called(monkeypatch):
    seen = []
    monkeypatch.setattr(norm._forward_kernel, "pre_run_hooks", [lambda *_, **__: seen.append(1)])
    last_launch()
    assert seen == [1]


def test_debug_code_runs_only_while_debugging(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(triton.knobs.runtime, "debug", True)
        assert last_launch()[1][0].debug
        forget_plans()
        last_launch(calls=2)
    assert not last_launch()[1][0].debug


def test_another_current_device_or_driver_gets_tritons_launch(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(DRIVER, "get_current_device", lambda: 1)
        assert last_launch()[0]
    monkeypatch.setattr(triton.runtime.driver, "_active", host_time.StandInDriver())
    assert last_launch()[0]


def test_an_unknown_triton_launches_everything_itself(monkeypatch):
    monkeypatch.setattr(launch, "_KNOWN_TRITON", False)
    forget_plans()
    expected = last_launch()
    assert last_launch(calls=3) == expected
    assert expected[0]


def test_the_measuring_tool_times_both_directions():
    assert host_time.time_round("laplacian_apply", backward=True) > 0
    assert host_time.time_round("knn", backward=True) is None
