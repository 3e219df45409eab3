"""A plugin for the report, with contenders and tile settings that go wrong in each way."""

import os
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from bench import measure
from bench.rows import BOTH, FORWARD, MAIN, SELECTIONS, Selection, row
from bench.trial import Missing, Standard, Trial
from bench.workloads import WORKLOADS
from bench.workloads.op import Entry, Op

FOLDER = Path(os.environ["REHEARSAL_FOLDER"])
ONE = {"y": torch.ones(1)}


def announce(name):
    """Leave this process's id in a file that appears whole."""
    (FOLDER / f"{name}.part").write_text(str(os.getpid()))
    (FOLDER / f"{name}.part").rename(FOLDER / name)


def wait_for(name):
    while not (FOLDER / name).exists():
        time.sleep(0.01)


def raises():
    raise RuntimeError("no good")


def is_absent():
    raise Missing("not installed")


def poisons():
    """As after a kernel's fault, nothing works in this process any more."""
    torch.rand = measure.clock = raises_from_now_on
    return ONE


def raises_from_now_on(*arguments, **keywords):
    raise RuntimeError("CUDA error: an illegal memory access was encountered")


def lacks_memory_twice():
    for name in ("lacked memory", "lacked memory again"):
        if not (FOLDER / name).exists():
            announce(name)
            raise torch.OutOfMemoryError("CUDA out of memory")
    return ONE


def prepares_for_long():
    announce("neighbour")
    wait_for("timed")
    return ONE


def needs_the_neighbour_paused():
    stat = Path(f"/proc/{(FOLDER / 'neighbour').read_text()}/stat")
    while stat.read_text().rpartition(") ")[2][0] != "T":  # a signal takes a moment to arrive
        time.sleep(0.01)
    announce("timed")


def stalls_if_asked():
    if os.environ.get("REHEARSAL_STALL"):
        announce("stalled")
        wait_for("never")


def trial(result=lambda: ONE, run=lambda: torch.ones(1)):
    return Trial(run, result, held_bytes=None)  # so `run` is called only in the timing


@dataclass
class Scripted:
    name: str
    trials: dict

    @property
    def contenders(self):
        return list(self.trials)

    def standard(self, row, device):
        return Standard(ONE, 1e-2)

    def trial(self, contender, row, device):
        return self.trials[contender]


class Tiles(NamedTuple):
    outcome: str


def tiled(x):
    from slotfuse.triton_kernels.tuning import RULES, tile_rule

    if "tiled" not in RULES:
        outcomes = ("slow", "wrong", "unwritten", "does not compile", "faults", "fast")
        tile_rule("tiled", outcome=outcomes)(lambda: Tiles("slow"))
    outcome = RULES["tiled"]().outcome if x.dtype == torch.float32 else "fast"
    if outcome == "does not compile":
        raises()
    if outcome == "faults":
        os.abort()
    if outcome == "slow":
        time.sleep(0.1)
    return torch.empty_like(x) if outcome == "unwritten" else x * (3 if outcome == "wrong" else 2)


EVENTFUL = {
    "neighbour": trial(prepares_for_long),
    "slotfuse": trial(lambda: wait_for("neighbour") or ONE, needs_the_neighbour_paused),
    "hangs": trial(lambda: wait_for("never")),
    "raises": trial(raises),
    "is wrong": trial(lambda: {"y": torch.zeros(1)}),
    "is absent": trial(is_absent),
    "crashes": trial(run=os.abort),
    "poisons": trial(poisons),
    "lacks memory": trial(lacks_memory_twice),
    "comes last": trial(),
}
STALLING = {"slotfuse": trial(), "stalls": trial(run=stalls_if_asked), "comes last": trial()}
WORKLOADS["eventful"] = Scripted("eventful", EVENTFUL)
WORKLOADS["stalling"] = Scripted("stalling", STALLING)
WORKLOADS["tiled"] = Op("tiled", lambda dtype, N: {"x": torch.ones(N)}, Entry(tiled), {})


def selection(*rows, **options):
    return Selection({"cpu": lambda: rows}, seconds=0.001, **options)


SELECTIONS["eventful"] = selection(
    row(MAIN, "eventful", "N=1", FORWARD, headline=True),
    tests={"cpu": (str(FOLDER / "suite"), "--rootdir", str(FOLDER / "suite"))},
    sanitized="passes or overruns",
)
SELECTIONS["stalling"] = selection(row(MAIN, "stalling", "N=1", FORWARD, headline=True))
SELECTIONS["tiled"] = selection(
    row(MAIN, "tiled", "N=4", FORWARD), row(MAIN, "slot_gates", "B=1 T=4 M=4", BOTH)
)
SELECTIONS["checked"] = replace(SELECTIONS["tiny"], check=True)
