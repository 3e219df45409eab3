import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from cdm_samples import CHANGES, Shapes, add_bias, assert_same_loss, lora, loss_from_logits
from hypothesis import given
from hypothesis import strategies as st
from parity import assert_all_close, gradients, recorded
from small_models import small_cdm
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch.utils._pytree import tree_leaves

from slotfuse.models import cdm
from slotfuse.models.cdm import CDMConfigV2, CDMLanguageModelV2, marginal_entropy_loss
from slotfuse.nn import projections
from slotfuse.testing import assert_close


@pytest.fixture
def original(originals):
    import cdm_model_v2

    return cdm_model_v2


def test_equals_the_recording(backend, device):
    recording = recorded("cdm")
    model = CDMLanguageModelV2(CDMConfigV2(**recording["config"]))
    model.load_state_dict(recording["model_state"])
    tokens = recording["tokens"].to(device)
    logits, aux_loss = model.to(device)(tokens[:, :-1])
    assert_close(logits, recording["logits"])
    assert_close(aux_loss, recording["aux_loss"])
    loss = model(tokens[:, :-1], targets=tokens[:, 1:])
    assert_close(loss, recording["loss"])
    assert_all_close(gradients(model, loss), recording["gradients"])


@pytest.mark.parametrize(
    "sizes",
    [{}, {"n_kv_heads": 1}, {"n_kv_heads": 4, "K": 2}, {"d_model": 26}, {"entropy_reg": 0.0}],
    ids=str,
)
@pytest.mark.parametrize("alignment", [1, 64])
def test_equals_the_original(original, device, sizes, alignment, monkeypatch):
    monkeypatch.setitem(projections.COLUMN_ALIGNMENT, device.type, alignment)
    ours, theirs = (small_cdm(source, **sizes).to(device) for source in (cdm, original))
    tokens, targets = small_cdm.tokens(2, 3, 12, device=device)
    targets[1, :4] = -100
    assert_close(ours(tokens)[0], theirs(tokens)[0])
    for loss in ours(tokens, targets=targets), loss_from_logits(ours, tokens, targets):
        assert_same_loss(ours, loss, theirs, loss_from_logits(theirs, tokens, targets))
    assert ours.eval()(tokens)[1] == 0


def test_state_dict_and_initialisation_are_the_originals(original):
    ours, theirs = small_cdm(), small_cdm(original)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert_all_close(ours.state_dict(), theirs.state_dict(), 1e-7)
    assert ours.param_count() == theirs.param_count()
    assert vars(CDMConfigV2()) == vars(original.CDMConfigV2())


def test_dropout_draws_as_in_the_original(original):
    models = [small_cdm(source, dropout=0.3) for source in (cdm, original)]
    tokens, logits = small_cdm.tokens(2, 7), []
    for model in models:
        torch.manual_seed(1)
        logits.append(model(tokens)[0])
    assert_close(*logits)


def test_methods_of_the_parts_equal_the_originals(original):
    ours, theirs = (small_cdm(source).blocks[0] for source in (cdm, original))
    x, state, heads = torch.randn(2, 7, 24), torch.randn(2, 5, 24), torch.randn(2, 4, 3, 6)
    past = torch.randn(2, 2, 2, 3, 6).unbind()
    calls = [
        lambda block: block(x, return_slots=True),
        lambda block: block.cdm.compute_gates(x),
        lambda block: block.cdm.step(x[:, 0], state),
        lambda block: block.self_attn.rope(heads),
        lambda block: block.self_attn.rope.forward_at(heads, 9),
        lambda block: block.forward_step(x[:, :1], state, None, 0),
        lambda block: block.forward_step(x[:, :1], state, past, 3),
    ]
    for call in calls:
        for mine, other in zip(tree_leaves(call(ours)), tree_leaves(call(theirs)), strict=True):
            assert_close(mine, other)
    gates = torch.rand(3, 7, 5)
    assert_close(marginal_entropy_loss(gates), original.marginal_entropy_loss(gates))


@pytest.mark.parametrize(("change", "name"), CHANGES)
def test_a_change_acts_as_on_the_original(original, change, name):
    ours, theirs = (small_cdm(source, n_layers=1) for source in (cdm, original))
    tokens, targets = small_cdm.tokens(2, 2, 6)
    change(ours, name)
    change(theirs, name)
    loss = ours(tokens, targets=targets)
    assert_same_loss(ours, loss, theirs, loss_from_logits(theirs, tokens, targets))


@pytest.mark.parametrize(("change", "name"), CHANGES)
def test_a_change_acts_as_when_every_module_is_called(change, name):
    model, (tokens, targets) = small_cdm(n_layers=1), small_cdm.tokens(2, 2, 6)
    unchanged = model(tokens, targets=targets)
    change(model, name)
    loss = model(tokens, targets=targets)
    assert not torch.isclose(loss, unchanged, rtol=1e-6)
    called = set()
    with torch.nn.modules.module.register_module_forward_hook(lambda m, *_: called.add(m)):
        expected = model(tokens, targets=targets)
    assert model.get_submodule(name) in called
    assert_same_loss(model, loss, model, expected)


def test_a_subclass_with_its_own_gates_is_obeyed():
    class Closed(cdm.CompetitiveDockingMemory):
        def compute_gates(self, h):
            return 0 * super().compute_gates(h)

    block = small_cdm().blocks[0]
    block.cdm = Closed(CDMConfigV2(**small_cdm.sizes))
    assert not block(torch.randn(2, 5, 24))[1].any()


def test_a_block_runs_one_input_product_and_builds_no_slots():
    block, x = small_cdm().blocks[0], torch.randn(2, 7, 24, requires_grad=True)
    with Shapes() as fused:
        block(x)
    products = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
    widths = [shape[1] for op, shape in fused.seen if op in products and shape[0] == 14]
    assert widths == [2 * (24 + 12 + 12) + 5 + 1, 24, 2 * 20, 24]

    lora(block, "slot_xattn.v_proj")
    with Shapes() as adapted:
        block(x)[0].sum().backward()
    with Shapes() as asked:
        block(x, return_slots=True)
    built = [(2, 7, 5, 24) in [shape for _, shape in run.seen] for run in (fused, adapted, asked)]
    assert built == [False, False, True]


def products_of_weights(model):
    """For each product of two weights, how many blocks it serves."""
    with Shapes() as run:
        model(small_cdm.tokens(2, 7))
    products = torch.ops.aten.bmm.default, torch.ops.aten.mm.default
    return [
        shape[:-2].numel() for op, shape in run.seen if op in products and shape[-2:] == (24, 24)
    ]


@pytest.mark.parametrize(
    "unlike",
    [
        lambda block: block.requires_grad_(False),
        lambda block: setattr(block, "ffn", cdm.FFN(CDMConfigV2(**small_cdm.sizes | {"d_ff": 7}))),
        lambda block: add_bias(block, "self_attn.q_proj"),
        lambda block: block.compile(backend="eager"),
    ],
)
def test_blocks_are_prepared_at_once_only_if_they_are_alike(unlike):
    model, (tokens, targets) = small_cdm(), small_cdm.tokens(2, 2, 6)
    assert products_of_weights(model) == [2]
    unlike(model.blocks[1])
    assert products_of_weights(model) == [1, 1]
    loss = model(tokens, targets=targets)
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert_same_loss(model, loss, model, model(tokens, targets=targets))


def test_steps_equal_a_whole_pass(backend, device):
    block, x = small_cdm().blocks[0].to(device), torch.randn(2, 3, 24, device=device)
    out, gates, slots = block(x, return_slots=True)
    assert_close(block(x)[0], out)
    state, past = block.cdm.slot_init.expand(2, -1, -1), None
    for t in range(3):
        assert_close(state, slots[:, t])
        out_t, state, past, gates_t = block.forward_step(x[:, t : t + 1], state, past, t)
        assert_close(out_t[:, 0], out[:, t])
        assert_close(gates_t, gates[:, t])


@given(st.lists(st.integers(0, 12), min_size=1, max_size=5).filter(any), st.booleans())
def test_packed_documents_equal_separate_calls(device, lengths, build_slots):
    model = small_cdm().to(device).double()
    if build_slots:
        model.blocks[0].cdm.register_forward_hook(lambda *_: None)
    tokens, targets = small_cdm.tokens(2, 1, sum(lengths), device=device)
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
    apart = [model(document) for document in tokens.split(lengths, 1) if document.numel()]
    logits = torch.cat([logits for logits, _ in apart], 1)
    expected = F.cross_entropy(logits[0], targets[0]) + sum(aux for _, aux in apart) / len(apart)
    assert_close(model(tokens, cu_seqlens=offsets)[0], logits, 1e-9)
    loss = model(tokens, targets=targets, cu_seqlens=offsets)
    assert_same_loss(model, loss, model, expected, 1e-8)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("cast", ["autocast", "weights"])
def test_half_precision(device, dtype, cast):
    model, (tokens, targets) = small_cdm().to(device), small_cdm.tokens(2, 4, 12, device=device)
    half = copy.deepcopy(model).to(dtype if cast == "weights" else torch.float32)
    with torch.autocast(device.type, dtype, enabled=cast == "autocast"):
        assert half(tokens)[0].dtype == dtype
        assert half.blocks[0](half.embed(tokens), return_slots=True)[2].dtype == dtype
        loss = half(tokens, targets=targets)
    assert loss.dtype == torch.float32
    # Rounding errors add up over two layers and their backward passes.
    assert_same_loss(half, loss, model, model(tokens, targets=targets), 8 * torch.finfo(dtype).eps)


def test_rope_tables_survive_a_cast():
    rope = cdm.RoPE(4, 131072)
    tables = rope.cos.clone(), rope.sin.clone()
    rope.bfloat16()
    assert torch.equal(rope.cos, tables[0])
    assert torch.equal(rope.sin, tables[1])


@pytest.mark.parametrize("mode", [CheckpointImpl.REENTRANT, CheckpointImpl.NO_REENTRANT])
def test_checkpointed_blocks_drop_the_same_elements(backend, device, mode):
    model = small_cdm(dropout=0.2).to(device)
    tokens, targets = small_cdm.tokens(2, 1, 9, device=device)
    offsets, results = torch.tensor([0, 4, 9], device=device), []
    parameters = dict(model.named_parameters())
    for _ in range(2):
        torch.manual_seed(1)
        model.zero_grad()
        model(tokens, targets=targets, cu_seqlens=offsets).backward()
        results.append({name: parameter.grad for name, parameter in parameters.items()})
        model.blocks = torch.nn.ModuleList(checkpoint_wrapper(b, mode) for b in model.blocks)
    assert_all_close(*results, 1e-5)


@pytest.mark.parametrize("compiler", ["eager", pytest.param("aot_eager", marks=pytest.mark.slow)])
@pytest.mark.parametrize("packed", [False, True])
def test_compiles_whole_with_dynamic_shapes(device, packed, compiler):
    torch.compiler.reset()
    model = small_cdm(n_layers=1, max_len=64).to(device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=compiler)
    for call, (batch, length) in enumerate([(3, 7), (4, 11)]):
        shape, options = (batch, length), {}
        if packed:
            shape = (1, 20 * length)
            options["cu_seqlens"] = torch.linspace(0, shape[1], batch + 2, device=device).int()
        tokens, targets = (small_cdm.tokens(*shape, device=device) for _ in range(2))
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            loss = compiled(tokens, targets=targets, **options)
        assert_same_loss(model, loss, model, model(tokens, targets=targets, **options))


@pytest.mark.slow
def test_compiles_with_inductor_under_autocast(device):
    torch.compiler.reset()
    model = small_cdm(n_layers=1).to(device)
    tokens, targets = small_cdm.tokens(2, 4, 12, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        loss = torch.compile(model, fullgraph=True)(tokens, targets=targets)
    expected = model(tokens, targets=targets)
    assert_same_loss(model, loss, model, expected, 8 * torch.finfo(torch.bfloat16).eps)


def test_reruns_are_bit_identical(device):
    model, (tokens, targets) = small_cdm().to(device), small_cdm.tokens(2, 2, 12, device=device)
    first, second = (gradients(model, model(tokens, targets=targets)) for _ in range(2))
    assert_all_close(first, second, 0)


@pytest.mark.parametrize("route", ["assign", "to_empty", "reset_parameters"])
def test_built_on_the_meta_device(route):
    with torch.device("meta"):
        model = CDMLanguageModelV2(CDMConfigV2(**small_cdm.sizes))
    source, tokens = small_cdm(), small_cdm.tokens(2, 5)
    assert model(tokens.to("meta"))[0].shape == (2, 5, 29)
    if route != "assign":
        model.to_empty(device="cpu")
    if route == "reset_parameters":
        for parameter in model.parameters():
            parameter.data.fill_(torch.nan)
        model.reset_parameters()
        assert all(parameter.isfinite().all() for parameter in model.parameters())
        source.load_state_dict(dict(model.named_parameters()), strict=False)
    else:
        model.load_state_dict(source.state_dict(), assign=route == "assign")
    assert model.head.weight is model.embed.weight
    assert_close(model(tokens)[0], source(tokens)[0], 0)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"n_kv_heads": 3}, "n_kv_heads must divide n_heads=4, got 3"),
        ({"d_model": 20}, "head size .* got 20 // 4 = 5"),
        ({"K": 0}, "K must be an int of at least 1, got 0"),
        ({"dropout": 2}, "dropout must be in"),
    ],
)
def test_bad_config(sizes, message):
    with pytest.raises(ValueError, match=message):
        CDMConfigV2(**small_cdm.sizes | sizes)


def test_bad_input():
    model, tokens = small_cdm(), small_cdm.tokens(1, 13)
    with pytest.raises(ValueError, match="at most max_len=12 tokens, got 13"):
        model(tokens)
    with pytest.raises(ValueError, match="idx must have shape"):
        model(tokens[0])
    with pytest.raises(TypeError, match="idx must have dtype"):
        model(tokens.float())
    with pytest.raises(ValueError, match=r"targets must have shape \[B=1, T=5\]"):
        model(tokens[:, :5], targets=tokens[:, :4])
    with pytest.raises(ValueError, match="needs a batch of 1"):
        model(tokens.expand(2, -1), cu_seqlens=torch.tensor([0, 5, 13]))
    for offsets in [0, 13], [1, 5, 13], [0, 5, 12]:
        with pytest.raises(ValueError, match="cu_seqlens must rise from 0 to T"):
            model(tokens, cu_seqlens=torch.tensor(offsets))
    with pytest.raises(ValueError, match=r"positions must be in \[0, 12\)"):
        model.blocks[0].forward_step(torch.randn(1, 1, 24), torch.randn(1, 5, 24), None, 12)


@pytest.mark.gpu
@pytest.mark.parametrize("packed", [False, True])
def test_a_captured_training_step_equals_eager(packed):
    from slotfuse.cuda_graph import CapturedStep

    model = small_cdm(d_model=64, max_len=64).cuda()
    parameters = list(model.parameters())

    def step(tokens, targets, offsets=None):
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens, targets=targets, cu_seqlens=offsets)
        return loss.detach(), *torch.autograd.grad(loss, parameters)

    captured = CapturedStep(step, torch.device("cuda"), warmup=2)
    for cut in range(5, 10):
        inputs = [*small_cdm.tokens(2, 1, 60, device="cuda")]
        if packed:
            inputs.append(torch.tensor([0, cut, 60], device="cuda"))
        for actual, expected in zip(captured(*inputs), step(*inputs), strict=True):
            assert_close(actual, expected, 1e-2)
