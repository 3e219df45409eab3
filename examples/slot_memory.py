"""A new slot memory layer, which trains without building its slots and decodes from a fixed state.

Each head has slots of its own, and each slot learns how fast it changes.
"""

import torch
from torch import nn

import slotfuse


class SlotMemoryLayer(nn.Module):
    def __init__(self, width, heads=4, slots=16):
        super().__init__()
        self.heads, self.sizes = heads, [width // heads] * 3 + [slots, 1]
        self.project = nn.Linear(width, heads * sum(self.sizes))
        self.rate_logits = nn.Parameter(torch.linspace(-3, 3, slots))
        self.out = nn.Linear(width, width)

    def forward(self, x, state=None):
        """`x` is [B, T, width]. Pass the state that comes back to go on from the last token."""
        q, k, v, route, eta = self.project(x).unflatten(-1, (self.heads, -1)).split(self.sizes, -1)
        write, log_keep = slotfuse.slot_gates(route, eta, rate_logits=self.rate_logits)
        read, state = slotfuse.gated_slot_attention(
            q, k, v, write, log_keep, read_before_write=False, initial_state=state
        )
        return self.out(read.flatten(2)), state


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layer, x = SlotMemoryLayer(64).to(device), torch.randn(2, 50, 64, device=device)
    whole, _ = layer(x)
    whole.square().mean().backward()

    with torch.no_grad():
        _, state = layer(x[:, :-1])
        last, _ = layer(x[:, -1:], state)
    torch.testing.assert_close(last, whole[:, -1:], atol=1e-4, rtol=1e-4)
    print("One step from the state equals the whole pass.")
