"""The generation loop that the language models share.

A model inherits from `Generates` and supplies a `Decoder`, whose step gives the logits of each
row's next token. The loop picks the tokens, and never makes the host wait for a step.
"""

from slotfuse.models.decoding.conversation import Cache
from slotfuse.models.decoding.decoder import Decoder
from slotfuse.models.decoding.loop import Generates, Generation, vocabulary_size
from slotfuse.models.decoding.modes import seeded
from slotfuse.models.decoding.sampling import Sampler
from slotfuse.models.decoding.text import Text, context_length
from slotfuse.models.decoding.workspace import Workspace, release

__all__ = [
    "Cache",
    "Decoder",
    "Generates",
    "Generation",
    "Sampler",
    "Text",
    "Workspace",
    "context_length",
    "release",
    "seeded",
    "vocabulary_size",
]
