"""How a result is compared with the right value."""

from collections.abc import Mapping

import torch
from torch import Tensor

TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}
"""The relative RMS error allowed for activations of each dtype."""


def assert_close(
    actual: Tensor,
    expected: Tensor,
    tolerance: float = 1e-4,
    name: str = "result",
    *,
    scale: Tensor | None = None,
) -> float:
    """Return the RMS error relative to the RMS of `scale`, which is `expected` unless given.

    Raises AssertionError if that is over `tolerance`, or if the largest error is over three times
    `tolerance` of the largest entry of `scale`. Integers and booleans must be equal.
    """
    if actual.shape != expected.shape:
        raise AssertionError(f"{name}: shape {actual.shape}, not {expected.shape}")
    actual, expected = actual.detach().cpu(), expected.detach().cpu()
    if not expected.is_floating_point():
        assert_identical({name: actual}, {name: expected})
        return 0.0
    if expected.numel() == 0:
        return 0.0
    error = actual.double() - expected.double()
    scale = (expected if scale is None else scale.detach().cpu()).double()
    rms, rms_scale = error.square().mean().sqrt(), scale.square().mean().sqrt()
    if not rms <= tolerance * rms_scale:
        raise AssertionError(f"{name}: RMS error {rms:.3g} on a scale of {rms_scale:.3g}")
    peak, peak_scale = error.abs().max(), scale.abs().max()
    if not peak <= 3 * tolerance * peak_scale:
        raise AssertionError(f"{name}: error {peak:.3g}, peak {peak_scale:.3g}")
    return float(rms / rms_scale) if rms else 0.0


def assert_identical(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> None:
    """Raise AssertionError unless both hold equal tensors under the same names."""
    if first.keys() != second.keys():
        raise AssertionError(f"the results are {list(first)}, not {list(second)}")
    for name in first:
        if not torch.equal(first[name], second[name]):
            raise AssertionError(f"{name} differs")
