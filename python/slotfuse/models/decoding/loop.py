"""The loop behind `generate` and `stream`."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from slotfuse.models.decoding.conversation import Cache, checksums
from slotfuse.models.decoding.decoder import Decoder
from slotfuse.models.decoding.modes import Modes, as_global
from slotfuse.models.decoding.sampling import Sampler
from slotfuse.models.decoding.text import EndTokens, Text
from slotfuse.models.decoding.workspace import borrowed, description, release
from slotfuse.models.sizes import whole_number
from slotfuse.precision import wide_dtype
from slotfuse.torch_internals import ObservedModule

LogitsProcessor = Callable[[Tensor, Tensor], Tensor]
"""From the tokens so far, ``[B, L]``, and the logits, ``[B, V]``, to new logits."""

# Looking at the tokens makes the host wait for a GPU.
_STEPS_BETWEEN_LOOKS = 16


class Generates(ObservedModule):
    """Gives a language model `generate`, `stream` and `new_cache`."""

    def _vocabulary_size(self) -> int:
        raise NotImplementedError

    def _decoder(self, text: Text, sampler: Sampler) -> Decoder:
        """The decoder for one call. It also takes any keywords that are this model's own."""
        raise NotImplementedError

    def generate(
        self,
        idx: Tensor,
        max_new: int,
        temperature: float = 1.0,
        top_k: int | None = 50,
        **options: Any,
    ) -> Tensor:
        """Continue each prompt of `idx`, ``[B, T]``, giving ``[B, T + max_new]``.

        Args:
            idx: The prompts, padded on the right with anything.
            max_new: How many tokens each row gains.
            temperature: Divides the logits. 0 is greedy.
            top_k: Draw among this many likeliest tokens. 0 or None keeps all.

        Keyword Args:
            top_p: Of those, draw among the fewest whose probabilities add up to this.
            prompt_lengths: Each row's length. T by default.
            end_token: A token, or a list of them, that ends the row that draws it.
            logits_processor: A function, or a list of them, from ``(tokens, logits)`` to logits,
                as in transformers. It runs before the temperature.
            cache: From `new_cache`. The prompts follow its text, and it gains this turn.
            seed: Repeats the draws, and leaves the global random state alone.
        """
        return Generation(self, idx, max_new, temperature, top_k, **options).result()

    def stream(
        self,
        idx: Tensor,
        max_new: int,
        temperature: float = 1.0,
        top_k: int | None = 50,
        **options: Any,
    ) -> Generator[Tensor, None, None]:
        """Yield the new tokens of `generate` step by step, ``[B]``, until all rows have ended."""
        return Generation(self, idx, max_new, temperature, top_k, **options).steps(streaming=True)

    def new_cache(self) -> Cache:
        """An empty conversation. Pass it to successive calls, each with only the new tokens."""
        return Cache(self)

    @contextmanager
    def converting(self, convert: Callable[[Tensor], Tensor]) -> Iterator[None]:
        release(self)  # a model that leaves a GPU leaves nothing there
        with super().converting(convert):
            yield


class Generation:
    """One call to `generate` or `stream`, with its arguments checked."""

    def __init__(
        self,
        model: Generates,
        idx: Tensor,
        max_new: int,
        temperature: float,
        top_k: int | None,
        *,
        top_p: float | None = None,
        prompt_lengths: Tensor | Sequence[int] | None = None,
        end_token: EndTokens = None,
        logits_processor: LogitsProcessor | Iterable[LogitsProcessor] | None = None,
        cache: Cache | None = None,
        seed: int | None = None,
        **own_options: Any,
    ) -> None:
        if cache is not None and not isinstance(cache, Cache):
            raise TypeError(f"generate: cache must come from new_cache(), got {type(cache)}")
        self.model, self.cache = model, cache
        self.sampler = Sampler(temperature, top_k, top_p)
        self.processors = _checked_processors(logits_processor)
        earlier = None if cache is None else cache.earlier_rows(model)
        with torch.inference_mode(False), torch.no_grad():
            vocab_size = model._vocabulary_size()
            self.text = Text(idx, max_new, vocab_size, prompt_lengths, end_token, earlier)
            self.decoder = model._decoder(self.text, self.sampler, **own_options)
        self.modes = Modes(model, idx.device)
        self.generator = None
        if seed is not None:
            seed = whole_number("generate", "seed", seed, least=None)
            self.generator = torch.Generator(idx.device).manual_seed(seed)
        # Code from elsewhere, such as a hook, may draw too.
        draws_globally = self.decoder.draws_globally or not self.modes.capture
        self._stand_in = self.generator if draws_globally else None
        self._best: Tensor | None = None  # [steps between looks, B], the scores of the picks

    def result(self) -> Tensor:
        """Take every step, and return what `generate` does."""
        with closing(self.steps(streaming=False)) as steps:
            next(steps, None)
        return self.text.result()

    def steps(self, *, streaming: bool) -> Generator[Tensor, None, None]:
        """A generator that takes the steps, and yields their tokens only if `streaming`."""
        steps = self._steps(streaming)
        if self.cache is not None:
            self.cache.begin(steps)
        return steps

    def _steps(self, streaming: bool) -> Generator[Tensor, None, None]:
        model, text, cache, modes = self.model, self.text, self.cache, self.modes
        if not (text.max_new and len(text)):
            if cache is not None:
                cache.store(text.rows())
            return
        with modes.entered():
            conditions = cache and (description(model), modes.key, checksums(model))
        call = len(text), modes.key, self.decoder.variant
        with borrowed(model, call, text.device, modes.capture) as workspace:
            # While it stands in for the global generator, its state is there.
            workspace.generator = self.generator if self._stand_in is None else None
            with modes.entered(), as_global(self._stand_in):
                self.decoder.start(workspace, cache and cache.take_saved(conditions))
            looks_always = streaming or (text.tokens.is_cpu and text.ended is not None)
            between_looks = 1 if looks_always else _STEPS_BETWEEN_LOOKS
            with suppress(GeneratorExit):  # a stream that is abandoned has simply ended
                going = True
                while going:
                    going = self._advance(between_looks, streaming)
                    if streaming:
                        yield text.newest()[:, 0].clone()
            if cache is not None:
                with modes.entered():
                    cache.store(text.rows(), (conditions, self.decoder.save()))

    def _advance(self, steps: int, streaming: bool) -> bool:
        """Take up to `steps` steps, look at the outcome, and say whether there is more to do."""
        text, first, last = self.text, self.text.end, self.text.tokens.shape[1]
        try:
            with self.modes.entered():
                for step in range(min(steps, last - first)):
                    with as_global(self._stand_in):
                        logits = self.decoder.step()
                    scores = self.sampler.scores(self._processed(logits), self.generator)
                    if self._best is None:
                        self._best = scores.new_zeros(steps, len(text))
                    text.append_best(scores, self._best[step])
            self._check_picks()
        except BaseException:
            if streaming and self.cache is not None and first > text.start:
                text.end = first  # the caller has these tokens, so they stay in the conversation
                self.cache.store(text.rows())
            raise
        return text.end < last and not (text.ended is not None and all(text.ended.tolist()))

    def _processed(self, logits: Tensor) -> Tensor:
        if not self.processors:
            return logits
        shape, logits = logits.shape, logits.to(wide_dtype(logits), copy=True)
        tokens = self.text.tokens[:, : self.text.end].clone(memory_format=torch.contiguous_format)
        for processor in self.processors:
            logits = processor(tokens, logits)
            if not isinstance(logits, Tensor) or logits.shape != shape:
                got = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
                raise ValueError(
                    f"generate: logits_processor must return logits {list(shape)}, got {got}"
                )
        return logits

    def _check_picks(self) -> None:
        """Either fault would pick token 0 unnoticed."""
        assert self._best is not None
        worst = self._best.cpu().min()
        if worst.isnan():
            raise RuntimeError("generate: the logits hold NaN; check the model's weights")
        if worst == -torch.inf:
            raise RuntimeError("generate: every logit of a row is -inf, so no token can be drawn")


def vocabulary_size(embedding: nn.Module, configured: int) -> int:
    """How many tokens `embedding` has now, which is more than `configured` once it has grown."""
    weight = getattr(embedding, "weight", None)
    return weight.shape[0] if isinstance(weight, Tensor) and weight.dim() == 2 else configured


def _checked_processors(given: Any) -> list[LogitsProcessor]:
    processors = list(given) if isinstance(given, Iterable) else [] if given is None else [given]
    if not all(map(callable, processors)):
        raise TypeError(
            f"generate: logits_processor must be a function or a list of them, got {given!r}"
        )
    return processors
