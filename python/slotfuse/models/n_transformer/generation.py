"""The N-Transformer's steps for the generation loop.

A step gives what ``model(text)["logits"][:, -1]`` would. The field takes each token once. The
language model is read by a *reader*, which gives the hidden states of the tokens that are new.
"""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from slotfuse.models.decoding import Decoder, Text, Workspace, context_length
from slotfuse.models.n_transformer.coupler import State, couple, where_rows
from slotfuse.models.n_transformer.heads import over_vocabulary
from slotfuse.models.n_transformer.language_models import HuggingFaceLM, hidden_and_logits
from slotfuse.models.small_transformer import SmallTransformer
from slotfuse.nn.fusion import is_plain

_MOST_LOGITS = 2**26  # the coupler gates every token's, so it takes a long prompt in pieces


class _Remembered(NamedTuple):
    seen: list[int]  # how many tokens of each row the field has taken
    state: State
    reader: Any


class NTransformerDecoder(Decoder):
    """Carries the coupler's state, and with it the last ``nti_tau`` hidden states and summaries."""

    draws_globally = True  # the first field, and its noise

    def __init__(self, model: Any, text: Text) -> None:
        self.lm, self.coupler, self.text = model.lm, model.coupler, text

    def start(self, workspace: Workspace, saved: _Remembered | None) -> None:
        text = self.text
        if saved is None:
            saved = _Remembered(
                [0] * len(text), self.coupler.initial_state(len(text), text.device), None
            )
        self.seen, self.state = saved.seen, saved.state
        self.reader: _HuggingFaceReader | _Rereader = _Rereader(self.lm, text)
        if is_plain(self.lm, HuggingFaceLM):
            self.reader = _HuggingFaceReader(self.lm.model, text, saved.reader)

    def step(self) -> Tensor:
        text, tau, lengths = self.text, self.coupler.cfg.nti_tau, self.text.lengths()
        counts = text.column([a - b for a, b in zip(lengths, self.seen, strict=True)])
        hidden, own_logits = self.reader.read(self.seen)
        idle = text.ended if text.end > text.start else None  # rows whose state stays
        for piece in hidden.split(max(_MOST_LOGITS // own_logits.numel(), 1), 1):
            taken = counts.clamp(1, piece.shape[1])
            state = self._take(piece, own_logits, taken)
            self.state = state if idle is None else where_rows(idle, self.state, state)
            counts = counts - piece.shape[1]
            idle = counts[:, 0] <= 0
        self.seen, logits = lengths, self.state["logits"]
        if max(lengths) < tau:
            return logits
        offset = self.coupler.segment_update(self.state["hidden"], self.state["summaries"])
        offset = over_vocabulary(offset, logits).where(text.column(lengths) >= tau, 0)
        return logits + offset.to(logits.dtype)

    def _take(self, hidden: Tensor, logits: Tensor, counts: Tensor) -> State:
        """The state after each row's `counts` of `hidden`. The last one's `logits` serve all."""
        (batch, width, _), tau = hidden.shape, self.coupler.cfg.nti_tau
        logits = logits[:, None].expand(-1, width, -1)
        coupled = couple(self.coupler, self.state, hidden, logits, counts[:, 0])
        state = {**coupled.state, "logits": _at(coupled.logits, counts - 1)[:, 0]}
        last = counts + torch.arange(tau, device=hidden.device)
        for name, new in ("hidden", hidden), ("summaries", coupled.Gamma):
            earlier = self.state.get(name, new.new_zeros(batch, tau, new.shape[2]))
            state[name] = _at(torch.cat([earlier, new], 1), last)
        return state

    def save(self) -> _Remembered:
        seen = [length - 1 for length in self.text.true_lengths()]
        return _Remembered(seen, self.state, self.reader.save())


class _Rereader:
    """Runs any language model over each row's whole context."""

    def __init__(self, lm: nn.Module, text: Text) -> None:
        self.lm, self.text = lm, text
        # It would write noise at positions that it was never trained on.
        self.window = lm.cfg.max_len if isinstance(lm, SmallTransformer) else None

    def read(self, seen: list[int]) -> tuple[Tensor, Tensor]:
        """The hidden states after each row's `seen` tokens, padded on the right, and its logits."""
        text, lengths, done = self.text, self.text.lengths(), seen
        window = self.window or text.end
        pieces: list[list[Tensor]] = [[] for _ in lengths]
        while done != lengths:  # once for each move of the window
            upcoming = [min(n + 1, length) for n, length in zip(done, lengths, strict=True)]
            first = [n - context_length(n, window) for n in upcoming]
            ends = [min(n + window, length) for n, length in zip(first, lengths, strict=True)]
            counts = [end - n for end, n in zip(ends, first, strict=True)]
            hidden, logits = hidden_and_logits(self.lm(text.read(first, max(counts))))
            for row, own in enumerate(pieces):
                own.append(hidden[row, done[row] - first[row] : counts[row]])
            done = ends
        hidden = nn.utils.rnn.pad_sequence([torch.cat(own) for own in pieces], batch_first=True)
        return hidden, _at(logits, text.column(counts) - 1)[:, 0]

    def save(self) -> None:
        return None


class _Past(NamedTuple):
    """A transformers cache, which holds the first `columns` of a text with this `padding`."""

    cache: Any
    columns: int
    padding: list[int]


class _HuggingFaceReader:
    """Runs a transformers model from its own cache, on rows that are padded on the left."""

    def __init__(self, model: nn.Module, text: Text, past: _Past | None) -> None:
        self.model, self.text, self.past = model, text, past
        # PEFT's wrapper passes on the keywords of the model inside it.
        inner: Any = getattr(model, "get_base_model", lambda: model)()
        self.keywords = inspect.signature(inner.forward).parameters
        self.cache_name = "cache" if "cache" in self.keywords else "past_key_values"  # by version

    def read(self, seen: list[int]) -> tuple[Tensor, Tensor]:
        """As `_Rereader.read`."""
        text, options = self.text, {}
        unseen = [padding + n for padding, n in zip(text.padding, seen, strict=True)]  # columns
        first = min(unseen)
        cache = self._cache_up_to(first)
        if cache is None:
            first = 0
        else:
            options[self.cache_name] = cache
        if any(text.padding):
            positions = torch.arange(text.end, device=text.device) - text.column(text.padding)
            options["attention_mask"] = (positions >= 0).long()
            if "position_ids" in self.keywords:
                options["position_ids"] = positions[:, first:].clamp_min(0)
        if "logits_to_keep" in self.keywords:
            options["logits_to_keep"] = 1
        output = self.model(
            input_ids=text.tokens[:, first : text.end].contiguous(),
            output_hidden_states=True, use_cache=True, return_dict=True, **options,
        )  # fmt: skip
        cache = getattr(output, self.cache_name, None)
        self.past = None if cache is None else _Past(cache, text.end, text.padding)
        places = text.column(unseen) + torch.arange(text.end - min(unseen), device=text.device)
        hidden = _at(output.hidden_states[-1], places.clamp_max(text.end - 1) - first)
        return hidden, output.logits[:, -1]

    def save(self) -> _Past | None:
        return self.past

    def _cache_up_to(self, columns: int) -> Any:
        """The cache of the text's first `columns`, or None if they have to be encoded again."""
        text, past = self.text, self.past
        if past is None:
            return None
        layers = getattr(past.cache, "layers", ())
        kinds = {type(layer).__name__ for layer in layers}
        if (past.columns, past.padding) == (columns, text.padding):
            # A recurrent state may go on only a token at a time, and misread a whole text's mask.
            attends = bool(kinds) and kinds <= {"DynamicLayer", "DynamicSlidingWindowLayer"}
            is_plain_step = columns == text.end - 1 and not any(text.padding)
            return past.cache if attends or is_plain_step else None
        # A new turn has moved the rows. Only plain keys and values are known to move with them.
        if kinds != {"DynamicLayer"}:
            return None
        shifts = text.column(past.padding) - text.column(text.padding)
        places = (shifts + torch.arange(columns, device=text.device)).clamp_min(0)[:, None, :, None]
        for layer in layers:
            layer.keys, layer.values = (
                x.take_along_dim(places.to(x.device), 2) for x in (layer.keys, layer.values)
            )
        return past.cache


def _at(x: Tensor, places: Tensor) -> Tensor:
    """``[B, T, N]`` at each row's own `places`, ``[B, P]``."""
    return x.gather(1, places[..., None].expand(-1, -1, x.shape[2]))
