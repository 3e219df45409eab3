"""What decides the course of a run. A checkpoint stores these under ``config["training"]``."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RunSettings:
    """Each field is the option of that name. `batch_size` counts the rows of all ranks."""

    size: str
    width: int
    layers: int
    steps: int
    batch_size: int
    seq_len: int
    lr: float
    ticks: int = 1
    seed: int = 0
    text: tuple[str, ...] = ()
    encoding: str = "utf-8"


MODEL_SHAPE = ("size", "width", "layers", "seq_len")
"""The settings that a resumed run cannot change."""
