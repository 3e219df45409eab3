"""The processes of a run: one, or those that `torchrun` started."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class World:
    """This process's device and place. `distributed` holds under `torchrun`, even with one rank."""

    device: torch.device
    distributed: bool = False
    rank: int = 0
    size: int = 1

    def share(self, batch: Tensor) -> Tensor:
        """This rank's rows of a batch, on its device. The host does not wait for the copy."""
        rows = batch.chunk(self.size)[self.rank]
        if self.device.type == "cuda":
            rows = rows.pin_memory()
        return rows.to(self.device, non_blocking=True)

    def mean(self, values: Tensor) -> Tensor:
        if not self.distributed:
            return values
        total = values.clone()
        dist.all_reduce(total)
        return total / self.size

    def largest(self, number: int) -> int:
        if not self.distributed:
            return number
        numbers = torch.tensor(number, device=self.device)
        dist.all_reduce(numbers, dist.ReduceOp.MAX)
        return int(numbers)

    def say(self, line: str) -> None:
        """Print on rank 0. A run must go on, and save, when its pipe or terminal has gone."""
        if self.rank != 0:
            return
        try:
            print(line, flush=True)
        except OSError:
            # Python would try the unwritten line again at exit, and fail the command.
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), sys.stdout.fileno())


def pick_device(name: str | None) -> torch.device:
    """The device named ``cpu``, ``cuda`` or ``cuda:N``; by default a GPU if there is one."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cpu":
        return torch.device("cpu")
    index = int(name.partition(":")[2] or os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise ValueError(
            f"there is no device cuda:{index}: PyTorch sees {torch.cuda.device_count()} GPUs"
        )
    return torch.device("cuda", index)


@contextmanager
def join_world(device: torch.device) -> Iterator[World]:
    """Make `device` current, and join the process group that the environment describes, if any."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if "WORLD_SIZE" not in os.environ or "RANK" not in os.environ:
        yield World(device)
        return
    owns_group = not dist.is_initialized()
    if owns_group:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield World(device, distributed=True, rank=dist.get_rank(), size=dist.get_world_size())
    finally:
        if owns_group:
            dist.destroy_process_group()
