"""The three research models, rebuilt on the fused ops under their authors' names."""

from slotfuse.models.accumulation import as_one_batch as as_one_batch
from slotfuse.models.cdm import *  # noqa: F403
from slotfuse.models.checkpoint import CheckpointError as CheckpointError
from slotfuse.models.conveyer import *  # noqa: F403
from slotfuse.models.n_transformer import *  # noqa: F403
