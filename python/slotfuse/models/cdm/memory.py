"""CDM's slots: writing them and reading them."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from slotfuse.backend import can_read
from slotfuse.models.cdm.attention import GroupedHeads
from slotfuse.models.cdm.config import CDMConfigV2, CDMConfigV3
from slotfuse.nn.fusion import runs_as
from slotfuse.ops.gates import slot_gates
from slotfuse.ops.scan import gated_scan
from slotfuse.ops.slot_attention import slot_attention
from slotfuse.precision import wide_dtype
from slotfuse.torch_internals import assert_on_device, in_function_transform

INIT_STD = 0.02


class Routing(NamedTuple):
    """How one layer sent the tokens to its slots."""

    gates: Tensor  # [B, T, K], before any rates
    probabilities: Tensor | None = None  # [B, T, K], the router's, in V3 only

    def outputs(self) -> tuple[Tensor, ...]:
        """As the authors' modules return them."""
        return (self.gates,) if self.probabilities is None else (self.gates, self.probabilities)


class SlotGates(NamedTuple):
    """What `gated_slot_attention` takes, and what the auxiliary losses take."""

    write: Tensor
    log_keep: Tensor
    routing: Routing


class SlotMemory(nn.Module, ABC):
    """K slots that compete for each token. Calling it builds them, which a block avoids."""

    fused_parts: ClassVar = {"route": nn.Linear, "eta": nn.Linear, "write_proj": nn.Linear}

    def __init__(self, cfg: CDMConfigV2) -> None:
        super().__init__()
        self.K, self.d = cfg.K, cfg.d_model
        self.route = nn.Linear(self.d, self.K)
        self.eta = nn.Linear(self.d, 1)
        self.write_proj = nn.Linear(self.d, self.d, bias=False)
        self.slot_init = nn.Parameter(torch.empty(self.K, self.d))
        SlotMemory.reset_parameters(self)

    def reset_parameters(self) -> None:
        """Start with no favourite slot, and write about an eighth of each token."""
        nn.init.normal_(self.slot_init, std=INIT_STD)
        nn.init.constant_(self.route.bias, 0)
        nn.init.constant_(self.eta.bias, -2)

    @abstractmethod
    def apply_rule(self, h: Tensor) -> Routing:
        """Call the gate rule, which is the method that a subclass overrides to route otherwise."""

    @abstractmethod
    def has_own_rule(self) -> bool:
        """Whether a subclass or the instance replaces the gate rule."""

    @abstractmethod
    def gates_from_logits(self, route_logits: Tensor, eta_logits: Tensor) -> SlotGates:
        """The authors' rule, from the outputs of `route` and `eta`."""

    def rate_logits(self) -> Tensor | None:
        """``[K]``, if each slot's gate is scaled by the sigmoid of these."""
        return None

    def gates_for(self, h: Tensor) -> SlotGates:
        """The gates by whichever rule is in force."""
        if not self.has_own_rule():
            return self.gates_from_logits(self.route(h), self.eta(h))
        routing = self.apply_rule(h)
        write = self._at_rates(routing.gates.to(wide_dtype(routing.gates)))
        _check_gates(write)
        return SlotGates(write, log_keep_of(write), routing)

    def forward(self, h: Tensor, *, cu_seqlens: Tensor | None = None) -> tuple[Tensor, ...]:
        """The slots before each token, ``[B, T, K, d_model]``, followed by the `Routing`."""
        routing = self.apply_rule(h)
        write, values = self._at_rates(routing.gates), self.write_proj(h)
        slots, _ = gated_scan(write, values, initial_state=self.slot_init, cu_seqlens=cu_seqlens)
        return slots, *routing.outputs()

    def step(self, h_t: Tensor, prev_state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Write one token, ``[B, d_model]``, into the slots, ``[B, K, d_model]``.

        Returns the new slots, those that the token reads as ``[B, 1, K, d_model]``, and its gates.
        """
        h = h_t[:, None]
        gates = self.apply_rule(h).gates
        slots, state = gated_scan(
            self._at_rates(gates), self.write_proj(h), initial_state=prev_state
        )
        return state, slots, gates[:, 0]

    def _at_rates(self, gates: Tensor) -> Tensor:
        logits = self.rate_logits()
        return gates if logits is None else gates * logits.to(wide_dtype(logits)).sigmoid()


class CompetitiveDockingMemory(SlotMemory):
    """The memory of V2. Its gate rule is `compute_gates`."""

    fused_methods = ("compute_gates",)

    def compute_gates(self, h: Tensor) -> Tensor:
        """How much of each token goes to each slot: ``[..., d_model]`` to ``[..., K]``."""
        return slot_gates(self.route(h), self.eta(h))[0]

    def apply_rule(self, h: Tensor) -> Routing:
        return Routing(self.compute_gates(h))

    def has_own_rule(self) -> bool:
        return not runs_as(self, CompetitiveDockingMemory, "compute_gates")

    def gates_from_logits(self, route_logits: Tensor, eta_logits: Tensor) -> SlotGates:
        write, log_keep, gates, _ = slot_gates(route_logits, eta_logits, return_routing=True)
        return SlotGates(write, log_keep, Routing(gates))


class CompetitiveDockingMemoryV3(SlotMemory):
    """The memory of V3, where each slot learns a rate. Its rule is `compute_gates_and_route`."""

    fused_methods = ("compute_gates_and_route",)

    def __init__(self, cfg: CDMConfigV3) -> None:
        super().__init__(cfg)
        self.log_alpha = nn.Parameter(torch.full((self.K,), float(cfg.alpha_init)))

    def compute_gates_and_route(self, h: Tensor) -> tuple[Tensor, Tensor]:
        """The gates before the rates, and the router's probabilities, both ``[..., K]``."""
        _, _, gates, route = slot_gates(self.route(h), self.eta(h), return_routing=True)
        return gates, route

    def apply_rule(self, h: Tensor) -> Routing:
        return Routing(*self.compute_gates_and_route(h))

    def has_own_rule(self) -> bool:
        return not runs_as(self, CompetitiveDockingMemoryV3, "compute_gates_and_route")

    def rate_logits(self) -> Tensor:
        return self.log_alpha

    def gates_from_logits(self, route_logits: Tensor, eta_logits: Tensor) -> SlotGates:
        write, log_keep, gates, route = slot_gates(
            route_logits, eta_logits, rate_logits=self.log_alpha, return_routing=True
        )
        return SlotGates(write, log_keep, Routing(gates, route))


class SlotCrossAttention(GroupedHeads):
    """Each token's attention over its own K slots."""

    def __init__(self, cfg: CDMConfigV2) -> None:
        super().__init__(cfg)
        self.scale = self.d_head**-0.5

    def forward(self, x: Tensor, slots_all: Tensor) -> Tensor:
        """`x` is ``[B, T, d_model]`` and `slots_all` ``[B, T, K, d_model]``."""
        slots = slots_all.flatten(0, 1)  # the shape that adapters and hooks see in the original
        q, k, v = self.heads(self.q_proj(x).flatten(0, 1), self.k_proj(slots), self.v_proj(slots))
        return self.o_proj(slot_attention(q, k, v).flatten(1).unflatten(0, x.shape[:2]))


def log_keep_of(write: Tensor) -> Tensor:
    """``log(1 - write)`` for gates that may reach 1, as hard routing's do.

    The gradient of a gate is that of this logarithm divided by ``1 - write``. So a floor, which
    the gradient passes through, keeps that quotient above the rounding errors.
    """
    least = _least_kept(write.dtype)
    excess = (write.detach() - (1 - least)).clamp(0, least)
    return torch.log1p(excess - write)


def largest_gate(dtype: torch.dtype) -> float:
    """1, and the rounding error that `log_keep_of` can take."""
    return 1 + _least_kept(dtype) / 2


def _least_kept(dtype: torch.dtype) -> float:
    return 2.0**-30 if dtype == torch.float64 else 2.0**-14


def _check_gates(write: Tensor) -> None:
    """NaN passes, so that it can reach the loss, where a gradient scaler looks for it."""
    if in_function_transform():
        return
    problem = (
        "CDM: the gate rule must give gates from 0 to 1; to run a patched model with other gates, "
        "call slotfuse.unpatch on the cdm of each block"
    )
    outside = (write < 0) | (write > largest_gate(write.dtype))
    if not can_read(write):
        assert_on_device(~outside.any(), problem)
    elif outside.any():
        raise ValueError(f"{problem}. It gave {write[outside][0].item()}")
