"""The ops that square their input are right for every finite input, however large or small."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from slotfuse import rms_norm, use_backend
from slotfuse.testing import TOLERANCE, assert_close, case_named

ROWS = {"rms_norm": ["x"], "add_rms_norm": ["x", "residual"], "rms_norm_rope": ["q", "k"]}
# Exponents of two, from near the least normal number to near the greatest. Each token gets one.
EXPONENTS = {
    torch.float32: [-120, -80, -64, -42, -38, -20, 0, 20, 38, 42, 50, 64, 90, 124],
    torch.float64: [-1015, -600, -512, -322, -318, -200, 0, 200, 318, 322, 400, 512, 700, 1020],
}
EXPONENTS[torch.bfloat16] = EXPONENTS[torch.float32]


def check_at_every_size(name, dtype, device, exponents, **sizes):
    """Without eps a norm ignores a row's size, so the same row near 1 says what is right."""
    case = case_named(name)
    inputs = case.inputs(device, dtype, T=len(exponents), **sizes) | {"eps": 0.0}
    factors = torch.tensor([2.0**each for each in exponents], dtype=dtype, device=device)

    def resized(x):
        return (x.transpose(1, -1) * factors).transpose(1, -1)

    def norms_only(outputs):
        return outputs[:1] if name == "add_rms_norm" else outputs

    def on_resized_rows(**given):
        return norms_only(case.op(**given | {row: resized(given[row]) for row in ROWS[name]}))

    actual = case.run(inputs, on_resized_rows)
    exact = {key: x.double() if key in ROWS[name] else x for key, x in inputs.items()}
    expected = case.run(exact, lambda **given: norms_only(case.definition(**given)))
    for result in expected:
        assert_close(actual[result], expected[result], TOLERANCE[dtype], result)


@pytest.mark.parametrize("dtype", EXPONENTS, ids=str)
@pytest.mark.parametrize("name", ROWS)
def test_rows_of_every_size_side_by_side(name, dtype, backend, device):
    check_at_every_size(name, dtype, device, EXPONENTS[dtype])


@pytest.mark.parametrize("exponent", EXPONENTS[torch.float32])
def test_rows_of_one_size_on_the_reference(exponent, device):
    with use_backend("reference"):
        check_at_every_size("rms_norm", torch.float32, device, [exponent])


def test_rows_too_wide_for_a_tile(backend, device):
    check_at_every_size("add_rms_norm", torch.float32, device, [-100, 0, 100], B=1, D=16_400)


@pytest.mark.parametrize(
    ("size", "eps"), [(1e-30, 1e-6), (1e-16, 1e-32), (1e-25, 1e-36), (1e15, 1e30), (1e30, 1e-6)]
)
def test_eps_keeps_its_meaning(size, eps, backend, device):
    case = case_named("rms_norm")
    inputs = case.inputs(device)
    case.check(inputs | {"x": inputs["x"] * size, "eps": eps})


@pytest.mark.parametrize("size", [torch.finfo().max, 2.0**-149])
def test_the_ends_of_float32(size, backend, device):
    signs = torch.tensor([1.0, -1, -1, 1], device=device)
    assert_close(rms_norm(signs * size, eps=0), signs)


def test_a_checkpoint_whose_forward_alone_is_counted():
    x = torch.randn(3, 8, requires_grad=True)
    with FlopCounterMode(display=False):
        y = checkpoint(rms_norm, x, use_reentrant=False)
    assert_close(torch.autograd.grad(y.sum(), x)[0], torch.autograd.grad(rms_norm(x).sum(), x)[0])


def test_the_compiled_reference(device):
    x = torch.randn(3, 8, device=device)
    with use_backend("reference"):
        compiled = torch.compile(rms_norm, fullgraph=True, dynamic=True, backend="aot_eager")
        assert_close(compiled(x * 1e30, eps=1e-9), rms_norm(x, eps=0))
