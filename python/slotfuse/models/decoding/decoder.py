"""What a model supplies to the generation loop."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any

from torch import Tensor

from slotfuse.models.decoding.workspace import Workspace


class Decoder(ABC):
    """Computes the logits for one call's `Text`.

    Attributes:
        variant: Any option of the call that changes what a captured step does.
        draws_globally: Whether its own code uses PyTorch's global random numbers. Drawing from
            ``workspace.generator`` instead keeps a seed's result apart from other threads'.
    """

    variant: Hashable = None
    draws_globally = False

    @abstractmethod
    def start(self, workspace: Workspace, saved: Any) -> None:
        """Get ready for the first step. `saved` is what `save` gave in an earlier turn, or None."""

    @abstractmethod
    def step(self) -> Tensor:
        """``[B, V]``, the logits of the token after the text's newest."""

    def save(self) -> Any:
        """What the next turn need not compute again, sharing no memory with the workspace."""
        return None
