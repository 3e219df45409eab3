"""`slotfuse check`."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import slotfuse.ops
from slotfuse import use_backend
from slotfuse.cli import check, main
from slotfuse.cli.environment import chosen_backend
from slotfuse.cli.probes import PROBES


def only(monkeypatch, *names, **changes):
    probes = [replace(probe, **changes) for probe in PROBES if probe.op in names]
    monkeypatch.setattr(check, "PROBES", probes)


def test_every_op_that_has_a_kernel_has_a_probe():
    source = "".join(path.read_text() for path in Path(slotfuse.ops.__path__[0]).glob("*.py"))
    kernels = re.findall(r'@kernel_op\(\s*"(\w+)"', source)
    ops = {re.sub("_backward|_step", "", kernel) for kernel in kernels}
    assert "slot_gates" in ops
    assert ops <= {probe.op for probe in PROBES}


def test_every_kernel_agrees_here(device, capsys):
    status = main(["check"])
    out = capsys.readouterr().out
    assert status == 0, out
    assert f"torch     {torch.__version__}" in out
    assert f"device    {device.type}" in out
    for probe in PROBES:
        verdict = "not run" if probe.toolkit(device) else "ok"
        assert re.search(rf"^  {re.escape(probe.op)} +{verdict}: ", out, re.M)


@pytest.mark.parametrize(
    ("launcher", "spoil", "message"),
    [
        ("forward", lambda out: out.mul_(1.001), "output 1 is off by 1.0e-03"),
        ("backward", lambda out: out.mul_(1.001), "gradient of eta_logits is off by 1.0e-03"),
        (
            "backward",
            lambda out: out[0, 0].fill_(torch.nan),
            "gradient of eta_logits is off by nan",
        ),
        ("forward", lambda out: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_planted_fault_fails_the_command(launcher, spoil, message, monkeypatch, capsys):
    from slotfuse.triton_kernels import gates

    launch = getattr(gates, launcher)
    monkeypatch.setattr(gates, launcher, lambda *args: (launch(*args), spoil(args[-1])))
    only(monkeypatch, "slot_gates", "belt_shift")
    assert main(["check"]) == 1
    out = capsys.readouterr().out
    assert re.search(f"slot_gates +FAILED: float32: {message}", out)
    assert "1 ok, 1 failed, 0 not run." in out


def test_a_kernel_that_cannot_run_is_not_counted_as_passing(monkeypatch, capsys):
    only(monkeypatch, "knn", toolkit=lambda device: "no reason at all")
    assert main(["check"]) == 0
    out = capsys.readouterr().out
    assert "not run: no reason at all" in out
    assert "0 ok, 0 failed, 1 not run." in out


@pytest.mark.parametrize(
    ("setting", "device_type", "obstacle", "expected"),
    [
        ("auto", "cuda", None, "kernel"),
        ("auto", "cuda", "broken", "reference"),
        ("auto", "cpu", None, "reference"),
        ("reference", "cuda", None, "reference"),
        ("kernel", "cpu", None, "kernel"),
        ("kernel", "cuda", "broken", "none"),
    ],
)
def test_the_backend_shown(setting, device_type, obstacle, expected):
    with use_backend(setting):
        backend, reason = chosen_backend(lambda _: obstacle, torch.device(device_type))
    assert backend == expected
    assert obstacle in (None, reason)
