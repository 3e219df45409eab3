"""What `gated_scan` and `gated_slot_attention` promise alike."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from slotfuse import use_backend
from slotfuse.testing import as_tuple, map_tensors, results, seeded_cotangents
from slotfuse.testing.slots import GSA, SCAN

pytestmark = pytest.mark.usefixtures("nan_filled_allocations", "scans_in_chunks")
STATES = {SCAN.name: ("initial_state",), GSA.name: ("keys", "values")}
SMALL = {"B": 1, "M": 3}


@pytest.fixture(params=[SCAN, GSA], ids=lambda case: case.name)
def case(request):
    return request.param


def token_names(case):
    return [name for name in case.batched if name not in STATES[case.name]]


def stretch(case, inputs, start, end):
    return inputs | {name: inputs[name][:, start:end] for name in token_names(case)}


def in_pieces(case, lengths):
    def op(**inputs):
        outputs, start = [], 0
        for length in lengths:
            out, *state = case.op(**stretch(case, inputs, start, start + length))
            inputs |= dict(zip(STATES[case.name], state, strict=True))
            outputs.append(out)
            start += length
        return torch.cat(outputs, 1), *state

    return op


def test_pieces_with_the_state_carried_equal_the_whole(case, backend, device):
    case.check(case.inputs(device, T=7, **SMALL), in_pieces(case, [1, 1, 2, 0, 3]))


@pytest.mark.parametrize("before", [True, False])
def test_65_decode_steps_equal_one_call(before, backend, device):
    inputs = GSA.inputs(device, T=65, before=before, **SMALL)
    for stepped, whole in zip(in_pieces(GSA, [1] * 65)(**inputs), GSA.op(**inputs), strict=True):
        torch.testing.assert_close(stepped, whole)


def test_the_future_does_not_leak(case, backend, device):
    inputs, other = (case.inputs(device, T=40, **SMALL) for _ in range(2))
    changed = inputs | {
        name: torch.cat([inputs[name][:, :35], other[name][:, 35:]], 1)
        for name in token_names(case)
    }
    assert torch.equal(case.op(**inputs)[0][:, :35], case.op(**changed)[0][:, :35])

    def of_the_past(outputs):
        gradient = torch.ones_like(outputs[0])
        gradient[:, 35:] = 0
        return [gradient] + [None] * (len(outputs) - 1)

    found = case.run(inputs, cotangents=of_the_past)
    for name in token_names(case):
        assert not found[f"d_{name}"][:, 35:].any(), name


@pytest.mark.parametrize(("dtype", "state"), [(torch.int32, "each"), (torch.int64, "shared")])
def test_packed_sequences_equal_separate_calls(case, dtype, state, backend, device):
    inputs = case.inputs(device, offsets=(0, 0, 1, 65, 65, 130), state=state, M=3)
    case.check(inputs | {"cu_seqlens": inputs["cu_seqlens"].to(dtype)})


@settings(max_examples=40)
@given(lengths=st.lists(st.integers(0, 40), min_size=1, max_size=5), data=st.data())
def test_any_packing_on_the_reference(case, lengths, data, device):
    offsets = (0, *torch.tensor(lengths).cumsum(0).tolist())
    state = data.draw(st.sampled_from(["each", "shared", None]))
    with use_backend("reference"):
        case.check(case.inputs(device, torch.float64, offsets=offsets, state=state, M=3))


@settings(max_examples=6)
@given(lengths=st.lists(st.integers(0, 70), min_size=1, max_size=4), before=st.booleans())
def test_any_packing_on_the_attention_kernels(lengths, before, device):
    offsets = (0, *torch.tensor(lengths).cumsum(0).tolist())
    with use_backend("kernel"):
        GSA.check(GSA.inputs(device, torch.float64, offsets=offsets, before=before, M=3, H=1))


def test_tokens_outside_every_sequence_are_ignored_and_give_zeros(case, backend, device):
    inner = case.inputs(device, offsets=(0, 3, 9), M=3)

    def with_padding(**inputs):
        for name in token_names(case):
            nan = torch.full_like(inputs[name][:, :1], torch.nan).repeat_interleave(33, 1)
            inputs[name] = torch.cat([nan, inputs[name], nan[:, :2]], 1)
            inputs[name].register_hook(assert_zero_outside)
        out, *state = case.op(**inputs | {"cu_seqlens": inputs["cu_seqlens"] + 33})
        assert_zero_outside(out)
        return out[:, 33:42], *state

    def assert_zero_outside(tokens):
        assert not tokens[:, :33].any()
        assert not tokens[:, 42:].any()

    case.check(inner, with_padding)


@pytest.mark.parametrize("compiled", [False, True])
def test_nan_in_a_packed_sequence_stays_there(case, compiled, backend, device):
    op = torch.compile(case.op, backend="aot_eager") if compiled else case.op
    inputs = case.inputs(device, offsets=(0, 3, 7, 12), M=3)
    spoilt = map_tensors(lambda _, x: x.clone(), inputs)
    for name in token_names(case):
        spoilt[name][:, 3:7] = torch.nan
    clean, found = case.run(inputs, op), case.run(spoilt, op)
    for name in ("output 0", *(f"d_{name}" for name in token_names(case))):
        for start, end in ((0, 3), (7, 12)):
            assert torch.equal(found[name][:, start:end], clean[name][:, start:end]), name


@pytest.mark.parametrize("offsets", [(0, 50, 20, 40), (-9, 5, 99, 1000)])
def test_wrong_offsets_that_the_host_cannot_see_stay_in_bounds(case, offsets, device, monkeypatch):
    monkeypatch.setattr("slotfuse.ops.scan_arguments.holds_data", lambda _: False)
    inputs = case.inputs(device, offsets=(0, 5, 10, 40), M=3)
    if device.type == "cpu":  # overlapping sequences do race; only their addresses matter here
        monkeypatch.setattr("interpreter.Launch.check_for_races", lambda _: None)
    with use_backend("kernel"):
        found = case.run(inputs | {"cu_seqlens": torch.tensor(offsets, device=device)})
    assert found["output 0"].shape[1] == 40


def test_packed_sequences_compile_once_for_any_offsets(case, backend, device):
    torch.compiler.reset()
    compiled = torch.compile(case.op, fullgraph=True, backend="aot_eager")
    case.check(case.inputs(device, offsets=(0, 3, 3, 37), M=3), compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        case.check(case.inputs(device, offsets=(0, 20, 36, 37), M=3), compiled)


def test_a_new_length_compiles_nothing(case, backend, device):
    torch.compiler.reset()
    compiled = torch.compile(case.op, fullgraph=True, dynamic=True, backend="aot_eager")
    case.check(case.inputs(device, T=41, **SMALL), compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        case.check(case.inputs(device, T=64, **SMALL), compiled)


@pytest.mark.slow
def test_an_export_takes_any_length(case, backend, device):
    class Module(torch.nn.Module):
        def forward(self, inputs):
            return case.op(**inputs)

    inputs, length = case.inputs(device, T=20, **SMALL), {1: torch.export.Dim.DYNAMIC}
    shapes = {name: length if name in token_names(case) else None for name in inputs}
    exported = torch.export.export(Module(), (inputs,), dynamic_shapes=(shapes,)).module()
    for tokens in (5, 32, 50):
        case.check(case.inputs(device, T=tokens, **SMALL), lambda **inputs: exported(inputs))


def test_a_long_scan_takes_the_chunked_path(device):
    with use_backend("kernel"):
        SCAN.check(SCAN.inputs(device, T=261, D=2, **SMALL))


def test_gates_of_exactly_zero_and_one(backend, device):
    inputs = SCAN.inputs(device, T=40, **SMALL)
    inputs["gates"] = (inputs["gates"] * 3).round().clamp(max=2) / 2
    assert inputs["gates"].unique().tolist() == [0, 0.5, 1]
    SCAN.check(inputs)


def closed(inputs, factor):
    return map_tensors(
        lambda k, x: factor * x if k in ("gates", "write", "log_keep") else x, inputs
    )


def test_closed_gates_keep_the_state_for_4096_tokens(case, device):
    inputs = closed(case.inputs(device, T=4096, **SMALL), 0.0)
    for name, final in zip(STATES[case.name], case.op(**inputs)[1:], strict=True):
        assert torch.equal(final, inputs[name])


def test_tiny_gates_still_write_bfloat16_values(case, backend, device):
    case.check(closed(case.inputs(device, torch.bfloat16, T=40, state=None, **SMALL), 3e-4))


def test_float16_values_of_300(case, backend, device):
    inputs = case.inputs(device, torch.float16, T=40, **SMALL)
    name = "values" if case is SCAN else "v"
    case.check(inputs | {name: 300 * inputs[name].sign()})


@pytest.mark.parametrize(
    ("sizes", "offsets", "error", "message"),
    [
        ({"B": 2}, torch.tensor([0, 4]), ValueError, "needs a batch of 1, got B = 2"),
        ({}, torch.tensor([0]), ValueError, "at least 2 offsets, got 1"),
        ({}, torch.tensor([[0, 4]]), ValueError, r"cu_seqlens must have shape \[N\+1\]"),
        ({}, torch.tensor([0.0, 4.0]), TypeError, "cu_seqlens must have dtype torch.int32"),
        ({}, [0, 4], TypeError, "cu_seqlens must be a tensor, got list"),
        ({}, torch.tensor([0, 3, 2]), ValueError, "ascending offsets within 0..T = 4"),
        ({}, torch.tensor([0, 5]), ValueError, "ascending offsets within 0..T = 4"),
        ({}, torch.tensor([0, 1, 4]), ValueError, r"initial_state.* must have shape .*N=2"),
    ],
)
def test_bad_offsets_are_refused(case, sizes, offsets, error, message):
    with pytest.raises(error, match=message):
        case.op(**case.inputs("cpu", **{"B": 1, "T": 4} | sizes), cu_seqlens=offsets)


def test_a_group_must_be_a_process_group(case):
    with pytest.raises(TypeError, match="group must be a ProcessGroup, got int"):
        case.op(**case.inputs("cpu"), group=2)


@pytest.mark.gpu
def test_65537_tokens(case):
    inputs = case.inputs("cuda", T=65_537, **SMALL)
    with use_backend("reference"):
        expected = map_tensors(lambda _, x: x.cpu(), case.run(inputs))
    with use_backend("kernel"):
        case.judge(inputs, case.run(inputs), expected)


@pytest.mark.gpu
def test_a_captured_graph_follows_its_offsets(case):
    inputs = case.inputs("cuda", offsets=(0, 10, 200, 300))
    cotangents = seeded_cotangents(case.op(**inputs))

    def step():
        leaves = case.leaves(inputs)
        return results(leaves, as_tuple(case.op(**leaves)), cotangents)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    inputs["cu_seqlens"].copy_(torch.tensor([0, 150, 150, 300]))
    graph.replay()
    case.judge(inputs, replayed, case.expected(inputs))
