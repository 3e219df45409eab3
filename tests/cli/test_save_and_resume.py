"""`--save` and `--resume`: nothing is lost, and a resumed run is the same run."""

import errno
import hashlib
import os
import re
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from tiny_runs import MODELS, TINY, assert_same_state, error_line, held_out_loss, train, trained

from slotfuse.cli import main
from slotfuse.training.run import Run
from slotfuse.training.save_file import SaveFile

STORED = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text").write_bytes(bytes(torch.randint(97, 123, (600,)).tolist()))


@pytest.fixture(autouse=True)
def _not_under_nohup():
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, previous)


def files():
    return sorted(path.name for path in Path().iterdir())


def run_to(path, model="cdm", **options):
    return trained(path, model, text="text", **options)


def after_step(monkeypatch, number, action):
    advance = Run.advance

    def advance_and_act(run):
        loss = advance(run)
        if run.step == number:
            action(run)
        return loss

    monkeypatch.setattr(Run, "advance", advance_and_act)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_resumed_run_equals_an_unbroken_one(model, device, capsys):
    # The full size has dropout.
    options = {
        "size": "full" if model == "cdm" else "small",
        "lr": 0.1,
        "seed": 3,
        "device": device,
    }
    unbroken = run_to("unbroken.pt", model, steps=5, **options)
    loss = held_out_loss(capsys.readouterr().out)
    run_to("run.pt", model, steps=3, save_every=2, **options)
    capsys.readouterr()
    torch.manual_seed(99)
    command = f"train {model} --resume run.pt --save run.pt --steps 5 --sample-bytes 0"
    assert main([*command.split(), "--device", device]) == 0
    # PyTorch's attention kernels add up their gradients in no fixed order on a GPU.
    slack = 1e-2 if device == "cuda" else 0
    assert_same_state(torch.load("run.pt"), unbroken, atol=slack)
    assert held_out_loss(capsys.readouterr().out) == pytest.approx(loss, abs=slack)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves_the_run_which_then_finishes_as_planned(number, monkeypatch, capsys):
    unbroken, handler = run_to("unbroken.pt", steps=5), signal.getsignal(number)
    after_step(monkeypatch, 3, lambda run: signal.raise_signal(number))
    assert train(text="text", steps=5, save="run.pt") == 128 + number
    assert "step 3 of 5; continue with --resume run.pt" in capsys.readouterr().out
    assert signal.getsignal(number) is handler
    assert torch.load("run.pt")["step"] == 3
    assert_same_state(trained("run.pt", resume="run.pt", text=None, steps=None), unbroken)


@pytest.mark.parametrize(
    ("open_ends", "number"), [(os.pipe, signal.SIGINT), (os.openpty, signal.SIGHUP)]
)
def test_a_run_is_saved_when_its_reader_dies_with_the_signal(open_ends, number, monkeypatch):
    """Ctrl-C also ends `tee`, and a closed window takes its terminal with it."""
    reader, writer = open_ends()
    after_step(monkeypatch, 1, lambda run: (os.close(reader), signal.raise_signal(number)))
    with os.fdopen(writer, "w") as output, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", output)
        assert train(text="text", steps=5, save="run.pt") == 128 + number
    assert torch.load("run.pt")["step"] == 1


def test_nohup_keeps_a_run_going(monkeypatch):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    after_step(monkeypatch, 1, lambda run: signal.raise_signal(signal.SIGHUP))
    assert run_to("run.pt", steps=3)["step"] == 3


def test_resuming_saves_and_the_file_it_started_from_survives(capsys):
    run_to("run.pt")
    start = Path("run.pt").read_bytes()
    assert train(resume="run.pt", text=None, steps=5, save_every=1) == 0
    assert "run.old1.pt" in capsys.readouterr().out
    assert files() == ["run.old1.pt", "run.pt", "text"]
    assert Path("run.old1.pt").read_bytes() == start
    assert_same_state(torch.load("run.pt"), run_to("unbroken.pt", steps=5))


def test_a_run_that_ends_worse_than_a_guess_fails_and_names_the_good_file(capsys):
    Path("text").write_text("abcdefg " * 200)
    shutil.copy(STORED / "train_format_1.pt", "run.pt")
    assert train(resume="run.pt", save="run.pt", text="text", steps=62, lr=1) == 1
    assert re.search("worse than guessing; go back with --resume .*run.old1.pt", error_line(capsys))
    assert Path("run.old1.pt").read_bytes() == (STORED / "train_format_1.pt").read_bytes()


@pytest.mark.parametrize("has_links", [True, False])
def test_a_file_written_to_the_path_meanwhile_survives(has_links, monkeypatch):
    if not has_links:
        monkeypatch.setattr(Path, "hardlink_to", Mock(side_effect=PermissionError))
    after_step(monkeypatch, 2, lambda run: Path("run.pt").write_bytes(b"another run"))
    assert run_to("run.pt", steps=4, save_every=1)["step"] == 4
    assert files() == ["run.old1.pt", "run.pt", "text"]
    assert Path("run.old1.pt").read_bytes() == b"another run"


def test_runs_that_save_at_the_same_moment_all_survive():
    together = threading.Barrier(6)

    def save(number):
        together.wait()
        SaveFile("run.pt").write({"run": number})

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(save, range(6)))
    assert sorted(torch.load(name)["run"] for name in files() if name != "text") == [*range(6)]


def test_what_a_killed_run_left_is_removed_by_the_next():
    for name in (".run[1].pt.0a1b2c3d", ".run[1].pt.lock", ".run[1].pt.notes", ".run1.pt.0a1b2c3d"):
        Path(name).touch()
    run_to("run[1].pt")
    assert files() == [".run1.pt.0a1b2c3d", ".run[1].pt.notes", "run[1].pt", "text"]


def test_a_parameter_that_was_idle_starts_with_fresh_optimizer_state():
    assert "thought_cand.weight" not in run_to("run.pt", "conveyer", ticks=1)["optimizer_state"]
    state = run_to("run.pt", "conveyer", resume="run.pt", steps=3, ticks=2)["optimizer_state"]
    assert (state["thought_cand.weight"]["step"], state["tok_emb.weight"]["step"]) == (1, 3)


def test_a_second_ctrl_c_stops_at_once_and_keeps_the_last_save(monkeypatch, capsys):
    after_step(monkeypatch, 3, lambda run: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    assert train(text="text", steps=5, save="run.pt", save_every=2) == 130
    assert error_line(capsys) == "slotfuse: interrupted"
    assert torch.load("run.pt")["step"] == 2


@pytest.mark.parametrize("lr", [1e3, 1e30])
@pytest.mark.parametrize("steps", [3, 30])
def test_a_diverged_run_leaves_the_checkpoint_alone(lr, steps, capsys):
    run_to("run.pt")
    good = Path("run.pt").read_bytes()
    assert train(resume="run.pt", save="run.pt", steps=steps, lr=lr) == 1
    assert f"diverged by step {min(steps, 10)}:" in error_line(capsys)
    assert Path("run.pt").read_bytes() == good


def test_a_weight_that_no_score_reveals_is_still_not_saved_as_nan(monkeypatch, capsys):
    after_step(monkeypatch, 3, lambda run: run.model.m_init.data.fill_(torch.nan))
    assert train("conveyer", text="text", steps=3, save="run.pt", save_every=2) == 1
    assert "m_init is not finite" in error_line(capsys)
    assert torch.load("run.pt")["step"] == 2


def test_a_full_disk_leaves_the_old_checkpoint_and_no_draft(monkeypatch, capsys):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("run.pt").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    assert train(text="text", save="run.pt") == 1
    assert "cannot save to run.pt: No space left" in error_line(capsys)
    assert Path("run.pt").read_bytes() == b"old"
    assert files() == ["run.pt", "text"]


@pytest.mark.parametrize("path", ["missing/run.pt", "text/run.pt", ".", "new/", "text"])
def test_an_unusable_path_is_found_before_training(path, monkeypatch, capsys):
    monkeypatch.delattr(Run, "advance")
    assert train(text="text", save=path) == 1
    assert f"cannot save to {path}:" in error_line(capsys)


def test_saving_follows_a_link_and_keeps_the_files_permissions():
    Path("run.pt").touch(mode=0o600)
    Path("latest.pt").symlink_to("run.pt")
    run_to("latest.pt")
    assert Path("latest.pt").is_symlink()
    assert Path("run.pt").stat().st_mode & 0o777 == 0o600
    assert torch.load("run.pt")["step"] == 2


def test_resuming_says_when_the_run_is_over_or_the_text_is_another(capsys):
    before = run_to("run.pt")
    assert_same_state(trained("run.pt", resume="run.pt", text=None, steps=None), before)
    assert "run.pt at step 2, its last; raise --steps" in capsys.readouterr().out
    assert files() == ["run.pt", "text"]
    Path("text").write_text("something else " * 10)
    assert train(resume="run.pt", text=None, steps=3) == 0
    assert "on another text than before" in capsys.readouterr().out


def test_resuming_refuses_what_it_cannot_continue(capsys):
    saved = run_to("run.pt")
    torch.save({"model_state": saved["model_state"], "config": {"K": 8}}, "authors.pt")
    torch.save({**saved, "optimizer_state": {"embed.weight": {}}}, "no_moments.pt")
    moments = {**saved["optimizer_state"]["embed.weight"], "exp_avg": torch.zeros(3)}
    torch.save({**saved, "optimizer_state": {"embed.weight": moments}}, "short_moment.pt")
    Path("cut.pt").write_bytes(Path("run.pt").read_bytes()[:5000])
    for options, message in [
        ({"resume": "absent.pt"}, "absent.pt: No such file"),
        ({"resume": "cut.pt"}, "cut.pt: is damaged"),
        ({"resume": "authors.pt"}, "holds no training state"),
        ({"resume": "no_moments.pt"}, "training state is damaged"),
        ({"resume": "short_moment.pt"}, "training state is damaged"),
        ({"resume": "run.pt", "model": "conveyer"}, "holds a cdm model, not a conveyer"),
        ({"resume": "run.pt", "width": 32}, f"--width {TINY['width']}, which cannot change to 32"),
        ({"resume": "run.pt", "steps": 1}, "at step 2 already"),
    ]:
        assert train(**options) == 1
        assert message in error_line(capsys)


def test_a_checkpoint_of_format_1_still_resumes(capsys):
    """Never record this file again: it stands for the ones that users keep."""
    Path("text").write_text("abcdefg " * 200)
    stored = STORED / "train_format_1.pt"
    resumed = trained("run.pt", resume=stored, text="text", steps=61)
    assert held_out_loss(capsys.readouterr().out) < 0.2
    assert resumed["optimizer_state"]["embed.weight"]["step"] == 61


@pytest.mark.parametrize("model", MODELS)
def test_format_1_is_carried_over_whole(model):
    """Never record these files again either."""
    stored = STORED / ("train_format_1.pt" if model == "cdm" else f"train_format_1_{model}.pt")
    old = torch.load(stored)
    new = run_to("run.pt", model, resume=stored, steps=None, batch_size=None)
    assert_same_state(new, old)
    changed = {"text": (str(Path("text").absolute()),), "encoding": "bytes"}
    assert new["config"]["training"] == {**old["config"]["training"], **changed}
    assert (old["format_version"], new["format_version"]) == (1, 2)


def test_format_1_resumes_on_its_bytes():
    contents = ("Caf\xe9\r\n" * 50).encode("utf-16")
    Path("text").write_bytes(contents)
    old = torch.load(STORED / "train_format_1.pt")
    old["config"]["training"]["text"] = "text"
    torch.save(old, "run.pt")
    for steps in (61, 62):
        resumed = trained("run.pt", resume="run.pt", text=None, steps=steps, lr=1e-6)
        assert resumed["text_sha256"] == hashlib.sha256(contents).hexdigest()


def test_forgetting_resume_loses_no_earlier_run(capsys):
    first = run_to("run.pt", steps=3, save_every=1)
    second = run_to("run.pt", steps=2, save_every=1)
    assert "is kept as" in capsys.readouterr().out
    run_to("run.pt", steps=1)
    assert sorted(map(str, Path().glob("run*"))) == ["run.old1.pt", "run.old2.pt", "run.pt"]
    assert_same_state(torch.load("run.old1.pt"), first)
    assert_same_state(torch.load("run.old2.pt"), second)


@pytest.mark.parametrize(("model", "loss"), [("conveyer", 2.1046), ("n-transformer", 0.2123)])
def test_format_1_scores_as_it_did_when_it_was_saved(model, loss, capsys):
    Path("text").write_text("abcdefg " * 200)
    assert train(model, resume=STORED / f"train_format_1_{model}.pt", text="text", steps=None) == 0
    assert held_out_loss(capsys.readouterr().out) == pytest.approx(loss, abs=2e-4)
