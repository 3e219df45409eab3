"""The training loop: stepping, reporting, saving and stopping."""

import signal
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager

import torch
from torch import Tensor

from slotfuse.training.progress import Progress
from slotfuse.training.run import Run
from slotfuse.training.save_file import SaveFile

# Reading the loss makes the host wait for the device.
_STEPS_BETWEEN_REPORTS = 10
# Guessing a byte costs 5.5 nats. A run this far above that is lost, though still finite.
_DIVERGED_LOSS = 50.0


class Diverged(ArithmeticError):
    """The loss or the weights have blown up. Nothing was saved from that state."""


def train(run: Run, save: SaveFile | None, save_every: int) -> int:
    """Train up to the run's last step, saving every `save_every` steps and at the end.

    Ctrl-C, SIGTERM or SIGHUP ends the run early, after saving. Returns the signal's number, or 0.
    """
    settings, world = run.settings, run.world
    tokens_per_step = settings.batch_size * settings.seq_len
    progress = Progress(run.step, settings.steps, tokens_per_step, world)
    losses: list[Tensor] = []
    stopped_by = 0
    with _deferred_signals() as signals, closing(progress):
        while run.step < settings.steps and not stopped_by:
            losses.append(run.advance())
            progress.advance()
            last, save_due = run.step == settings.steps, run.step % save_every == 0
            # Ranks must stop together, so they look at their signals only when they all report.
            hurry = signals and world.size == 1
            if not (last or save_due or hurry or run.step % _STEPS_BETWEEN_REPORTS == 0):
                continue
            loss = world.mean(torch.stack(losses).mean()).item()
            losses.clear()
            stopped_by = world.largest(signals[0] if signals else 0)
            _check_loss(run, "loss", loss)
            progress.report(run.step, loss)
            if save is not None and save_due and not (last or stopped_by):
                _save(run, save)
        if save is not None:
            _save(run, save)
    return stopped_by


def checked_held_out_loss(run: Run) -> float:
    return _check_loss(run, "held-out loss", run.held_out_loss())


def _check_loss(run: Run, name: str, loss: float) -> float:
    if not loss < _DIVERGED_LOSS:
        raise Diverged(f"training diverged by step {run.step}: the {name} is {loss:.4g}")
    return loss


def _save(run: Run, file: SaveFile) -> None:
    # The training loss was taken before the last update, so it does not vouch for these weights.
    checked_held_out_loss(run)
    contents = run.checkpoint()
    for name, weight in contents["model_state"].items():
        if not weight.isfinite().all():
            raise Diverged(f"training diverged by step {run.step}: {name} is not finite")
    if run.world.rank == 0 and (kept := file.write(contents)):
        run.world.say(f"what {file.path} held before is kept as {kept}")


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collect the signals that ask a run to stop, so that none lands in the middle of an update.

    A second Ctrl-C interrupts as usual.
    """
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = [signal.SIGINT, signal.SIGTERM]
    # Windows has no SIGHUP, and `nohup` ignores it so that the run goes on.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():
        numbers.clear()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
