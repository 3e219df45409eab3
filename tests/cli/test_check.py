"""`slotfuse check`."""

import re

import pytest
import torch

from slotfuse import use_backend
from slotfuse.cli import check, main
from slotfuse.cli.environment import chosen_backend
from slotfuse.testing import all_cases, case_named


@pytest.fixture
def only(monkeypatch):
    """Restricts the command to some cases, which run in this process."""
    monkeypatch.setattr(check, "_workers", lambda device: 1)
    return lambda *names: monkeypatch.setattr(check, "all_cases", lambda: [*map(case_named, names)])


def test_every_kernel_agrees_here(device, capsys):
    status = main(["check"])
    out = capsys.readouterr().out
    assert status == 0, out
    assert f"torch     {torch.__version__}" in out
    assert f"device    {device.type}" in out
    for case in all_cases():
        if not check.TOOLKITS[case.toolkit](device):
            assert re.search(rf"^  {case.name} +ok: .*float32 \de[-+]\d\d", out, re.M)


@pytest.mark.parametrize(
    ("launcher", "spoil", "message"),
    [
        ("forward", lambda out: out.mul_(1.1), "output 1: RMS error"),
        ("backward", lambda d_logits: d_logits[1].mul_(1.1), "d_eta_logits: RMS error"),
        (
            "backward",
            lambda d_logits: d_logits[1][0, 0].fill_(torch.nan),
            "d_eta_logits: RMS error nan",
        ),
        ("forward", lambda out: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_planted_fault_fails_the_command(launcher, spoil, message, only, monkeypatch, capsys):
    from slotfuse.triton_kernels import gates

    launch = getattr(gates, launcher)
    monkeypatch.setattr(gates, launcher, lambda *args: (launch(*args), spoil(args[-1])))
    only("slot_gates", "synchrony")
    assert main(["check"]) == 1
    out = capsys.readouterr().out
    assert re.search(rf"slot_gates +FAILED: b?float\d\d, T=37, M=16: {message}", out)
    assert "1 ok, 1 failed, 0 not run." in out


def test_kernels_that_cannot_run_do_not_pass_and_share_one_reason(only, monkeypatch, capsys):
    only("knn", "synchrony", "evolve_field")
    monkeypatch.setitem(check.TOOLKITS, "extension", lambda device: "no reason at all")
    assert main(["check"]) == 0
    backends, kernels = capsys.readouterr().out.split("Each kernel")
    assert backends.count("reference: ") == 1
    assert "  not run: no reason at all\n    knn, synchrony, evolve_field\n" in kernels
    assert "0 ok, 0 failed, 3 not run." in kernels


@pytest.mark.slow
def test_worker_processes_give_the_same_outcomes(device):
    probes = check.probes_of(case_named("slot_gates"), device) * 2
    probes.append(probes[0]._replace(sizes={"M": 0}))
    *errors, fault = outcomes = list(check._outcomes(probes, workers=2))
    assert outcomes == list(check._outcomes(probes, workers=1))
    assert max(errors) < 1e-2
    assert "M must be at least 1" in fault


@pytest.mark.parametrize(
    ("setting", "device_type", "obstacle", "expected"),
    [
        ("auto", "cuda", None, "kernel"),
        ("auto", "cuda", "broken", "reference"),
        ("auto", "cpu", None, "kernel"),
        ("auto", "cpu", "broken", "reference"),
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


def test_by_default_a_cpu_takes_only_the_graph_kernels():
    cpu = torch.device("cpu")
    assert chosen_backend(check.TOOLKITS["triton"], cpu)[0] == "reference"
    assert chosen_backend(check.TOOLKITS["extension"], cpu) == ("kernel", "it runs on this CPU")
