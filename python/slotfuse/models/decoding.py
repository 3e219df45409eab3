"""The generation loop that the language models share.

A model supplies a step that gives the logits of each row's next token. The loop picks tokens and
moves the rows on. All of that happens in place on the device, so a step can be captured.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from slotfuse.cuda_graph import CapturedStep
from slotfuse.models.sizes import whole_number
from slotfuse.nn.fusion import can_capture as can_capture
from slotfuse.ops.arguments import INTEGERS, Arguments
from slotfuse.precision import wide_dtype

# Asking whether every row has ended makes the host wait for the device.
_STEPS_BETWEEN_CHECKS = 16
# A capture costs about two plain steps, on top of the one that warms up.
_FEWEST_CAPTURED_STEPS = 5


class Sampler:
    """Picks tokens from logits. `temperature` 0 is greedy, and `top_k` 0 or None keeps all."""

    def __init__(self, temperature: float, top_k: int | None) -> None:
        if not 0 <= temperature < math.inf:
            raise ValueError(f"generate: temperature must be 0 or more, got {temperature}")
        self.temperature = float(temperature)
        self.top_k = 0 if top_k is None else whole_number("generate", "top_k", top_k, least=None)

    def __call__(self, logits: Tensor) -> Tensor:
        """``[B, V]`` to ``[B]``."""
        return self.scores(logits).argmax(-1)

    def scores(self, logits: Tensor) -> Tensor:
        """``[B, V]``, whose largest entry in each row is the pick."""
        if self.temperature == 0 or self.top_k == 1:
            return logits
        logits = logits.to(wide_dtype(logits))
        if 0 < self.top_k < logits.shape[-1]:
            least = logits.topk(self.top_k, sorted=False).values.amin(-1, keepdim=True)
            logits = logits.masked_fill(logits < least, -torch.inf)
        # The Gumbel trick draws as torch.multinomial does, without a softmax or its checks.
        noise = torch.empty_like(logits).exponential_().log_()
        return torch.sub(logits, noise, alpha=self.temperature)


class Generation:
    """A batch of sequences being continued, each at its own position.

    Args:
        idx: ``[B, T]`` prompts, padded on the right with anything.
        max_new: How many tokens each row gains.
        sampler: Picks them.
        vocab_size: Bounds the prompts' tokens and `end_token`.
        prompt_lengths: Each row's length, from 1 to T. T by default.
        end_token: Ends a row that produces it.
        lead_in: Rows start this many tokens before their prompt's end, but not before 1.

    Attributes:
        tokens: ``[B, T + max_new]``. Each row's prompt and what follows so far, then `end_token`
            or else 0.
        given: ``[B, T + max_new]``, True where a token is fixed and so is not sampled. It starts
            as the prompts; to fix more, set both this and `tokens`.
        position: ``[B, 1]``, the index of the token that the next step predicts. A row that is
            done stays where it was, and its logits are ignored.
        starts: The first `position` of each row, on the host.
        steps_left: How many more steps the slowest row needs.
    """

    def __init__(
        self,
        idx: Tensor,
        max_new: int,
        sampler: Sampler,
        *,
        vocab_size: int,
        prompt_lengths: Tensor | Sequence[int] | None = None,
        end_token: int | None = None,
        lead_in: int = 0,
    ) -> None:
        lengths = _checked_lengths(idx, prompt_lengths)
        max_new = whole_number("generate", "max_new", max_new, least=0)
        if end_token is not None and not 0 <= end_token < vocab_size:
            raise ValueError(f"generate: end_token must be in [0, {vocab_size}), got {end_token}")
        self._sampler, self._end_token = sampler, end_token
        self.starts = [max(1, length - lead_in) for length in lengths]
        forced = [length - start for length, start in zip(lengths, self.starts, strict=True)]
        self.steps_left = max(forced) + max_new if max_new and lengths else 0

        def column(values: list[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.long, device=idx.device)[:, None]

        prompt_end = column(lengths)
        self._last = prompt_end + max_new - 1
        self._active = torch.ones_like(self._last, dtype=torch.bool)
        self.position = column(self.starts)
        self.given = torch.arange(idx.shape[1] + max_new, device=idx.device) < prompt_end
        padded = nn.functional.pad(idx.long(), (0, max_new))
        self.tokens = padded.masked_fill(~self.given, end_token or 0)
        outside = self.tokens[(self.tokens < 0) | (self.tokens >= vocab_size)]
        if outside.numel():
            raise ValueError(
                f"generate: idx must hold tokens in [0, {vocab_size}), got {int(outside[0])}"
            )

    def previous(self) -> Tensor:
        """``[B, 1]``, the token before `position`."""
        return self.tokens.gather(1, self.position - 1)

    def run(self, step: Callable[[], Tensor], *, capture: bool, limit: int | None = None) -> None:
        """Take the remaining steps, or `limit` of them, or fewer once every row has ended.

        `step` returns logits, ``[B, V]``, and keeps its own state in place. With `capture`, it
        runs from a CUDA graph where there is a GPU. The graph lives for this call alone, so it
        cannot outlast the weights, shapes or settings that it was made for.
        """
        steps = self.steps_left if limit is None else min(max(limit, 0), self.steps_left)
        self.steps_left -= steps

        # NaN logits would pick token 0 unnoticed. A sum keeps the NaN until the host has time.
        total = torch.zeros_like(self.position, dtype=torch.float32)

        def advance() -> None:
            best, sampled = self._sampler.scores(step()).max(-1, keepdim=True)
            total.add_(best)
            self._commit(sampled)

        take_step: Callable[[], None] = advance
        if capture and steps >= _FEWEST_CAPTURED_STEPS:
            take_step = CapturedStep(advance, self.tokens.device, warmup=1)
        for taken in range(1, steps + 1):
            take_step()
            due = taken == steps or taken % _STEPS_BETWEEN_CHECKS == 0
            if due and self._end_token is not None and not self._active.any():
                self.steps_left = 0
                break
        if total.isnan().any():
            raise RuntimeError("generate: the logits hold NaN; check the model's weights")

    def _commit(self, sampled: Tensor) -> None:
        free = self._active & ~self.given.gather(1, self.position)
        picked = torch.where(free, sampled, self.tokens.gather(1, self.position))
        self.tokens.scatter_(1, self.position, picked)
        self._active &= self.position < self._last
        if self._end_token is not None:
            self._active &= ~free | (picked != self._end_token)
        self.position += self._active


def _checked_lengths(idx: Tensor, prompt_lengths: Tensor | Sequence[int] | None) -> list[int]:
    check = Arguments("generate")
    check.tensor("idx", idx, "B T", dtypes=INTEGERS)
    check.at_least(1, "T")
    batch, width = idx.shape
    if prompt_lengths is None:
        return [width] * batch
    lengths = torch.as_tensor(prompt_lengths).tolist()
    if (
        not isinstance(lengths, list)
        or len(lengths) != batch
        or not all(type(length) is int and 1 <= length <= width for length in lengths)
    ):
        raise ValueError(
            f"generate: prompt_lengths must be {batch} integers from 1 to {width}, got {lengths}"
        )
    return lengths


def vocabulary_size(embedding: nn.Module, configured: int) -> int:
    """How many tokens `embedding` has now, which is more than `configured` once it has grown."""
    weight = getattr(embedding, "weight", None)
    return weight.shape[0] if isinstance(weight, Tensor) and weight.dim() == 2 else configured


@contextmanager
def seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """Make the block's random draws on `device` depend on `seed` alone, unless that is None.

    The caller's random state is put back afterwards.
    """
    if seed is None:
        yield
        return
    others = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(others, device_type=device.type if others else "cuda"):
        state = torch.Generator(device).manual_seed(seed).get_state()
        if others:
            torch.get_device_module(device).set_rng_state(state, device)
        else:
            torch.set_rng_state(state)
        yield
