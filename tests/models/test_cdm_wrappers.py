"""What works on the original CDM under a wrapper works on ours, and as fast once it is gone."""

import copy
from functools import partial

import accelerate
import pytest
import torch
from cdm_samples import Shapes, assert_same_loss, loss_from_logits
from parity import assert_all_close, gradients, unsettle
from small_models import small_cdm
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from with_pytorch import data_parallel_replica, fully_sharded, world_of_one

from slotfuse.models.decoding import release
from slotfuse.nn import projections
from slotfuse.nn.fusion import can_capture
from slotfuse.testing import assert_close


def operators(run):
    with Shapes() as shapes:
        run()
    return shapes.seen


@pytest.mark.parametrize("keep_fp32_wrapper", [False, True])
def test_generation_is_cached_again_after_unwrap_model(keep_fp32_wrapper):
    model, tokens = small_cdm(), small_cdm.tokens(2, 4)
    generate = partial(model.generate, tokens, 6, temperature=0)
    with torch.autocast("cpu", torch.bfloat16, keep_fp32_wrapper):
        before = operators(generate)
    release(model)
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    try:
        accelerator.backward(accelerator.prepare(model.train())(tokens, targets=tokens))
        assert accelerator.unwrap_model(model, keep_fp32_wrapper) is model
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert "forward" in vars(model)
    assert operators(generate) == before
    assert can_capture(model)


def test_blocks_are_fused_again_after_offloading():
    model, tokens = small_cdm(), small_cdm.tokens(2, 4)
    before, expected = operators(lambda: model(tokens)), model(tokens)[0]
    accelerate.cpu_offload(model, torch.device("cpu"))
    assert_close(model(tokens)[0], expected)
    accelerate.hooks.remove_hook_from_submodules(model)
    assert operators(lambda: model(tokens)) == before


def test_a_data_parallel_replica_is_fused_and_right():
    model, (tokens, targets) = small_cdm(), small_cdm.tokens(2, 2, 6)
    replica = data_parallel_replica(model)
    assert operators(lambda: replica(tokens)) == operators(lambda: model(tokens))
    assert_same_loss(model, replica(tokens, targets), model, model(tokens, targets))


@pytest.mark.parametrize("each_layer", [False, True])
def test_fsdp2_with_bfloat16_parameters(each_layer):
    model, (tokens, targets) = small_cdm(), small_cdm.tokens(2, 4, 12)
    half = copy.deepcopy(model).bfloat16()
    expected = gradients(half, half(tokens, targets))
    with world_of_one():
        layers = [x for x in model.blocks.modules() if each_layer and isinstance(x, nn.Linear)]
        fully_sharded(model, [*layers, *model.blocks], torch.bfloat16)
        actual = gradients(model, model(tokens, targets))
        assert model.generate(tokens[:, :3], 2).shape == (4, 5)
    actual = {name: gradient.to_local() for name, gradient in actual.items()}
    assert_all_close(actual, expected, 16 * torch.finfo(torch.bfloat16).eps if each_layer else 1e-6)


def test_fsdp2_from_the_meta_device():
    with torch.device("meta"):
        model = small_cdm()
    with world_of_one():
        fully_sharded(model, model.blocks).to_empty(device="cpu")
        assert model.head.weight is model.embed.weight
        assert_all_close(dict(model.named_buffers()), dict(small_cdm().named_buffers()), 0)


def test_peft_lora_stays_slot_free_and_cached():
    import peft  # slow

    targets = ["q_proj", "k_proj", "v_proj", "write_proj", "route", "up"]
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    model, tokens = peft.get_peft_model(small_cdm().double(), config), small_cdm.tokens(2, 7)
    merged = copy.deepcopy(model).merge_and_unload()
    assert not torch.allclose(merged(tokens)[0], small_cdm().double()(tokens)[0])
    assert_close(model(tokens)[0], merged(tokens)[0], 1e-6)
    trained = operators(lambda: model(tokens, targets=tokens).backward())
    assert (2, 7, 5, 24) not in [shape for _, shape in trained]

    with Shapes() as run:
        text = model.generate(tokens, 4, temperature=0)
    assert torch.equal(text, merged.generate(tokens, 4, temperature=0))
    embedded = [shape[1] for op, shape in run.seen if op is torch.ops.aten.embedding.default]
    assert embedded == [7, 1, 1, 1]


@pytest.mark.parametrize("in_place", [False, True])
def test_generate_takes_tokens_that_the_embedding_has_gained(in_place):
    model, grown = small_cdm(), unsettle(nn.Embedding(40, 24))
    if in_place:
        model.embed.weight = grown.weight
    else:
        model.embed = grown
    model.head.weight = grown.weight
    prompt = torch.tensor([[3, 39]])
    tokens = model.generate(prompt, 1, temperature=0, end_token=38)
    assert tokens[0, -1] == model(prompt)[0][0, -1].argmax()
    with pytest.raises(ValueError, match=r"tokens in \[0, 40\), got 40"):
        model.generate(prompt + 1, 1)


@pytest.mark.parametrize("offsets", [None, [0, 2, 6]])
def test_func_grad_through_targets(offsets):
    model, (tokens, targets) = small_cdm(n_layers=1), small_cdm.tokens(2, 1, 6)
    options = {} if offsets is None else {"cu_seqlens": torch.tensor(offsets)}
    loss = partial(torch.func.functional_call, model, args=(tokens, targets), kwargs=options)
    actual = torch.func.grad(loss)(dict(model.named_parameters()))
    assert_all_close(actual, gradients(model, model(tokens, targets, **options)))


def test_per_sample_gradients():
    model, (tokens, targets) = small_cdm(n_layers=1), small_cdm.tokens(2, 3, 1, 6)
    targets[1, 0, 4:] = -100
    grad = torch.func.grad(lambda weights, *args: torch.func.functional_call(model, weights, args))
    actual = torch.vmap(grad, (None, 0, 0))(dict(model.named_parameters()), tokens, targets)
    expected = gradients(model, model(tokens[1], targets[1]))
    assert_all_close({name: rows[1] for name, rows in actual.items()}, expected)


def test_selective_checkpointing_with_a_padded_head(monkeypatch):
    monkeypatch.setitem(projections.COLUMN_ALIGNMENT, "cpu", 64)
    model, (tokens, targets), aten = small_cdm(), small_cdm.tokens(2, 2, 6), torch.ops.aten
    kept = [aten.mm.default, aten.addmm.default, aten._log_softmax.default]
    contexts = partial(create_selective_checkpoint_contexts, kept)
    loss = checkpoint(model, tokens, targets, use_reentrant=False, context_fn=contexts)
    assert_same_loss(model, loss, model, loss_from_logits(model, tokens, targets))
