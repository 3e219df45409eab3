"""Loss and speed while a run goes on: a bar on a terminal, about ten plain lines elsewhere."""

import sys
import time

from tqdm import tqdm

from slotfuse.training.world import World


class Progress:
    def __init__(self, step: int, steps: int, tokens_per_step: int, world: World) -> None:
        self._world, silent = world, world.rank != 0 or step == steps
        self._steps, self._tokens_per_step = steps, tokens_per_step
        self._step, self._time = step, time.perf_counter()
        self._prints_lines = not silent and not sys.stderr.isatty()
        self._line_interval = (steps - step) / 10
        self._next_line = float(step)
        self._bar = tqdm(
            total=steps,
            initial=step,
            disable=silent or self._prints_lines,
            dynamic_ncols=True,
            bar_format="step {n}/{total} |{bar}| {elapsed}<{remaining}{postfix}",
        )

    def advance(self) -> None:
        self._bar.update()

    def report(self, step: int, loss: float) -> None:
        """Show the mean loss and the speed since the last report. The device must be idle."""
        now = time.perf_counter()
        speed = (step - self._step) * self._tokens_per_step / (now - self._time)
        self._step, self._time = step, now
        status = f"loss {loss:.4f}, {speed:,.0f} tokens/s"
        self._bar.set_postfix_str(status)
        if self._prints_lines and (step >= self._next_line or step == self._steps):
            self._next_line += self._line_interval
            self._world.say(f"step {step}/{self._steps}, {status}")

    def close(self) -> None:
        self._bar.close()
