import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from slotfuse import rms_norm, rms_norm_rope, rope, use_backend
from slotfuse.nn import RMSNormRotary, RotaryEmbedding
from slotfuse.testing import assert_close
from slotfuse.testing.rope import NORM_ROPE, ROPE, rotated

pytestmark = pytest.mark.usefixtures("nan_filled_allocations")
both_ops = pytest.mark.parametrize("case", [ROPE, NORM_ROPE], ids=lambda case: case.name)


@given(
    length=st.integers(1, 12),
    heads=st.integers(1, 9),
    groups=st.integers(1, 9),
    half=st.integers(1, 70),
    positions=st.sampled_from([None, "shared", "per sample"]),
)
def test_any_size_matches_the_definition(length, heads, groups, half, positions, backend, device):
    sizes = {"T": length, "H": heads, "G": groups, "D": 2 * half, "positions": positions}
    NORM_ROPE.check(NORM_ROPE.inputs(device, B=2, **sizes))


@both_ops
def test_slices_of_one_packed_projection(case, backend, device):
    def through_slices(q, k, **rest):
        padding = q.new_full((*q.shape[:2], 3), torch.nan)
        parts = [q.flatten(2), padding, k.flatten(2), padding]
        q_part, _, k_part, _ = torch.cat(parts, -1).split([x.shape[-1] for x in parts], -1)
        return case.op(q_part.view_as(q), k_part.view_as(k), **rest)

    case.check(case.inputs(device), through_slices)


@both_ops
@pytest.mark.parametrize("outside", [-1, 8, 2**31 - 1, 2**32 + 1, -(2**62)])
def test_an_unchecked_position_outside_the_table_spoils_its_token_alone(
    case, outside, backend, device, monkeypatch
):
    monkeypatch.setattr("slotfuse.ops.arguments.can_read", lambda tensor: False)  # as on a GPU
    inputs = case.inputs(device, T=5)
    clean = case.run(inputs)
    inputs["positions"][1, 2] = outside
    spoilt = case.run(inputs)
    for name in ("output 0", "output 1", "d_q", "d_k"):
        assert spoilt[name][1, 2].isnan().all(), name
        spoilt[name][1, 2] = clean[name][1, 2]
        assert torch.equal(spoilt[name], clean[name]), name


def test_int32_positions_may_outnumber_the_table(backend, device):
    inputs = ROPE.inputs(device, T=6)
    positions = torch.tensor([0, 1, 2, 0, 1, 0], dtype=torch.int32, device=device)
    ROPE.check(
        inputs | {"positions": positions, "cos": inputs["cos"][:3], "sin": inputs["sin"][:3]}
    )


def test_tables_get_no_gradient(backend, device):
    q, k, cos, sin, _ = ROPE.inputs(device).values()
    sum(x.sum() for x in rope(q.requires_grad_(), k, cos.requires_grad_(), sin)).backward()
    assert q.grad is not None
    assert cos.grad is None


def test_each_output_keeps_its_own_dtype(backend, device):
    inputs = NORM_ROPE.inputs(device)
    inputs |= {"q": inputs["q"].bfloat16(), "k_weight": inputs["k_weight"].half()}
    actual = NORM_ROPE.check(inputs)
    assert (actual["output 0"].dtype, actual["output 1"].dtype) == (torch.bfloat16, torch.float32)


def test_the_fused_op_is_the_two_in_turn(backend, device):
    q, k, cos, sin, _ = ROPE.inputs(device).values()
    q, k = q * 3e-4, k * 3e-4  # small enough for the default eps to count
    fused = rms_norm_rope(q, k, None, None, cos, sin)
    for actual, expected in zip(fused, rope(rms_norm(q), rms_norm(k), cos, sin), strict=True):
        assert_close(actual, expected)


def test_float16_values_of_300_and_eps_of_zero(backend, device):
    inputs = NORM_ROPE.inputs(device, torch.float16)
    NORM_ROPE.check(inputs | {"q": inputs["q"].sign() * 300, "eps": 0.0})


@both_ops
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": (2, 5, 4, 7), "k": (2, 5, 2, 7)}, ValueError, "D must be even, got 7"),
        ({"k": (2, 4, 2, 24)}, ValueError, r"k must have shape \[B=2, T=5, G, D=24\]"),
        ({"cos": (8, 24)}, ValueError, r"cos must have shape \[P, D/2=12\], got \[8, 24\]"),
        ({"sin": (7, 12)}, ValueError, r"sin must have shape \[P=8, D/2=12\]"),
        ({"cos": (4, 12), "sin": (4, 12)}, ValueError, "each of the T=5 tokens, got 4"),
        ({"positions": (5,)}, TypeError, "positions must have dtype torch.int32 or torch.int64"),
    ],
)
def test_bad_arguments_are_named(case, change, error, message):
    wrong = {name: torch.ones(shape) for name, shape in change.items()}
    with pytest.raises(error, match=message):
        case.op(**case.inputs("cpu", positions=None) | wrong)


def test_the_kernel_states_its_largest_head(device):
    with use_backend("kernel"), pytest.raises(RuntimeError, match="head sizes up to 4096"):
        rope(**ROPE.inputs(device, D=4098))


def exactly_rotated(q, k, position, theta=10000.0):
    width = q.shape[-1]
    angles = [[position * theta ** (-i / width) for i in range(0, width, 2)]]
    angles = torch.tensor(angles, dtype=torch.float64)
    return rotated(q.cpu().double(), k.cpu().double(), angles.cos(), angles.sin(), None)


@pytest.mark.parametrize("grown", [False, True])
def test_the_module_is_exact_at_position_131071_after_a_cast(grown, backend, device):
    module = RotaryEmbedding(8, 4 if grown else 131_072).to(device).bfloat16()
    module.extend(131_072)
    q, k = torch.randn(2, 1, 1, 2, 8, device=device)
    actual = module(q, k, torch.tensor([131_071], device=device))
    assert module.cos.dtype == torch.float32
    for ours, exact in zip(actual, exactly_rotated(q, k, 131_071), strict=True):
        assert_close(ours, exact, 1e-6)


def test_the_tables_follow_double_and_survive_an_idle_move():
    module = RotaryEmbedding(8, theta=500.0).double()
    table = module.cos
    assert module.to("cpu").cos is table
    q = torch.randn(1, 1, 2, 8, dtype=torch.float64)
    actual = module(q, q, torch.tensor([2000]))[0]
    assert_close(actual, exactly_rotated(q, q, 2000, 500.0)[0], 1e-12)


@pytest.mark.parametrize("assign", [False, True])
def test_a_module_built_on_the_meta_device(assign, device):
    built = RMSNormRotary(8, 16, eps=0.1, device=device)
    torch.nn.init.normal_(built.q_weight)
    with torch.device("meta"):
        late = RMSNormRotary(8, 16, eps=0.1)
    assert late.cos.is_meta
    if not assign:
        late.to_empty(device=device)
    late.load_state_dict(built.state_dict(), assign=assign)
    q, k = torch.randn(2, 1, 5, 2, 8, device=device)
    expected = rms_norm_rope(q, k, built.q_weight, built.k_weight, built.cos, built.sin, eps=0.1)
    assert list(built.state_dict()) == ["q_weight", "k_weight"]
    assert all(map(torch.equal, late(q, k), expected))


def test_tables_grown_in_inference_mode_serve_training(backend, device):
    module = RotaryEmbedding(8, 2, device=device)
    with torch.inference_mode():
        module.extend(5)
    q = torch.randn(1, 5, 1, 8, device=device, requires_grad=True)
    module(q, q.detach())[0].square().sum().backward()
    assert_close(q.grad, 2 * q)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((7,), "head_dim must be even"), ((8, 0), "max_seq_len"), ((8, 4, 0.0), "theta")],
)
def test_the_module_refuses_bad_settings(arguments, message):
    with pytest.raises(ValueError, match=message):
        RotaryEmbedding(*arguments)


@both_ops
@given(half=st.integers(1, 40), share=st.floats(0, 1), interleaved=st.booleans())
def test_any_part_of_a_head_in_either_layout(case, half, share, interleaved, backend, device):
    layout = {"rotary_dim": 2 * max(round(share * half), 1), "interleaved": interleaved}
    case.check(case.inputs(device, T=3, D=2 * half, positions="one row", **layout))


@pytest.mark.parametrize("interleaved", [False, True])
def test_features_that_do_not_rotate_pass_through_exactly(interleaved, backend, device):
    inputs = ROPE.inputs(device, torch.bfloat16, rotary_dim=8, interleaved=interleaved)
    inputs["q"][..., 8] = torch.inf
    q, _ = rope(**inputs)
    assert torch.equal(q[..., 8:], inputs["q"][..., 8:])
    assert q[..., :8].isfinite().all()


@both_ops
@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        *(({"rotary_dim": n}, ValueError, "even int from 2 to D=24") for n in (0, 7, 26, 0.5)),
        ({"rotary_dim": 8}, ValueError, r"cos must have shape \[P, rotary_dim/2=4\]"),
        ({"interleaved": "no"}, TypeError, "interleaved must be True or False"),
        ({"positions": torch.zeros(3, 5, dtype=torch.long)}, ValueError, r"or \[1, T=5\]"),
    ],
)
def test_a_wrong_layout_is_refused(case, wrong, error, message):
    with pytest.raises(error, match=message):
        case.op(**case.inputs("cpu") | wrong)
