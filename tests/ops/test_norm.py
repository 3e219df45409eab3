import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import slotfuse
from slotfuse import add_rms_norm, rms_norm
from slotfuse.nn import AddRMSNorm, RMSNorm
from slotfuse.ops.norm import seeded_add_rms_norm
from slotfuse.testing import assert_close, seeded_cotangents
from slotfuse.testing.norm import ADD_NORM, NORM, normalised

pytestmark = pytest.mark.usefixtures("nan_filled_allocations")
DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]


@given(rows=st.integers(1, 40), width=st.integers(1, 600), weighted=st.booleans())
def test_any_size_matches_the_definition(rows, width, weighted, backend, device):
    ADD_NORM.check(ADD_NORM.inputs(device, B=1, T=rows, D=width, weighted=weighted))


def test_the_widest_promised_rows(backend, device):
    NORM.check(NORM.inputs(device, torch.bfloat16, B=1, T=2, D=65_536))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_default_eps_is_pytorchs(dtype, backend, device):
    eps = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    x = (torch.randn(3, 16, device=device) * eps**0.5).to(dtype)
    assert_close(rms_norm(x), torch.nn.functional.rms_norm(x, [16]), 1e-2)


def test_eps_of_zero_gives_a_finite_weight_gradient(backend, device):
    NORM.check(NORM.inputs(device) | {"eps": 0})


def test_a_row_of_zeros_stays_zero(backend, device):
    assert not rms_norm(torch.zeros(8, device=device)).any()


def test_float16_values_whose_squares_overflow(backend, device):
    inputs = NORM.inputs(device, torch.float16)
    NORM.check(inputs | {"x": inputs["x"].sign() * 300})


def test_a_frozen_weight_still_scales_the_input_gradient(backend, device):
    inputs = NORM.inputs(device)
    x = inputs["x"].clone().requires_grad_()
    rms_norm(x, inputs["weight"], inputs["eps"]).sum().backward()
    expected = NORM.expected(inputs, lambda outputs: [torch.ones_like(outputs[0])])
    assert_close(x.grad, expected["d_x"])


@pytest.mark.parametrize("residual_dtype", DTYPES[:3], ids=str)
@pytest.mark.parametrize("x_dtype", DTYPES[:3], ids=str)
def test_the_sum_is_pytorchs_and_is_what_gets_normalised(x_dtype, residual_dtype, backend, device):
    x = torch.randn(5, 24, device=device, dtype=x_dtype, requires_grad=True)
    residual = torch.randn(5, 24, device=device, dtype=residual_dtype, requires_grad=True)
    y, total = add_rms_norm(x, residual, eps=0.1, out_dtype=torch.float32)
    torch.testing.assert_close(total, x + residual, rtol=0, atol=0)
    exact = total.detach().double().requires_grad_()
    assert_close(y, normalised(exact, None, 0.1), 1e-6)

    y[:, 0].sum().backward()
    normalised(exact, None, 0.1)[:, 0].sum().backward()
    assert_close(x.grad, exact.grad, 1e-2)
    assert_close(residual.grad, exact.grad, 1e-2)
    assert x.grad.data_ptr() != residual.grad.data_ptr()


def test_a_float32_stream_feeds_a_bfloat16_product(backend, device):
    inputs = NORM.inputs(device)
    actual = NORM.run(inputs, lambda **given: rms_norm(**given, out_dtype=torch.bfloat16))
    expected = NORM.expected(inputs)
    assert actual["output 0"].dtype == torch.bfloat16
    assert_close(actual["output 0"], expected["output 0"], 1e-2)
    assert_close(actual["d_x"], expected["d_x"])
    assert_close(actual["d_weight"], expected["d_weight"])


def test_outputs_have_the_dtype_of_x_under_autocast(backend, device):
    x, weight = torch.randn(2, 8, device=device), torch.ones(8, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        assert rms_norm(x.bfloat16(), weight).dtype == torch.bfloat16
        y, total = add_rms_norm(x.bfloat16(), x, weight)
    assert (y.dtype, total.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"weight": torch.ones(7)}, ValueError, r"weight must have shape \[D=8\], got \[7\]"),
        ({"residual": torch.ones(1, 8)}, ValueError, r"residual must have shape .* got \[1, 8\]"),
        ({"x": torch.ones(())}, ValueError, "x must have shape"),
        ({"x": torch.ones(2, 0)}, ValueError, "D must be at least 1"),
        ({"eps": -1.0}, ValueError, "eps must be at least 0, got -1.0"),
        ({"eps": float("nan")}, ValueError, "eps must be at least 0, got nan"),
        ({"eps": "small"}, TypeError, "eps must be a number"),
        ({"out_dtype": torch.int32}, TypeError, "out_dtype .* got torch.int32"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        add_rms_norm(**{"x": torch.ones(2, 8), "residual": torch.ones(2, 8)} | change)


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("shape", [6, (6,), (4, 6), (3, 4, 6)], ids=str)
def test_the_modules_stand_in_for_pytorchs(shape, affine, backend, device):
    theirs, ours, adding = (
        kind(shape, 0.1, affine, device=device) for kind in (torch.nn.RMSNorm, RMSNorm, AddRMSNorm)
    )
    for weight in theirs.parameters():
        torch.nn.init.normal_(weight)
    ours.load_state_dict(theirs.state_dict())
    adding.load_state_dict(theirs.state_dict())
    x, residual = torch.randn(2, 3, 4, 6, device=device)

    assert isinstance(ours, torch.nn.RMSNorm)
    assert_close(copy.deepcopy(ours)(x), theirs(x))
    y, total = adding(x, residual)
    assert_close(y, theirs(x + residual))
    assert_close(total, x + residual)
    if affine:
        for module in (ours, theirs):
            module(x).sin().sum().backward()
        assert_close(ours.weight.grad, theirs.weight.grad)


def test_the_module_checks_the_shape_without_a_weight():
    with pytest.raises(ValueError, match=r"must end in \[4, 6\], got \[2, 6, 4\]"):
        RMSNorm((4, 6), elementwise_affine=False)(torch.ones(2, 6, 4))


def test_the_module_takes_what_only_pytorch_can():
    ours, theirs = RMSNorm(4), torch.nn.RMSNorm(4)
    x = torch.randn(5, 4)
    nested = torch.nested.nested_tensor_from_jagged(x, torch.tensor([0, 2, 5]))
    with slotfuse.use_backend("kernel"):
        assert_close(ours(nested).values(), theirs(x))
        assert_close(torch.fx.symbolic_trace(torch.nn.Sequential(ours))(x), theirs(x))
    assert_close(torch.func.vmap(ours)(x), theirs(x))
    assert_close(torch.export.export(ours, (x,)).module()(x), theirs(x))


@pytest.mark.parametrize(
    ("dtype", "size", "width"),
    [(torch.bfloat16, 1, 384), (torch.float32, 1e30, 24), (torch.float32, 1, 16400)],
)
def test_before_a_product_the_kernel_keeps_its_output_and_not_the_sum(device, dtype, size, width):
    def op(x, residual, weight, eps):
        y, total = seeded_add_rms_norm(x, residual, weight, eps, 0.0, None, None, True)
        kept = [tensor for tensor in y.grad_fn.saved_tensors if tensor is not None]
        assert [tensor.data_ptr() for tensor in kept if tensor.shape == y.shape] == [y.data_ptr()]
        return y, total

    inputs = ADD_NORM.inputs(device, dtype, T=2, D=width, weighted=False)
    inputs["residual"] *= size
    with slotfuse.use_backend("kernel"):
        ADD_NORM.check(inputs, op, lambda outputs: [seeded_cotangents(outputs)[0], None])


def test_the_fallback_has_a_second_derivative_at_a_row_of_zeros():
    x = torch.randn(2, 4, dtype=torch.float64)
    x[0] = 0
    assert torch.autograd.gradgradcheck(lambda x: rms_norm(x, None, 0.1), x.requires_grad_())
