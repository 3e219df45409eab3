"""What is particular to the kernels of `gated_slot_attention`: spans, their pace, and blocks."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from test_gated_slot_attention import FROM_LOGITS, with_winners

from slotfuse import use_backend
from slotfuse.sequences import Sequences
from slotfuse.testing import seeded_cotangents
from slotfuse.testing.slots import GSA
from slotfuse.triton_kernels.gsa import tiling
from slotfuse.triton_kernels.products import arithmetic

pytestmark = pytest.mark.usefixtures("nan_filled_allocations")
both_orders = pytest.mark.parametrize("before", [True, False], ids=["before", "after"])


@pytest.fixture(autouse=True)
def _kernels():
    with use_backend("kernel"):
        yield


@pytest.fixture
def _longest_spans():
    """As in a large batch, which fills the GPU without short spans."""
    with tiling.cut_for.forcing(resident_warps=0):
        yield


@pytest.mark.usefixtures("_longest_spans")
@pytest.mark.parametrize("eta", [-4, -6])
def test_the_routers_gradient_in_bfloat16_when_little_is_written(eta, device):
    inputs = with_winners(torch.randint(16, (272,)), 0, eta, before=True)
    inputs["route_logits"] *= 10
    del inputs["keys"], inputs["values"]
    FROM_LOGITS.check(GSA.cast(inputs, device, torch.bfloat16))


@pytest.mark.usefixtures("_longest_spans")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_gate_logits_with_winners_at_099_along_a_whole_span(dtype, device):
    inputs = with_winners(torch.randint(2, (272,)), 8, 5.3, before=True)
    FROM_LOGITS.check(GSA.cast(inputs, device, dtype))


@both_orders
@pytest.mark.parametrize("bits", [7.4, 7.6, 14.9, 15.1, 30])
def test_each_pace_up_to_its_limit_between_mild_spans(bits, before, device):
    """Chunks are halved from 7.5 bits a token, and again from 15."""
    inputs = GSA.inputs(device, B=1, T=70, H=1, M=3, before=before)
    inputs["log_keep"][:, 32:64, 1] = -0.693 * bits
    GSA.check(inputs)


@pytest.mark.parametrize("per_head", [False, True])
@pytest.mark.parametrize(("key_width", "value_width"), [(70, 20), (20, 70)])
def test_heads_wider_than_a_block_of_columns(key_width, value_width, per_head, device):
    sizes = {"B": 1, "T": 34, "G": 2, "M": 3, "Dk": key_width, "Dv": value_width}
    with tiling.cut_for.forcing(cols=32):
        GSA.check(GSA.inputs(device, torch.bfloat16, per_head=per_head, **sizes))


def test_winners_at_099_in_heads_wider_than_a_block(device):
    inputs = with_winners(torch.randint(2, (48,)), 8, 5.3, before=False)
    with tiling.cut_for.forcing(cols=32):
        FROM_LOGITS.check(GSA.cast(inputs, device, torch.bfloat16))


def test_inference_gives_the_values_of_training(device):
    inputs = GSA.inputs(device, torch.bfloat16)
    expected = GSA.expected(inputs)
    with torch.no_grad():
        found = {f"output {i}": output for i, output in enumerate(GSA.op(**inputs))}
    GSA.judge(inputs, expected | found, expected)


@pytest.mark.usefixtures("_longest_spans")
@pytest.mark.parametrize(("forward", "backward"), [("tf32", "ieee"), ("ieee", "tf32")])
def test_the_tf32_setting_may_change_between_the_passes(forward, backward, matmul_settings, device):
    def cotangents(outputs):
        matmul_settings.fp32_precision = backward
        return seeded_cotangents(outputs)

    inputs = GSA.inputs(device, B=1, T=130, H=1, M=3)
    matmul_settings.fp32_precision = forward
    actual = GSA.run(inputs, cotangents=cotangents)
    # TF32 has the digits of float16.
    GSA.judge(GSA.cast(inputs, device, torch.float16), actual, GSA.expected(inputs))


@given(
    batch=st.integers(0, 3000),
    length=st.integers(0, 5000),
    packed=st.integers(0, 300),
    groups=st.sampled_from([1, 4, 32, 2000]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_the_saved_states_have_room_for_every_span(batch, length, packed, groups, dtype):
    math = arithmetic(dtype, torch.float32)
    sizes = tiling.Sizes(1, groups, 16, 64, 64, 1, True, dtype, torch.float32, math)
    cut = tiling.cut_for(sizes)
    for rows in (batch, 1 + batch % 8):
        offsets = torch.empty(packed + 1) if packed else None
        whole = Sequences(1 if packed else rows, length, offsets, 1)
        spans = whole._replace(chunk=tiling.span_length(whole, sizes, cut))
        room = tiling.most_boundaries(whole.batch * length, whole.total, sizes, cut)
        assert spans.boundaries <= room
