"""The settings of the Conveyer model and of its training loss."""

from dataclasses import dataclass

from slotfuse.models.sizes import check_sizes


@dataclass
class ConveyerConfig:
    """The model. The defaults are those of its author's run with 28.9M parameters.

    Attributes:
        max_seq_len: the length trained on, which bounds how many tokens `generate` attends to.
        belt_size: the slots of the belt.
        front_conveyer_slots: the slots that move on at every tick. The rest plan, and may pause.
        plan_horizon_stride: the distance in tokens between two planning slots.
        tau_min, tau_max, tau_gamma: a slot's temperature rises from the first to the second as
            this power of its distance from the front.
        spawn_noise_std, thought_noise_std: the noise on a new slot's two channels, in units of
            0.02. Neither has any if the first is 0.
        use_thought_highway: whether slots carry a thought beside their embedding.
        use_elastic_planning: without it, the whole belt is front.
        causal_belt_only: whether a slot attends only to those before it.
        grad_checkpointing: whether training recomputes the blocks of each tick.
    """

    vocab_size: int = 4096
    d_model: int = 512
    n_heads: int = 8
    n_layers: int = 8
    d_ff: int = 1408
    dropout: float = 0.0
    max_seq_len: int = 512
    rope_theta: float = 10000.0
    belt_size: int = 64
    front_conveyer_slots: int = 16
    plan_horizon_stride: int = 2
    tau_min: float = 0.5
    tau_max: float = 4.0
    tau_gamma: float = 1.5
    gate_bias_init: float = 1.0
    spawn_noise_std: float = 0.5
    thought_noise_std: float = 0.25
    use_thought_highway: bool = True
    use_elastic_planning: bool = True
    causal_belt_only: bool = False
    grad_checkpointing: bool = False


def check_config(cfg: ConveyerConfig) -> None:
    """Raise for settings that no model can have."""
    sizes = ("vocab_size", "d_model", "n_heads", "n_layers", "d_ff", "belt_size")
    check_sizes("ConveyerConfig", cfg, *sizes, "front_conveyer_slots", "max_seq_len")
    if cfg.d_model % (2 * cfg.n_heads):
        raise ValueError(
            "ConveyerConfig: d_model / n_heads must be an even integer, "
            f"got {cfg.d_model} / {cfg.n_heads}"
        )
    for name in ("tau_min", "tau_max", "rope_theta"):
        if not getattr(cfg, name) > 0:
            raise ValueError(f"ConveyerConfig: {name} must be positive, got {getattr(cfg, name)}")
    if not 0 <= cfg.dropout <= 1:
        raise ValueError(f"ConveyerConfig: dropout must be from 0 to 1, got {cfg.dropout}")


@dataclass(frozen=True)
class RolloutSettings:
    """The training loss. With r a slot's distance from the front, from 0 to 1:

    Attributes:
        ticks: how many the gradient flows through; fewer if the longest row has fewer tokens.
        shortest_prompt, longest_prompt: the range of a row's prompt length, capped at its length.
        far_weight, weight_power: a slot's cross-entropy has the weight
            ``far_weight + (1 - far_weight) (1 - r) ** weight_power``.
        entropy_weight: of the reward for entropy, which a slot earns in proportion to r.
        consistency_weight: of the divergence of the front from the tick before.
        corrupt_ticks, corrupt_slots: in training mode, the chance that a tick after the first is
            corrupted, and then that a slot outside the prompt is.
    """

    ticks: int = 16
    shortest_prompt: int = 6
    longest_prompt: int = 63
    far_weight: float = 0.05
    weight_power: float = 1.5
    entropy_weight: float = 0.001
    consistency_weight: float = 0.08
    corrupt_ticks: float = 0.35
    corrupt_slots: float = 0.2

    def __post_init__(self) -> None:
        check_sizes("RolloutSettings", self, "ticks")
        if not 0 <= self.shortest_prompt <= self.longest_prompt:
            raise ValueError(
                "RolloutSettings: shortest_prompt must be from 0 to "
                f"longest_prompt = {self.longest_prompt}, got {self.shortest_prompt}"
            )
        for name in ("far_weight", "corrupt_ticks", "corrupt_slots"):
            if not 0 <= getattr(self, name) <= 1:
                raise ValueError(
                    f"RolloutSettings: {name} must be from 0 to 1, got {getattr(self, name)}"
                )
