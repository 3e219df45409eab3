from itertools import pairwise

import pytest
import torch

from slotfuse.fla import chunk_gsa, fused_recurrent_gsa
from slotfuse.testing import assert_close, randn

B, T, H, G, DK, DV, M = 2, 5, 4, 2, 3, 6, 7


def arguments(device, batch=B):
    shapes = {"q": (H, DK), "k": (G, DK), "v": (G, DV), "s": (G, M), "g": (G, M)}
    inputs = {name: randn(batch, T, *shape).to(device) for name, shape in shapes.items()}
    return inputs | {"g": inputs["g"].sigmoid().log()}


def in_fla_layout(q, k, v, s, g, keys, values):
    """keys [B, G, Dk, M] and values [B, G, M, Dv], read after each write."""
    outputs = []
    for t in range(q.shape[1]):
        keys = keys * g[:, t, :, None].exp() + k[:, t, ..., None] * s[:, t, :, None]
        values = values * g[:, t, ..., None].exp() + s[:, t, ..., None] * v[:, t, :, None]
        probs = (q[:, t].unflatten(1, (G, -1)) @ keys * DK**-0.5).softmax(-1)
        outputs.append((probs @ values).flatten(1, 2))
    return torch.stack(outputs, 1), keys, values


@pytest.mark.parametrize("v_first", [False, True])
def test_outputs_states_and_gradients(v_first, backend, device):
    inputs = {name: x.requires_grad_() for name, x in arguments(device).items()}
    state = [randn(B, G, *shape).to(device).requires_grad_() for shape in ((DK, M), (M, DV))]

    def layout(parts):
        return [x.mT if v_first else x for x in parts]

    out, final = chunk_gsa(
        **inputs, initial_state=layout(state), output_final_state=True, state_v_first=v_first
    )
    assert all(x.is_contiguous() for x in final)
    found = []
    for outputs in ((out, *layout(final)), in_fla_layout(*inputs.values(), *state)):
        loss = sum(x.sin().sum() for x in outputs)
        found.append([*outputs, *torch.autograd.grad(loss, [*inputs.values(), *state])])
    for actual, expected in zip(*found, strict=True):
        assert_close(actual, expected, 1e-9)


def test_packed_sequences_and_no_final_state(device):
    inputs = arguments(device)
    packed = {name: x.flatten(0, 1)[None] for name, x in inputs.items()}
    offsets = torch.tensor([0, T, 2 * T], device=device)
    out, final = chunk_gsa(**packed, cu_seqlens=offsets, initial_state=(None, None))
    assert final == (None, None)
    assert_close(out.view(B, T, H, DV), chunk_gsa(**inputs)[0], 1e-9)


def test_without_forget_gates_the_slots_are_softmax_means_over_time(device):
    q, k, v, s, _ = arguments(device).values()
    weights = s.softmax(1).permute(0, 2, 3, 1)  # [B, G, M, T]
    keys, values = (weights @ x.transpose(1, 2) for x in (k, v))
    probs = (q[:, -1].unflatten(1, (G, -1)) @ keys.mT * 0.5).softmax(-1)
    assert_close(chunk_gsa(q, k, v, s, scale=0.5)[0][:, -1], (probs @ values).flatten(1, 2), 1e-9)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"head_first": True}, TypeError, "unsupported options: head_first"),
        ({"chunk_size": 48}, ValueError, "chunk_size must be a power of 2, got 48"),
        ({"checkpoint_level": 3}, ValueError, "checkpoint_level must be 0, 1 or 2, got 3"),
        (
            {"initial_state": (torch.zeros(1, G, M, DK), torch.zeros(1, G, M, DV))},
            ValueError,
            r"initial_state\[0\] must have shape \[N=1, G=2, Dk=3, M=7\]",
        ),
    ],
)
def test_what_is_not_supported_is_refused(change, error, message):
    with pytest.raises(error, match=message):
        chunk_gsa(**arguments("cpu", batch=1) | change)


def test_the_recurrent_form_and_a_chunk_size_change_nothing(device):
    inputs = arguments(device) | {"output_final_state": True}
    expected = chunk_gsa(**inputs)
    torch.testing.assert_close(fused_recurrent_gsa(**inputs), expected, rtol=0, atol=0)
    torch.testing.assert_close(chunk_gsa(**inputs, chunk_size=16), expected, rtol=0, atol=0)


def test_reverse_runs_from_the_last_token(device):
    inputs = arguments(device)
    expected = chunk_gsa(**{name: x.flip(1) for name, x in inputs.items()})[0].flip(1)
    assert_close(fused_recurrent_gsa(**inputs, reverse=True)[0], expected, 1e-9)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("gated", [False, True])
def test_packed_sequences_are_independent(gated, reverse, device):
    inputs = {name: x.flatten(0, 1)[None].requires_grad_() for name, x in arguments(device).items()}
    if not gated:
        del inputs["g"]
    offsets = [0, 1, 3, 3, 10]
    state = [randn(4, G, *shape).to(device) for shape in ((DK, M), (M, DV))]
    cu_seqlens = torch.tensor(offsets, device=device)
    packed, _ = fused_recurrent_gsa(
        **inputs, initial_state=state, reverse=reverse, cu_seqlens=cu_seqlens
    )
    apart = [
        fused_recurrent_gsa(
            **{name: x[:, start:end] for name, x in inputs.items()},
            initial_state=[part[n : n + 1] for part in state],
            reverse=reverse,
        )[0]
        for n, (start, end) in enumerate(pairwise(offsets))
    ]
    found = [
        [out, *torch.autograd.grad(out.sin().sum(), list(inputs.values()))]
        for out in (packed, torch.cat(apart, 1))
    ]
    for actual, expected in zip(*found, strict=True):
        assert_close(actual, expected, 1e-9)


@pytest.mark.parametrize("op", [chunk_gsa, fused_recurrent_gsa])
@pytest.mark.parametrize("gated", [False, True])
def test_a_carried_state_against_the_reference_of_fla(op, gated, backend, device):
    naive = pytest.importorskip("fla.ops.gsa.naive").naive_recurrent_gsa
    inputs = {name: x.float().requires_grad_() for name, x in arguments(device).items()}
    if not gated:
        del inputs["g"]
    found = []
    for function in (op, naive):
        outputs, state = [], None
        for piece in (slice(0, 2), slice(2, 3), slice(3, T)):
            tokens = {name: x[:, piece] for name, x in inputs.items()}
            out, state = function(**tokens, initial_state=state, output_final_state=True)
            outputs.append(out)
        outputs = [torch.cat(outputs, 1), *state]
        loss = sum(x.sin().sum() for x in outputs)
        found.append([*outputs, *torch.autograd.grad(loss, list(inputs.values()))])
    for actual, expected in zip(*found, strict=True):
        assert_close(actual, expected, 2e-5)
