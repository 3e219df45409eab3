"""`slotfuse train` under DDP and FSDP2, with two gloo processes on loopback.

Starting processes is slow, so one launch runs every scenario: this file is also its script.
"""

import signal
import sys
from functools import partial

import pytest
import torch
from tiny_runs import MODELS, TINY, arguments, assert_same_state, held_out_loss, python, train

from slotfuse.training.recipes import RECIPES
from slotfuse.training.run import Run
from slotfuse.training.world import World, join_world

MODES = {"ddp": {}, "fsdp": {"fsdp": True}}
LR = 0.05
# Summing in another order moves a weight by far less than one step, which is about 1e-3.
ROUNDING = {"rtol": 1e-3, "atol": 1e-5}


def torchrun(folder, *command):
    launcher = "--nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    options = [*launcher.split(), "--local-addr", "127.0.0.1"]
    env = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return python("-m", "torch.distributed.run", *options, *command, cwd=folder, env=env)


def scenarios(world):
    def succeed(model, **options):
        assert train(model, lr=LR, **options) == 0
        torch.distributed.barrier()

    for model in MODELS:
        for mode, flags in MODES.items():
            succeed(model, steps=4, save=f"{model}-{mode}.pt", sample_bytes=4, **flags)
            succeed(model, steps=2, save="half.pt", **flags)
            succeed(model, steps=4, resume="half.pt", save=f"{model}-{mode}-resumed.pt", **flags)
    succeed("cdm", steps=4, resume="single-half.pt", save="single-then-fsdp.pt", fsdp=True)
    # With one tick, Conveyer's thought channel is idle.
    succeed("conveyer", steps=5, resume="conveyer-fsdp.pt", save="idle.pt", ticks=1, fsdp=True)
    succeed("conveyer", steps=6, resume="idle.pt", save="awake.pt", ticks=2, fsdp=True)
    assert train(batch_size=3) == 1

    advance = Run.advance

    def advance_with_a_signal_on_one_rank(run):
        if run.step == 3 and world.rank == 1:
            signal.raise_signal(signal.SIGTERM)
        return advance(run)

    Run.advance = advance_with_a_signal_on_one_rank
    assert train(steps=50, save="stopped.pt", fsdp=True) == 128 + signal.SIGTERM


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """The folder of the scenarios' checkpoints, with their output in ``log``."""
    folder = tmp_path_factory.mktemp("torchrun")
    assert train(lr=LR, save=folder / "single-half.pt") == 0
    (folder / "log").write_text(torchrun(folder, __file__))
    return folder


def on_one_process(model, steps):
    """The same run with each rank's rows and noise taken in turn, and the gradients averaged."""
    run = Run(RECIPES[model], {**TINY, "lr": LR}, World(torch.device("cpu")))
    update, losses = run.training_step, []

    def loss_of(windows, lr):
        options = run.recipe.loss_options(run.settings)
        losses.append(run.model(windows[:, :-1], targets=windows[:, 1:], **options))
        return windows, lr

    def mean_loss(*args, **kwargs):
        return (losses.pop() + losses.pop()) / 2

    update.update = partial(update.update.func, mean_loss, *update.update.args[1:])
    run.training_step = loss_of
    for step in range(steps):
        for rank in range(2):
            run.step, run.world = step, World(torch.device("cpu"), rank=rank, size=2)
            windows, lr = run.advance()
        update(windows, lr)
    run.training_step = update
    return run.checkpoint()


@pytest.mark.parametrize("mode", MODES)
def test_cdm_equals_the_same_command_on_one_process(mode, launch, tmp_path, capsys):
    assert train(lr=LR, steps=4, save=tmp_path / "single.pt") == 0
    single = torch.load(tmp_path / "single.pt")
    assert_same_state(torch.load(launch / f"cdm-{mode}.pt"), single, **ROUNDING)
    said = (launch / "log").read_text().partition(f"saved step 4 to cdm-{mode}.pt")[2]
    assert held_out_loss(said) == pytest.approx(held_out_loss(capsys.readouterr().out), abs=2e-4)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("model", ["conveyer", "n-transformer"])
def test_a_model_with_noise_equals_one_process_with_the_same_noise(model, mode, launch):
    actual = torch.load(launch / f"{model}-{mode}.pt")
    assert_same_state(actual, on_one_process(model, 4), **ROUNDING)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("model", MODELS)
def test_resuming_is_exact(model, mode, launch):
    resumed = torch.load(launch / f"{model}-{mode}-resumed.pt")
    assert_same_state(resumed, torch.load(launch / f"{model}-{mode}.pt"))


def test_a_checkpoint_moves_between_one_process_and_fsdp(launch):
    sharded = torch.load(launch / "single-then-fsdp.pt")
    assert_same_state(sharded, torch.load(launch / "cdm-fsdp.pt"), **ROUNDING)
    assert train(resume=launch / "single-then-fsdp.pt", steps=5) == 0


def test_a_parameter_keeps_its_optimizer_state_while_it_is_idle(launch):
    before, idle, awake = (
        torch.load(launch / name)["optimizer_state"]["thought_cand.weight"]
        for name in ("conveyer-fsdp.pt", "idle.pt", "awake.pt")
    )
    torch.testing.assert_close(idle, before, rtol=0, atol=0)
    assert (idle["step"], awake["step"]) == (4, 5)


def test_a_signal_to_one_rank_stops_and_saves_both(launch):
    assert torch.load(launch / "stopped.pt")["step"] == 10


def test_one_rank_speaks(launch):
    log = (launch / "log").read_text()
    assert log.count("saved step 4 to cdm-ddp.pt") == 1
    assert "2 processes under DDP" in log
    assert "2 processes under FSDP2" in log


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_the_documented_command_compiles(mode, launch, tmp_path):
    line = arguments(lr=LR, steps=4, save="run.pt", compile=True, **MODES[mode])
    torchrun(tmp_path, "-m", "slotfuse", *line)
    eager = torch.load(launch / f"cdm-{mode}.pt")
    assert_same_state(torch.load(tmp_path / "run.pt"), eager, **ROUNDING)


if __name__ == "__main__":
    with join_world(torch.device("cpu")) as joined:
        scenarios(joined)
