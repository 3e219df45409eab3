"""What the models' tests share: comparing with an original, live or from a recording."""

from pathlib import Path

import torch
from torch import nn

from slotfuse.testing import assert_close

FIXTURES = Path(__file__).parents[1] / "fixtures"


def recorded(name):
    """What tests/fixtures/record_<name>.py saved from the original."""
    return torch.load(FIXTURES / f"{name}.pt", weights_only=True)


def unsettle(model, amount=0.2):
    """Move every parameter off its initial value: ones and zeros would hide a missing term."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=amount)
    return model


def gradients(model, loss):
    """The gradient of `loss` for each parameter that it reaches, by name."""
    model.zero_grad()
    loss.backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def assert_all_close(actual, expected, tolerance=1e-4):
    """Two dicts have the same keys, and each tensor is judged on its own."""
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_close(actual[name], expected[name], tolerance, name)


class LoRA(nn.Module):
    """An adapter laid out as PEFT's are: `weight` is still the base layer's."""

    def __init__(self, base):
        super().__init__()
        self.base_layer = base
        like = {"bias": False, "device": base.weight.device, "dtype": base.weight.dtype}
        self.lora_A = nn.Linear(base.in_features, 2, **like)
        self.lora_B = nn.Linear(2, base.out_features, **like)

    @property
    def weight(self):
        return self.base_layer.weight

    def forward(self, x):
        return self.base_layer(x) + self.lora_B(self.lora_A(x))
