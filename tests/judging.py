"""How a result is compared with the right value."""

import torch

# Relative RMS error allowed for activations of each dtype.
TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def assert_close(actual, expected, tolerance=1e-4, name="result", *, scale=None):
    """The RMS error is within `tolerance` of the RMS of `scale`, and the largest error within
    three times `tolerance` of its largest entry. `scale` is `expected` unless given."""
    assert actual.shape == expected.shape, f"{name}: shape {actual.shape}, not {expected.shape}"
    actual, expected = actual.detach().cpu(), expected.detach().cpu()
    if not expected.is_floating_point():
        assert torch.equal(actual, expected), f"{name} differs"
        return
    if expected.numel() == 0:
        return
    error = actual.double() - expected.double()
    scale = (expected if scale is None else scale.detach().cpu()).double()
    rms, rms_scale = error.square().mean().sqrt(), scale.square().mean().sqrt()
    assert rms <= tolerance * rms_scale, (
        f"{name}: RMS error {rms:.3g} on a scale of {rms_scale:.3g}"
    )
    peak, peak_scale = error.abs().max(), scale.abs().max()
    assert peak <= 3 * tolerance * peak_scale, f"{name}: error {peak:.3g}, peak {peak_scale:.3g}"


def assert_identical(first, second):
    assert first.keys() == second.keys()
    for name in first:
        assert torch.equal(first[name], second[name]), name
