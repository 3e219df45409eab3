"""CDM's steps for the generation loop."""

from typing import Any

import torch
from torch import Tensor

from slotfuse.models.cdm.attention import LayerState
from slotfuse.models.cdm.block import can_use_cache
from slotfuse.models.cdm.network import CDMNetwork
from slotfuse.models.cdm.prepared import prepare
from slotfuse.models.decoding import Generation
from slotfuse.nn.cache import KVCache
from slotfuse.nn.fusion import can_capture, is_watched
from slotfuse.nn.pre_norm import Stream, normalize
from slotfuse.nn.projections import fuse, product_dtype


class CDMDecoder:
    """Completes a `Generation`, from caches for as long as every row fits in ``max_len``.

    After that the window slides. Dropping a token changes every later state, so each step is then
    a whole pass. Whole passes also serve a model with a part that cannot work from a cache, or with
    hooks, which may expect to see every token.

    With `record_gates`, ``gates[t]``, ``[n_layers, K]``, holds the first row's gates in the step
    that predicted token t.
    """

    def __init__(
        self, model: CDMNetwork, generation: Generation, *, record_gates: bool = False
    ) -> None:
        self.model, self.generation = model, generation
        self.blocks: list[Any] = list(model.blocks)
        self.head = fuse(model.head)
        self.longest = max(generation.starts, default=0)  # the most tokens that a row has so far
        self.hooked = is_watched(model)
        self.gates: Tensor | None = None
        if record_gates:
            shape = generation.tokens.shape[1], len(model.blocks), model.cfg.K
            self.gates = torch.zeros(shape, dtype=torch.float32, device=generation.tokens.device)

    def run(self, *, call_model: bool = False) -> None:
        """With `call_model`, each step calls the model itself rather than its parts."""
        model, generation = self.model, self.generation
        if call_model:
            generation.run(self._model_step, capture=False)
            return
        capture, max_len = can_capture(model), model.cfg.max_len
        steps = min(generation.steps_left, max_len - self.longest + 1)
        length = self.longest + steps - 1
        if steps > 0 and not self.hooked and all(can_use_cache(x, length) for x in self.blocks):
            self._run_cached(steps, capture)
            self.longest += steps
        generation.run(self._window_step, capture=capture and self.longest >= max_len)

    def _run_cached(self, steps: int, capture: bool) -> None:
        model, generation = self.model, self.generation
        tokens, blocks = generation.tokens, prepare(self.blocks, 1)
        caches = [KVCache(self.longest + steps - 1) for _ in blocks]
        slots = [block.new_slots(tokens.shape[0]) for block in blocks]

        def run_blocks(x: Tensor, positions: Tensor, **seen: Tensor) -> tuple[Stream, list[Tensor]]:
            stream, gates = Stream(x), []
            for block, cache, own_slots in zip(blocks, caches, slots, strict=True):
                state = LayerState(cache, own_slots, positions, **seen)
                stream, routing = block.forward(stream, state=state)
                gates.append(routing[0])
            return stream, gates

        def step() -> Tensor:
            x, positions = model.embed(generation.previous()), generation.position - 1
            mask = caches[0].mask(positions, product_dtype(x))
            stream, gates = run_blocks(x, positions, mask=mask)
            if self.gates is not None:
                self._record(self.gates, torch.stack(gates)[:, 0, 0])
            return self.head(stream.normalize(model.norm)[0])[0][:, 0]

        # Each prompt's last token is left to the first step, so that all steps are alike.
        if width := self.longest - 1:
            positions = torch.arange(width, device=tokens.device)
            padding = positions >= generation.position - 1
            run_blocks(model.embed(tokens[:, :width]), positions, padding=padding[..., None])
        generation.run(step, capture=capture, limit=steps)

    def _window_step(self) -> Tensor:
        window, newest = self._window()
        stream, routings = self.model.run_blocks(window)
        x = stream.total()
        if self.gates is not None:
            self._record(self.gates, torch.stack([layer[0][newest][0] for layer in routings]))
        if self.hooked:
            return self._logits(x)[newest]
        return self._logits(x[newest][:, None])[:, 0]

    def _model_step(self) -> Tensor:
        window, newest = self._window()
        return self.model(window)[0][newest]

    def _window(self) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Each row's last ``max_len`` tokens, and the index of its newest one among them."""
        tokens, position = self.generation.tokens, self.generation.position
        width = min(self.longest, self.model.cfg.max_len)
        self.longest += 1
        first = (position - width).clamp_min(0)
        window = tokens.gather(1, first + torch.arange(width, device=tokens.device))
        rows = torch.arange(tokens.shape[0], device=tokens.device)
        return window, (rows, (position - 1 - first)[:, 0])

    def _record(self, record: Tensor, gates: Tensor) -> None:
        record.index_copy_(0, self.generation.position[0], gates[None].float())

    def _logits(self, x: Tensor) -> Tensor:
        return self.head(normalize(self.model.norm, x))[0]
