"""Conveyer through every loader, and inside FSDP2, DataParallel, accelerate and PEFT."""

import copy

import pytest
import torch
from conveyer_samples import SHORT, batch, trained
from loading_routes import each_route
from parity import assert_all_close, unsettle
from small_models import small_conveyer
from with_pytorch import data_parallel_replica, fully_sharded, world_of_one

from slotfuse.models.conveyer import ConveyerDiffusionLM
from slotfuse.models.conveyer.network import has_replaced_methods, prepare
from slotfuse.testing import assert_close


@each_route
@pytest.mark.usefixtures("nan_filled_allocations")
def test_a_loaded_model_is_the_saved_one(load, tmp_path):
    def build():
        return ConveyerDiffusionLM(saved.cfg)

    saved, inputs, prompts = small_conveyer(n_layers=1), batch(), small_conveyer.tokens(2, 3)
    expected, text = trained(saved, *inputs), saved.generate(prompts, 3, seed=0)
    model = load(build, saved, tmp_path).train()
    assert model.lm_head.weight is model.tok_emb.weight
    assert torch.equal(model.generate(prompts, 3, seed=0), text)
    assert_all_close(trained(model, *inputs), expected, 1e-6)


@pytest.mark.parametrize("each_block", [False, True])
def test_fsdp2_with_bfloat16_parameters_trains_as_a_bfloat16_model(each_block):
    model, inputs = small_conveyer(), batch(4)
    expected = trained(copy.deepcopy(model).bfloat16(), *inputs)
    with world_of_one():
        fully_sharded(model, model.blocks if each_block else [], torch.bfloat16)
        actual = trained(model, *inputs)
    actual = {name: x if name == "loss" else x.to_local() for name, x in actual.items()}
    # Blocks that are called round at other places than fused ones.
    assert_all_close(actual, expected, 12 * torch.finfo(torch.bfloat16).eps if each_block else 1e-6)


def test_a_data_parallel_replica_gives_the_models_gradients():
    model, (tokens, targets) = small_conveyer(), batch()
    expected = trained(model, tokens, targets)
    model.zero_grad()
    torch.manual_seed(5)
    loss = data_parallel_replica(model)(tokens, targets, rollout=SHORT)
    loss.backward()
    actual = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert_all_close(actual | {"loss": loss.detach()}, expected)


def test_accelerate_trains_it_and_gives_it_back_fused():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    model, inputs, prompts = small_conveyer(), batch(), small_conveyer.tokens(2, 3)
    text = model.generate(prompts, 4, seed=0)
    with torch.autocast("cpu", torch.bfloat16):
        torch.manual_seed(5)
        expected = model(*inputs, rollout=SHORT)
    try:
        accelerator = Accelerator(cpu=True, mixed_precision="bf16")
        wrapped = accelerator.prepare(model)
        assert torch.equal(trained(wrapped, *inputs)["loss"], expected)
        model = accelerator.unwrap_model(wrapped)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert torch.equal(model.generate(prompts, 4, seed=0), text)
    assert not has_replaced_methods(model)
    assert all(block.weights for block in prepare(model, packed=True).blocks)


@pytest.mark.parametrize("route", ["cpu_offload", "disk_offload", "dispatch_model"])
def test_an_offloaded_model_generates_and_scores_as_before(route, tmp_path):
    import accelerate

    model, (tokens, targets) = small_conveyer(), batch()

    @torch.no_grad()
    def results():
        torch.manual_seed(5)
        belt = model.init_empty_belt(2, 3, tokens.device)
        return {
            "text": model.generate(tokens[:, :4], 5, seed=0),
            "logits": model(tokens),
            "loss": model(tokens, targets, rollout=SHORT),
            "tick": model.forward_belt(belt, model.prefill_prefix(tokens[:, :3])).e_soft,
        }

    expected, cpu = results(), torch.device("cpu")
    if route == "cpu_offload":
        accelerate.cpu_offload(model, cpu)
    elif route == "disk_offload":
        accelerate.disk_offload(model, tmp_path, cpu)
    else:
        places = {"": "cpu", "slot_emb": "disk", "blocks.1": "disk"}
        accelerate.dispatch_model(model, places, offload_dir=tmp_path)
    torch.testing.assert_close(results(), expected)
    assert model.slot_emb.weight.is_meta


def test_a_peft_model_equals_its_merged_weights():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules=["qkv", "w_up", "thought_gate"])
    model = unsettle(get_peft_model(small_conveyer().double(), config), 0.05)
    inputs, prompts = batch(), small_conveyer.tokens(2, 3)
    adapted, text = trained(model, *inputs), model.generate(prompts, 9, seed=0)
    assert len(adapted) == 1 + 2 * 5
    assert all(gradient.any() for gradient in adapted.values())

    merged = model.merge_and_unload()
    torch.manual_seed(5)
    assert_close(merged(*inputs, rollout=SHORT), adapted["loss"], 1e-6)
    assert torch.equal(merged.generate(prompts, 9, seed=0), text)
