"""Remove the noise from two point clouds of different sizes, by gradient descent on a graph loss.

Each point is joined to its nearest neighbours. The loss shortens those edges, and holds each point
near the place where it was measured.
"""

import math

import torch

import slotfuse


def noisy_circle(size):
    angles = torch.arange(size) * (2 * math.pi / size)
    return torch.stack([angles.cos(), angles.sin()], -1) + 0.05 * torch.randn(size, 2)


def distance_from_circle(points, mask):
    return (points.norm(dim=-1) - 1)[mask].abs().mean().item()


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
sizes = [300, 200]
measured = torch.nn.utils.rnn.pad_sequence([noisy_circle(n) for n in sizes], batch_first=True)
mask = torch.arange(max(sizes)) < torch.tensor(sizes)[:, None]  # true for the real points
measured, mask = measured.to(device), mask.to(device)

graph = slotfuse.knn_graph(measured, 16, metric="euclidean", mask=mask)
points = measured.clone().requires_grad_()
optimizer = torch.optim.Adam([points], lr=5e-3)
for _ in range(50):
    edge_length = slotfuse.total_variation(graph, points)  # one mean for each cloud
    moved = (points - measured).square().sum((1, 2)) / mask.sum(1)
    (edge_length + 8 * moved).sum().backward()
    optimizer.step()
    optimizer.zero_grad()

before, after = distance_from_circle(measured, mask), distance_from_circle(points, mask)
print(f"The mean distance from the circle fell from {before:.3f} to {after:.3f}.")
assert after < 0.7 * before
