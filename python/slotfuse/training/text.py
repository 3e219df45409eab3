"""The bytes to train on, and the batches cut from them."""

import hashlib
import random
from pathlib import Path

import torch
from torch import Tensor

VOCAB_SIZE = 256
_MOST_SCORED_BYTES = 16384


class Text:
    """A text whose last tenth is held out, served as windows of `seq_len` bytes and one more.

    Without a path it is the English of ``pydoc_data.topics``.
    """

    def __init__(self, path: str | None, seq_len: int) -> None:
        self.name = path or "pydoc_data.topics"
        try:
            data = _python_topics() if path is None else Path(path).read_bytes()
        except OSError as error:
            raise OSError(f"text {path} cannot be read: {error.strerror}") from error
        window = seq_len + 1
        if not data:
            raise ValueError(f"text {self.name} is empty")
        if len(data) < 2 * window:
            raise ValueError(
                f"text {self.name} is too short: it has {len(data)} bytes, and --seq-len {seq_len} "
                f"needs {2 * window}, one window to train on and one to hold out"
            )
        self.size = len(data)
        self.sha256 = hashlib.sha256(data).hexdigest()
        tokens = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        split = self.size - max(self.size // 10, window)
        self._training = tokens[:split].unfold(0, window, 1)
        self._held_out = tokens[split:].unfold(0, window, seq_len)

    def batch(self, seed: int, step: int, batch_size: int) -> Tensor:
        """``[batch_size, seq_len + 1]`` training windows, which depend on the arguments alone."""
        starts = random.Random(f"batch {seed} {step}")
        return self._training[starts.choices(range(len(self._training)), k=batch_size)].long()

    def held_out(self) -> Tensor:
        """``[N, seq_len + 1]`` windows spread evenly over the held-out part."""
        count, window = self._held_out.shape
        wanted = max(1, _MOST_SCORED_BYTES // (window - 1))
        return self._held_out[:: -(-count // wanted)].long()


def _python_topics() -> bytes:
    from pydoc_data.topics import topics

    # The topics quote one another at length, which would put training text in the held-out part.
    paragraphs = (part for topic in topics.values() for part in topic.strip().split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs)).encode()
