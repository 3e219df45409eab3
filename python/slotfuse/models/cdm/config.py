"""The sizes of a CDM model."""

from dataclasses import dataclass

from slotfuse.models.sizes import check_sizes


@dataclass
class CDMConfigV2:
    """The defaults are the authors' model of 37M parameters."""

    vocab_size: int = 50257
    n_layers: int = 8
    d_model: int = 384
    n_heads: int = 8
    n_kv_heads: int = 4
    d_ff: int = 1024
    K: int = 16  # slots per layer
    max_len: int = 512
    dropout: float = 0.1
    entropy_reg: float = 0.02  # weight of each layer's entropy loss

    def __post_init__(self) -> None:
        sizes = "vocab_size", "n_layers", "d_model", "n_heads", "n_kv_heads", "d_ff", "K", "max_len"
        check_sizes("CDMConfigV2", self, *sizes)
        if self.n_heads % self.n_kv_heads:
            raise ValueError(
                f"CDMConfigV2: n_kv_heads must divide n_heads={self.n_heads}, got {self.n_kv_heads}"
            )
        head_size = self.d_model // self.n_heads
        if head_size < 2 or head_size % 2:
            raise ValueError(
                "CDMConfigV2: the head size d_model // n_heads must be even and at least 2, "
                f"got {self.d_model} // {self.n_heads} = {head_size}"
            )
        if not 0 <= self.dropout <= 1:
            raise ValueError(f"CDMConfigV2: dropout must be in [0, 1], got {self.dropout}")


@dataclass
class CDMConfigV3(CDMConfigV2):
    """The authors' V4 and V5 are this model at other sizes."""

    lbl_coeff: float = 0.01  # weight of each layer's load-balancing loss
    alpha_init: float = 0.0  # the logit at which each slot's rate starts
