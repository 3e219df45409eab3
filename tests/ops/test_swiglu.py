"""The corners of `swiglu` and `packed_swiglu` that the pitfall suite does not reach."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.flop_counter import FlopCounterMode

from slotfuse import packed_swiglu, swiglu
from slotfuse.nn.feed_forward import GatedFeedForward
from slotfuse.nn.projections import fuse
from slotfuse.ops.swiglu import packed_swiglu_backward
from slotfuse.reference import swiglu as reference
from slotfuse.testing import TOLERANCE, assert_close, case_named

SWIGLU, PACKED = case_named("swiglu"), case_named("packed_swiglu")
pytestmark = pytest.mark.usefixtures("nan_filled_allocations")


@pytest.mark.parametrize("size", [20.0, 100.0, 1e4, 1e30])
def test_a_saturated_gate_passes_all_or_nothing(size, backend, device):
    gate = torch.tensor([size, -size], device=device, requires_grad=True)
    up = torch.full_like(gate, 3, requires_grad=True)
    out = swiglu(gate, up)
    found = out, *torch.autograd.grad(out.sum(), [gate, up])
    for actual, if_open in zip(found, [3 * size, 3, size], strict=True):
        assert actual.tolist() == pytest.approx([if_open, 0], rel=1e-6, abs=1e-6)


@pytest.mark.parametrize("narrow", ["gate", "up"])
def test_two_dtypes_give_the_wider(narrow, backend, device):
    inputs = SWIGLU.inputs(device)
    inputs[narrow] = inputs[narrow].bfloat16()
    assert SWIGLU.check(inputs)["output 0"].dtype == torch.float32


@given(width=st.integers(1, 200), padding=st.integers(0, 70))
def test_padding_is_not_read_and_gets_no_gradient(width, padding, backend, device):
    inputs = PACKED.inputs(device, T=2, D=width, padding=padding)
    inputs["product"][..., 2 * width :] = torch.nan
    assert not PACKED.check(inputs)["d_product"][..., 2 * width :].any()


def test_the_default_width_is_half(backend, device):
    product = torch.randn(3, 10, device=device)
    assert torch.equal(packed_swiglu(product), swiglu(*product.chunk(2, -1)))


@pytest.mark.parametrize("kernel", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_backward_remakes_the_result(kernel, dtype, device):
    inputs = PACKED.inputs(device, dtype)
    d_out = torch.randn(2, 5, 24).to(device, dtype)
    expected = PACKED.expected(inputs, lambda _: [d_out.cpu().double()])
    with torch.no_grad():
        d_product, out = packed_swiglu_backward(*inputs.values(), d_out, kernel=kernel)
    assert_close(d_product, expected["d_product"], TOLERANCE[dtype])
    assert_close(out, expected["output 0"], TOLERANCE[dtype])


@pytest.fixture
def layers(device):
    sizes = (4, 6), (4, 6), (6, 4)
    return nn.ModuleList(nn.Linear(*size, bias=False) for size in sizes).to(device, torch.float64)


def feed_forward(layers, x):
    return GatedFeedForward(fuse(*layers[:2]), fuse(layers[2]))(x)


def test_the_feed_forward_layer_has_every_derivative(layers, backend, device):
    x = torch.randn(2, 4, dtype=torch.float64, device=device, requires_grad=True)
    assert_close(feed_forward(layers, x), layers[2](F.silu(layers[0](x)) * layers[1](x)))
    options = {"inputs": [x], "fast_mode": True}
    assert torch.autograd.gradcheck(
        lambda x: feed_forward(layers, x), check_batched_grad=True, **options
    )
    assert torch.autograd.gradgradcheck(lambda x: feed_forward(layers, x), **options)


def test_frozen_layers_take_no_product_for_their_weights(layers, backend, device):
    x = torch.randn(2, 4, dtype=torch.float64, device=device, requires_grad=True)
    with FlopCounterMode(display=False) as forward:
        out = feed_forward(layers.requires_grad_(False), x)
    with FlopCounterMode(display=False) as backward:
        out.sum().backward()
    assert backward.get_total_flops() == forward.get_total_flops() > 0


@pytest.mark.parametrize(
    ("columns", "width", "error", "message"),
    [
        (7, None, ValueError, "even number of columns, got 7"),
        (7, 4, ValueError, "width must be from 1 to 3, got 4"),
        (8, 0, ValueError, "width must be from 1 to 4, got 0"),
        (8, 4.0, TypeError, "width must be an int, got float"),
    ],
)
def test_a_width_that_does_not_fit_is_refused(columns, width, error, message):
    with pytest.raises(error, match=message):
        packed_swiglu(torch.zeros(2, columns), width)


def test_shapes_are_not_broadcast():
    with pytest.raises(ValueError, match=r"up must have shape .*D=4.*got \[2, 1\]"):
        swiglu(torch.zeros(2, 4), torch.zeros(2, 1))


def test_a_large_input_keeps_no_activation_on_the_fallback_and_gives_the_same_bits(monkeypatch):
    def run():
        with saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
            out = swiglu(gate, up)
        return out, *torch.autograd.grad(out, (gate, up), torch.ones_like(out))

    (gate, up), kept = (torch.randn(3, 5, requires_grad=True) for _ in range(2)), []
    small = run()
    monkeypatch.setattr(reference, "_LARGE", 15)
    kept.clear()
    assert all(map(torch.equal, run(), small))
    assert [x.data_ptr() for x in kept] == [gate.data_ptr(), up.data_ptr()]
    wide = [x.detach().double().requires_grad_() for x in (gate, up)]
    assert torch.autograd.gradgradcheck(swiglu, wide)
