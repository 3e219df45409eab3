"""The functions over weights in slotfuse.nn, against the PyTorch code that they stand for."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from slotfuse import linear_cross_entropy, rms_norm_rope, rope
from slotfuse.nn import RMSNormRotary, RotaryEmbedding, documents, projections
from slotfuse.nn.attention import attend
from slotfuse.nn.cache import KVCache
from slotfuse.nn.documents import attend_documents
from slotfuse.nn.feed_forward import GatedFeedForward
from slotfuse.nn.fusion import is_plain
from slotfuse.nn.loss import head_cross_entropy
from slotfuse.nn.projections import fuse
from slotfuse.testing import TOLERANCE, assert_close


@pytest.fixture(autouse=True)
def _padded_as_on_a_gpu(monkeypatch):
    monkeypatch.setitem(projections.COLUMN_ALIGNMENT, "cpu", 64)


def assert_same_function(actual, expected, inputs, tolerance=1e-4):
    assert_close(actual, expected, tolerance)
    direction = torch.randn_like(actual)
    pairs = (torch.autograd.grad(y, inputs, direction.to(y.dtype)) for y in (actual, expected))
    for index, (mine, other) in enumerate(zip(*pairs, strict=True)):
        assert_close(mine, other, tolerance, f"gradient {index}")


def saved_tensors(function):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        function()
    return saved


def attention_by_definition(q, k, v, visible):
    k, v = (x.double().repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bthd,bshd->bhts", q.double(), k) / q.shape[-1] ** 0.5
    return torch.einsum("bhts,bshd->bthd", scores.masked_fill(~visible, -torch.inf).softmax(-1), v)


@pytest.mark.parametrize(
    "register",
    [
        nn.Module.register_forward_hook,
        nn.Module.register_forward_pre_hook,
        nn.Module.register_full_backward_hook,
        nn.Module.register_full_backward_pre_hook,
        lambda _, hook: nn.modules.module.register_module_forward_hook(hook),
        lambda _, hook: nn.modules.module.register_module_forward_pre_hook(hook),
        lambda _, hook: nn.modules.module.register_module_full_backward_pre_hook(hook),
    ],
)
def test_any_hook_is_called(register):
    layer, calls = nn.Linear(3, 2), []
    with register(layer, lambda *_: calls.append(None)):
        fuse(layer)(torch.randn(3, requires_grad=True))[0].sum().backward()
    assert len(calls) == 1
    assert is_plain(layer)


def test_a_weight_of_a_tensor_subclass_is_not_plain():
    class Sharded(torch.Tensor):
        pass

    layer = nn.Linear(3, 2)
    layer.weight = nn.Parameter(layer.weight.data.as_subclass(Sharded))
    assert not is_plain(layer)


@given(st.lists(st.tuples(st.integers(1, 70), st.booleans()), min_size=1, max_size=4))
def test_fused_layers_equal_the_layers(shapes):
    layers = nn.ModuleList(nn.Linear(5, width, bias=bias) for width, bias in shapes)
    x, fused = torch.randn(2, 3, 5, requires_grad=True), fuse(*layers)
    assert fused.weight.shape[0] % 64 == 0
    expected = torch.cat([layer(x) for layer in layers], -1)
    assert [y.shape[-1] for y in fused(x)] == [width for width, _ in shapes]
    assert_same_function(torch.cat(fused(x), -1), expected, [x, *layers.parameters()])


def test_feed_forward_keeps_only_gate_and_up():
    layers = nn.ModuleList(nn.Linear(*sizes, bias=False) for sizes in [(5, 9), (5, 9), (9, 5)])
    (gate, up, down), x = layers, torch.randn(7, 5, requires_grad=True)
    feed_forward = GatedFeedForward(fuse(gate, up), fuse(down))
    shapes = [saved.shape for saved in saved_tensors(lambda: feed_forward(x)) if len(saved) == 7]
    assert shapes == [(7, 5), (7, 64)]  # x, and the padded product
    assert_same_function(feed_forward(x), down(F.silu(gate(x)) * up(x)), [x, *layers.parameters()])


@pytest.mark.parametrize(("tokens", "vocab"), [(6, 11), (7, 9000), (2, 9000)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_loss_equals_cross_entropy(device, tokens, vocab, dtype):
    head = nn.Linear(8, vocab, bias=False).to(device)
    hidden = torch.randn(1, tokens, 8, device=device, requires_grad=True)
    targets = torch.randint(vocab, (1, tokens), device=device)
    targets[0, :2] = torch.tensor([-100, vocab - 1])
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        loss = head_cross_entropy(hidden, head, targets)
    expected = F.cross_entropy(head(hidden)[0].double(), targets[0])
    assert_same_function(loss, expected, [hidden, head.weight], TOLERANCE[dtype])


def test_loss_keeps_no_logits():
    head, hidden = nn.Linear(4, 100, bias=False), torch.randn(50, 4, requires_grad=True)
    saved = saved_tensors(lambda: head_cross_entropy(hidden, head, torch.randint(100, (50,))))
    assert max(x.numel() for x in saved) == head.weight.numel()


@pytest.mark.slow
def test_the_float16_loss_compiles():
    head, hidden, targets = nn.Linear(4, 9), torch.randn(6, 4, requires_grad=True), torch.arange(6)
    compiled = torch.compile(head_cross_entropy, fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu", torch.float16):
        loss = compiled(hidden, head, targets)
    expected, inputs = F.cross_entropy(head(hidden), targets), [hidden, *head.parameters()]
    assert_same_function(loss, expected, inputs, TOLERANCE[torch.float16])


def test_loss_compiles_for_any_number_of_tokens():
    head = nn.Linear(4, 9000, bias=False)
    compiled = torch.compile(head_cross_entropy, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in (30, "default"), (41, "fail_on_recompile"):
        hidden, targets = torch.randn(tokens, 4, requires_grad=True), torch.randint(9000, (tokens,))
        with torch.compiler.set_stance(stance):
            loss = compiled(hidden, head, targets)
        assert_same_function(loss, F.cross_entropy(head(hidden), targets), [hidden, head.weight])


@pytest.mark.parametrize("bias", [False, True])
def test_loss_without_targets_is_zero(bias):
    head, hidden = nn.Linear(4, 10, bias=bias), torch.randn(3, 4, requires_grad=True)
    loss = head_cross_entropy(hidden, head, torch.full((3,), -100))
    assert not any(x.any() for x in (loss, *torch.autograd.grad(loss, [hidden, head.weight])))


def test_loss_refuses_a_padded_column():
    head, hidden = nn.Linear(4, 10, bias=False), torch.randn(1, 4, requires_grad=True)
    with pytest.raises(ValueError, match="must be from 0 to 9, got 10"):
        head_cross_entropy(hidden, head, torch.tensor([10]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("lengths", [[3], [0, 1, 7, 0, 7, 2], [7, 7], [1] * 9], ids=str)
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_documents_attend_to_themselves(device, dtype, lengths, as_on_a_gpu, monkeypatch):
    if as_on_a_gpu:
        monkeypatch.setattr(documents, "can_read", lambda _: False)
    total = sum(lengths)
    q, k, v = (torch.randn(1, total, n, 8).to(device, dtype).requires_grad_() for n in (4, 2, 2))
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], device=device)
    out = attend_documents(q, k, v, offsets, longest=7)
    visible = torch.block_diag(*(torch.ones(n, n).tril() for n in lengths)).bool().to(device)
    inputs = [v] if max(lengths) == 1 else [q, k, v]  # a lone key leaves q and k no gradient
    assert_same_function(out, attention_by_definition(q, k, v, visible), inputs, TOLERANCE[dtype])


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_a_cached_token_attends_to_its_own_row(device, groups):
    q, k, v = (torch.randn(2, 5, n, 8, device=device) for n in (4, groups, groups))
    expected = attention_by_definition(q, k, v, torch.ones(5, 5, device=device).tril().bool())
    assert_close(attend(q, k, v, causal=True), expected)
    cache = KVCache(*k.new_zeros(2, 2, 5, *k.shape[2:]))
    places = torch.tensor([[4], [2]], device=device)
    cache.write(k[:, :4], v[:, :4], torch.arange(4, device=device))
    newest = torch.arange(2, device=device)[:, None], places
    keys, values = cache.write(k[newest], v[newest], places)
    assert_close(attend(q[newest], keys, values, mask=cache.mask(places)), expected[newest])


def test_the_output_of_a_padded_head_can_be_edited_in_place():
    (logits,) = fuse(nn.Linear(4, 7))(torch.randn(3, 4))
    logits[:, 0] = -1e4
    assert logits.stride(0) == 64
    assert (logits[:, 0] == -1e4).all()


def test_the_loss_sums_many_float16_tokens_without_overflow():
    head, hidden, targets = (
        nn.Linear(2, 3, bias=False),
        torch.full((2**16, 2), 4.0),
        torch.zeros(2**16).long(),
    )
    (expected,) = torch.autograd.grad(F.cross_entropy(head(hidden), targets), head.weight)
    with torch.autocast("cpu", torch.float16):
        loss = head_cross_entropy(hidden, head, targets)
    assert_close(torch.autograd.grad(loss, head.weight)[0], expected, TOLERANCE[torch.float16])


@given(st.booleans(), st.sampled_from(["mean", "sum"]), st.sampled_from([-100, 3]))
def test_linear_cross_entropy_equals_pytorchs(bias, reduction, ignore_index):
    head, hidden = nn.Linear(4, 11, bias=bias), torch.randn(2, 5, 4, requires_grad=True)
    targets = torch.randint(11, (2, 5)).index_fill(1, torch.tensor(1), ignore_index)
    options = {"ignore_index": ignore_index, "reduction": reduction}
    # An ignored token's hidden state may hold anything.
    spoiled = hidden.index_fill(1, torch.tensor(1), torch.nan)
    loss = linear_cross_entropy(spoiled, head.weight, targets, bias=head.bias, **options)
    expected = F.cross_entropy(head(hidden).flatten(0, 1), targets.flatten(), **options)
    assert_same_function(loss, expected, [hidden, *head.parameters()])


def test_linear_cross_entropy_refuses_bad_arguments():
    hidden, weight, targets = torch.randn(3, 4), torch.randn(5, 4), torch.zeros(3).long()
    with pytest.raises(ValueError, match="reduction must be 'mean' or 'sum', got 'none'"):
        linear_cross_entropy(hidden, weight, targets, reduction="none")
    with pytest.raises(ValueError, match=r"weight must have shape \[V, D=4\]"):
        linear_cross_entropy(hidden, weight.T, targets)


def test_float16_gradients_are_scaled_before_they_are_rounded():
    head, hidden = nn.Linear(8, 512, bias=False), 0.1 * torch.randn(64, 8)
    hidden[:, 0], targets = 1, torch.randint(256, (64,))
    head.weight.data[256:, 0] = -12  # rare tokens, each with a probability near 2e-8
    (expected,) = torch.autograd.grad(F.cross_entropy(head(hidden), targets), head.weight)
    scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD(head.parameters())
    with torch.autocast("cpu", torch.float16):
        loss = head_cross_entropy(hidden, head, targets)
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    for rows in slice(256), slice(256, None):
        assert_close(head.weight.grad[rows], expected[rows], TOLERANCE[torch.float16])


def test_packed_attention_costs_by_document_length(monkeypatch):
    q, offsets, scores = torch.randn(1, 256, 2, 8), torch.tensor([0, 8, 16, 16, 256]), []

    def counting(q, k, v, **options):
        scores.append(q.shape[0] * q.shape[1] * k.shape[1])
        return attend(q, k, v, **options)

    monkeypatch.setattr(documents, "attend", counting)
    attend_documents(q, q, q, offsets, longest=4096)
    assert scores == [8**2, 8**2, 240**2]


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"mask": torch.ones(3, 3).bool()}])
def test_attention_leaves_cudnn_out(monkeypatch, options):
    flags, seen, q = torch.backends.cuda, [], torch.randn(1, 3, 2, 8)

    def spy(q, *_, **__):
        seen.append((flags.cudnn_sdp_enabled(), flags.flash_sdp_enabled()))
        return q

    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    attend(q, q, q, **options)
    for chosen in SDPBackend.MATH, SDPBackend.CUDNN_ATTENTION:
        with sdpa_kernel(chosen):
            attend(q, q, q, **options)
    assert seen == [(False, True), (False, False), (True, False)]
    assert flags.cudnn_sdp_enabled()


@pytest.mark.parametrize("kind", [RotaryEmbedding, RMSNormRotary])
@pytest.mark.parametrize("positions", [None, [9, 0, 500], [[7, 8, 9], [500, 2, 1]]], ids=str)
def test_rotary_modules_work_past_their_tables(backend, device, kind, positions):
    q, k = torch.randn(2, 2, 3, 2, 8, device=device)
    at = None if positions is None else torch.tensor(positions, device=device)
    long = kind(8, 512, device=device)
    if kind is RMSNormRotary:
        expected = rms_norm_rope(q, k, None, None, long.cos, long.sin, positions=at)
    else:
        expected = rope(q, k, long.cos, long.sin, positions=at)
    for mine, other in zip(kind(8, 2, device=device)(q, k, at), expected, strict=True):
        assert_close(mine, other, 1e-6)
