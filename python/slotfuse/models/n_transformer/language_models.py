"""Language models in the form that `NTransformersModel` takes: tokens to ``(hidden, logits)``."""

import copy
import sys
from typing import Any

from torch import Tensor, nn

from slotfuse.models.decoding import vocabulary_size
from slotfuse.models.n_transformer.field import perceptron
from slotfuse.nn.loading import Loadable
from slotfuse.torch_internals import forward_hooks


class HuggingFaceLM(Loadable):
    """Wraps a ``transformers`` causal LM. It needs no mask, as all padding reaches it last."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        if all(parameter.is_meta for parameter in model.parameters()):
            self.tie()  # accelerate's `init_empty_weights` builds a model without its ties

    @property
    def ties(self) -> dict[str, str]:  # type: ignore[override]
        """Those that the wrapped model declares, which a parent's `from_pretrained` would lose."""
        declared = getattr(self.model, "all_tied_weights_keys", {})
        return {f"model.{name}": f"model.{source}" for name, source in declared.items()}

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        output = self.model(
            input_ids=x, output_hidden_states=True, use_cache=False, return_dict=True
        )
        return output.hidden_states[-1], output.logits

    def __getstate__(self) -> dict[str, Any]:
        """Drop the hooks that collect the hidden states, which are closures and do not pickle.

        transformers installs them again at the next call.
        """
        for part in self.model.modules():
            vars(part).pop("_output_capturing_hooks_installed", None)
            hooks = forward_hooks(part)
            for key, hook in list(hooks.items()):
                if getattr(hook, "__module__", None) == "transformers.utils.output_capturing":
                    del hooks[key]
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Have transformers register the model's classes, or they return no hidden states.

        It does so in the constructor of their base class, which unpickling skips.
        """
        super().__setstate__(state)
        if modeling := sys.modules.get("transformers.modeling_utils"):
            for part in self.model.modules():
                if isinstance(part, modeling.PreTrainedModel):
                    config = copy.deepcopy(part.config)
                    config._attn_implementation = "eager"  # the saved one may not be installed
                    modeling.PreTrainedModel.__init__(object.__new__(type(part)), config)


class DummyDecoderOnlyLM(nn.Module):
    """The authors' stand-in, which sees one token at a time."""

    def __init__(self, d: int, vocab_size: int) -> None:
        super().__init__()
        self.d = d
        self.emb = nn.Embedding(vocab_size, d)
        self.ff = perceptron(d, d, d)
        self.head = nn.Linear(d, vocab_size)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.ff(self.emb(x))
        return hidden, self.head(hidden)


def hidden_and_logits(output: object) -> tuple[Tensor, Tensor]:
    """A language model's `output`, once it is known to have the right form."""
    if not isinstance(output, tuple | list) or len(output) != 2:
        raise TypeError(
            f"NTransformersModel: lm must return (hidden, logits), got {type(output).__name__}; "
            "wrap a Hugging Face model in HuggingFaceLM"
        )
    return output[0], output[1]


def vocabulary_of(lm: nn.Module, configured: int) -> int:
    """How many tokens `lm` reads.

    A transformers model can say which embedding holds them. In any other model it is the first that
    has at least the `configured` number of rows.
    """
    embedding = getattr(getattr(lm, "model", None), "get_input_embeddings", None)
    if embedding is not None:
        return vocabulary_size(embedding(), configured)
    tables = (part for part in lm.modules() if isinstance(part, nn.Embedding))
    sizes = (vocabulary_size(table, configured) for table in tables)
    return next((size for size in sizes if size >= configured), configured)
