"""The N-Transformer's settings."""

from dataclasses import dataclass

from slotfuse.models.sizes import check_sizes


@dataclass
class PFConfig:
    """The field update. `lambda_tv`, `lambda_mw` and the metric fields have no effect."""

    J: int = 256
    k: int = 16
    K: int = 16
    alpha: float = 0.05
    noise_eps: float = 1e-3
    lambda_out: float = 1.0
    lambda_tv: float = 0.1
    lambda_mw: float = 0.05
    metric_eps: float = 1e-4
    metric_rank: int | None = None


@dataclass
class NTCfg:
    """The coupler.

    Attributes:
        d: the width of the language model's hidden states.
        r_gamma: the width of the field's summary, from which the logits get their bias.
        J: the nodes of the field.
        k: the channels of a node.
        K: the neighbours that a node chooses, from 1 to J - 1.
        alpha: the weight of the Laplacian in the field update.
        noise_eps: the standard deviation of the noise in the field update.
        kappa_thresh: the integration score from which ``broadcast`` is 1.
        nti_tau: the tokens in a segment, and the time scale of the light cone.
        nti_period: has no effect.
        offset_scale: the weight of a segment's offset to the logits.
    """

    d: int = 2048
    vocab_size: int = 50000
    r_gamma: int = 32
    J: int = 256
    k: int = 16
    K: int = 16
    alpha: float = 0.05
    noise_eps: float = 1e-3
    kappa_thresh: float = 0.6
    nti_tau: int = 64
    nti_period: int = 16
    offset_scale: float = 0.5


def check_config(cfg: NTCfg) -> None:
    """Raise for sizes that no coupler can have."""
    check_sizes("NTCfg", cfg, "d", "vocab_size", "r_gamma", "J", "k", "K", "nti_tau")
    if cfg.K >= cfg.J:
        raise ValueError(f"NTCfg: K must be from 1 to J - 1 = {cfg.J - 1}, got {cfg.K}")
