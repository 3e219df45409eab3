"""The bytes to train on, and the batches cut from them."""

import hashlib
import random
from collections.abc import Sequence
from itertools import accumulate, pairwise
from pathlib import Path

import torch
from torch import Tensor

VOCAB_SIZE = 256
RAW_BYTES = "bytes"
"""In place of an encoding, this takes a file as it is."""
_MOST_SCORED_BYTES = 16384


class Corpus:
    """The UTF-8 bytes of some files, served as windows of `seq_len` bytes and one more.

    The last tenth of each file is held out. Without any, it is the English of Python's help topics.
    """

    def __init__(self, paths: Sequence[str], encoding: str, seq_len: int) -> None:
        self.name = ", ".join(paths) or "pydoc_data.topics"
        files = [_read(path, encoding) for path in paths] or [_python_topics()]
        self.size, window = sum(map(len, files)), seq_len + 1
        if self.size < 2 * window:
            raise ValueError(
                f"text {self.name} is too short: it has {self.size} bytes, and --seq-len {seq_len} "
                f"needs {2 * window}, one window to train on and one to hold out"
            )
        self.sha256 = hashlib.sha256(b"".join(files)).hexdigest()
        # Rounding the running total makes the files' shares add up to exactly `held_out`.
        held_out = max(self.size // 10, window)
        totals = (held_out * end // self.size for end in accumulate(map(len, files), initial=0))
        training, tails = bytearray(), bytearray()
        for data, (before, after) in zip(files, pairwise(totals), strict=True):
            split = len(data) - (after - before)
            training += memoryview(data)[:split]
            tails += memoryview(data)[split:]
        self._training = torch.frombuffer(training, dtype=torch.uint8).unfold(0, window, 1)
        self._held_out = torch.frombuffer(tails, dtype=torch.uint8).unfold(0, window, seq_len)

    def batch(self, seed: int, step: int, batch_size: int) -> Tensor:
        """``[batch_size, seq_len + 1]`` training windows, which depend on the arguments alone."""
        count, window = self._training.shape
        # Allocated first, so that a batch too large for memory fails before it is drawn.
        batch = torch.empty(batch_size, window, dtype=torch.long)
        starts = random.Random(f"batch {seed} {step}").choices(range(count), k=batch_size)
        return batch.copy_(self._training[starts])

    def held_out(self) -> Tensor:
        """``[N, seq_len + 1]`` windows spread evenly over the held-out part."""
        count, window = self._held_out.shape
        wanted = max(1, _MOST_SCORED_BYTES // (window - 1))
        return self._held_out[:: -(-count // wanted)].long()


def _read(path: str, encoding: str) -> bytes:
    """The file in UTF-8, with plain line ends and no byte order mark."""
    advice = f"name its encoding with --encoding, such as utf-16 or cp1252, or {RAW_BYTES} for none"
    try:
        if encoding == RAW_BYTES:
            data = Path(path).read_bytes()
        else:
            data = Path(path).read_text(encoding).removeprefix("\ufeff").encode()
    except OSError as error:
        raise OSError(f"text {path} cannot be read: {error.strerror}") from error
    except UnicodeError as error:
        raise ValueError(f"text {path} is not {encoding} ({error}); {advice}") from error
    if encoding != RAW_BYTES and b"\0" in data:
        raise ValueError(f"text {path} holds null characters when read as {encoding}; {advice}")
    if not data:
        raise ValueError(f"text {path} is empty")
    return data


def _python_topics() -> bytes:
    from pydoc_data.topics import topics

    # The topics quote one another at length, which would put training text in the held-out part.
    paragraphs = (part for topic in topics.values() for part in topic.strip().split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs)).encode()
