"""Conveyer's training loss."""

from dataclasses import replace

import pytest
import torch
from conveyer_samples import SHORT, SWITCHES, batch, noise_of, original_of, plain_loss, trained
from hypothesis import given
from hypothesis import strategies as st
from parity import LoRA, assert_all_close, gradients, recorded
from replaying import ReplayedStep
from small_models import small_conveyer
from torch.utils.checkpoint import checkpoint
from with_pytorch import check_compiles_once, check_replays, check_trains_under_ddp, outcome

from slotfuse import use_backend
from slotfuse.cuda_graph import CapturedStep
from slotfuse.models.conveyer import ConveyerConfig, ConveyerDiffusionLM, RolloutSettings, SwiGLUFFN
from slotfuse.models.conveyer.rollout import draw
from slotfuse.nn import projections
from slotfuse.testing import assert_close

aten = torch.ops.aten


def assert_follows_the_definition(model, plain_model, tokens, targets, tolerance=1e-4):
    def by_definition():
        ends = torch.arange(1, tokens.shape[1] + 1, device=tokens.device)
        draws = draw(model, (ends * (targets != -100)).amax(1), SHORT)
        drawn = int(draws.start), draws.prompt_lengths, min(SHORT.ticks, tokens.shape[1])
        return plain_loss(plain_model, tokens, targets, *drawn, noise_of(model, draws))

    expected, actual = outcome(plain_model, by_definition), trained(model, tokens, targets)
    # One of the two may reach a parameter, with a gradient of zero, that the other leaves out.
    actual, expected = ({k: v for k, v in x.items() if v.any()} for x in (actual, expected))
    assert_all_close(actual, expected, tolerance)


@pytest.mark.parametrize("switch", SWITCHES)
def test_the_loss_equals_a_plain_loop_over_the_original(originals, device, switch):
    model = small_conveyer(**SWITCHES[switch]).to(device)
    assert_follows_the_definition(model, original_of(model), *batch(device=device))


@given(st.integers(1, 3), st.integers(1, 14), st.sampled_from(list(SWITCHES.values())))
def test_the_loss_equals_a_plain_loop_at_any_size(rows, length, switch):
    torch.manual_seed(length)
    model = small_conveyer(**switch).double()
    assert_follows_the_definition(model, model, *batch(rows, length), tolerance=1e-6)


def test_the_loss_equals_the_recording(device, backend):
    recording = recorded("conveyer")
    model = ConveyerDiffusionLM(ConveyerConfig(**recording["config"])).to(device).eval()
    model.load_state_dict(recording["model_state"])
    tokens, lengths = recording["tokens"].to(device), torch.tensor([6, 2], device=device)
    options = {"rollout": RolloutSettings(ticks=4), "start_tick": 3, "prompt_lengths": lengths}
    actual = outcome(model, lambda: model(tokens[:, :-1], targets=tokens[:, 1:], **options))
    assert_all_close(actual, recording["loss_gradients"] | {"loss": recording["loss"]})


def test_padding_the_products_as_on_a_gpu_changes_nothing(monkeypatch):
    model, inputs = small_conveyer(), batch()
    expected = trained(model, *inputs)
    monkeypatch.setitem(projections.COLUMN_ALIGNMENT, "cpu", 64)
    assert_all_close(trained(model, *inputs), expected)


@pytest.mark.parametrize("switch", [{}, {"causal_belt_only": True, "grad_checkpointing": True}])
def test_the_kernels_give_the_fallbacks_gradients_in_two_backward_passes(device, switch):
    model, inputs = small_conveyer(n_layers=1, **switch).to(device), batch(device=device)

    def second_backward():
        loss = model(*inputs, rollout=SHORT)
        torch.autograd.grad(loss, model.m_init, retain_graph=True)
        return loss

    with use_backend("reference"):
        expected = trained(model, *inputs)
    with use_backend("kernel"):
        assert_all_close(outcome(model, second_backward), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_kernels_train_under_autocast_and_a_loss_scale(device, dtype):
    model, inputs = small_conveyer().to(device), batch(device=device)
    model.blocks[1].attn.qkv = LoRA(model.blocks[1].attn.qkv).to(device)
    settings = RolloutSettings(ticks=2)

    def loss():
        with use_backend("kernel"), torch.autocast(device.type, dtype):
            return 1024 * model(*inputs, rollout=settings)

    actual = {name: x / 1024 for name, x in outcome(model, loss).items()}
    assert_all_close(actual, trained(model, *inputs, settings), 12 * torch.finfo(dtype).eps)


def test_blocks_that_differ_are_packed_apart():
    model = small_conveyer()
    model.blocks[1].ffn = SwiGLUFFN(model.d_model, 10)
    model.blocks[0].attn.requires_grad_(False)
    assert_follows_the_definition(model, model, *batch())


def test_the_terms_add_up_to_the_loss_and_follow_their_coefficients():
    model, (tokens, targets) = small_conveyer(), batch()

    def result(**changes):
        torch.manual_seed(5)
        return model(tokens, targets, rollout=replace(SHORT, **changes), return_terms=True)

    usual = result()
    assert torch.equal(usual.loss, trained(model, tokens, targets)["loss"])
    torch.testing.assert_close(sum(usual.terms.values()), usual.loss)
    causal = torch.nn.functional.cross_entropy(model(tokens).transpose(1, 2), targets)
    torch.testing.assert_close(usual.terms["cross_entropy"], causal)
    assert usual.n_targets == (targets != -100).sum()
    for name in "entropy", "consistency":
        without = result(**{f"{name}_weight": 0.0})
        assert without.terms[name] == 0 != usual.terms[name]
        torch.testing.assert_close(without.loss, usual.loss - usual.terms[name])


def test_the_draws_have_the_authors_ranges_and_rates():
    model = small_conveyer(d_model=4, belt_size=16, front_conveyer_slots=16)
    draws = [draw(model, torch.full((4,), 70), RolloutSettings()) for _ in range(300)]
    starts, prompts, corrupted = (torch.stack(part) for part in list(zip(*draws, strict=True))[:3])
    assert (starts.min(), starts.max(), prompts.min(), prompts.max()) == (1, 70 - 32, 6, 63)
    struck = corrupted.flatten(2).any(-1)
    assert not struck[:, 0].any()
    assert struck[:, 1:].float().mean() == pytest.approx(0.35, abs=0.02)
    assert corrupted[struck].float().mean() == pytest.approx(0.2, abs=0.01)
    assert not draw(model.eval(), torch.full((4,), 70), RolloutSettings()).corrupted.any()


def test_a_batch_of_padding_has_no_loss():
    tokens, targets = batch()
    assert not any(x.any() for x in trained(small_conveyer(), tokens, targets * 0 - 100).values())


def test_without_targets_come_the_causal_logits():
    model, (tokens, _) = small_conveyer(), batch()
    assert torch.equal(model(tokens), model.forward_causal_and_cache(tokens, 1)[0])


def test_the_loss_falls(device):
    torch.manual_seed(0)
    model = ConveyerDiffusionLM(small_conveyer(n_layers=1, d_model=32).cfg).to(device)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-2), []
    for _ in range(60):
        tokens = (small_conveyer.tokens(4, 1, device=device) + torch.arange(13, device=device)) % 5
        losses.append(trained(model, tokens[:, :-1], tokens[:, 1:])["loss"])
        optimizer.step()
    assert losses[-1] < losses[0] / 4


def test_reruns_and_second_backward_passes_are_bit_identical():
    model, (tokens, targets) = small_conveyer(dropout=0.2), batch()
    first = trained(model, tokens, targets)
    assert_all_close(trained(model, tokens, targets), first, 0)

    def second_backward():
        loss = model(tokens, targets=targets, rollout=SHORT)
        loss.backward(retain_graph=True)
        return loss

    assert_all_close(outcome(model, second_backward), first, 0)


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("mode", ["reentrant", "not reentrant", "each block"])
def test_checkpointing_changes_nothing(mode, dropout):
    model, (tokens, targets) = small_conveyer(dropout=dropout), batch()
    expected = trained(model, tokens, targets)

    def loss(_):
        return model(tokens, targets=targets, rollout=SHORT)

    model.cfg.grad_checkpointing = mode != "reentrant"
    if mode == "each block":
        actual = trained(model, tokens, targets)
    else:
        anchor = torch.zeros((), requires_grad=True)
        actual = outcome(model, lambda: checkpoint(loss, anchor, use_reentrant=mode == "reentrant"))
    assert_all_close(actual, expected, 1e-6)


def test_checkpointing_replays_the_dropout_of_an_adapter():
    model, inputs = small_conveyer(), batch()
    model.blocks[0].attn.proj = torch.nn.Sequential(torch.nn.Dropout(), model.blocks[0].attn.proj)
    expected = trained(model, *inputs)
    model.cfg.grad_checkpointing = True
    assert_all_close(trained(model, *inputs), expected, 1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_stays_near_float32(device, dtype):
    model, (tokens, targets) = small_conveyer().to(device), batch(4, device=device)

    def loss():
        with torch.autocast(device.type, dtype):
            return model(tokens, targets=targets, rollout=SHORT)

    actual = outcome(model, loss)
    assert actual["loss"].dtype == torch.float32
    assert_all_close(actual, trained(model, tokens, targets), 12 * torch.finfo(dtype).eps)


def test_the_loss_runs_in_bfloat16_and_in_inference_mode():
    model, (tokens, targets) = small_conveyer(spawn_noise_std=0.0).eval(), batch()
    expected = trained(model, tokens, targets)["loss"]
    torch.manual_seed(5)
    with torch.inference_mode():
        assert torch.equal(model(tokens, targets=targets, rollout=SHORT), expected)
    assert_close(trained(model.bfloat16(), tokens, targets)["loss"], expected, 1e-2)


@pytest.mark.parametrize(
    "name", ["blocks.0.attn.qkv", "blocks.1.ffn.w_up", "lm_head", "shift_head"]
)
def test_an_adapter_takes_effect(name):
    model = small_conveyer()
    model.set_submodule(name, LoRA(model.get_submodule(name)))
    assert_follows_the_definition(model, model, *batch())
    assert model.get_submodule(name).lora_A.weight.grad.any()


@pytest.mark.parametrize(
    "name", ["blocks.0", "blocks.1.attn", "blocks.0.ffn", "blocks.1.norm1", "final_norm", "tok_emb"]
)
def test_a_hook_takes_effect(originals, name):
    def halve(module, inputs, out):
        return (out[0] / 2, out[1]) if isinstance(out, tuple) else out / 2

    model = small_conveyer()
    original = original_of(model)
    for each in model, original:
        each.get_submodule(name).register_forward_hook(halve)
    assert_follows_the_definition(model, original, *batch())


def test_more_ticks_cast_no_more_weights():
    model, (tokens, targets) = small_conveyer(), batch()
    weight_shapes = {p.shape for p in model.parameters() if p.dim() == 2 and len(p) > 7}

    def casts(ticks):
        def step():
            with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
                loss = model(tokens, targets=targets, rollout=RolloutSettings(ticks=ticks))
            loss.backward()

        recorder = ReplayedStep(step, None, warmup=0)
        recorder()
        made = [(op.overloadpacket, x) for op, *_, x in recorder.recording if torch.is_tensor(x)]
        return sum(op == aten._to_copy and x.shape in weight_shapes for op, x in made)

    assert casts(5) == casts(2) > 0


@pytest.mark.parametrize("hooked", [False, True])
def test_a_tick_keeps_one_vocabulary_wide_tensor_and_no_copy_of_the_prefix(device, hooked):
    model, (tokens, targets), kept = small_conveyer().to(device), batch(device=device), {}
    if hooked:
        model.blocks[0].register_forward_hook(lambda *_: None)

    def keep(x):
        kept[x.untyped_storage().data_ptr()] = x.shape
        return x

    with use_backend("kernel"), torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        loss = model(tokens, targets=targets, rollout=SHORT)
    assert loss.requires_grad
    wide = [shape for shape in kept.values() if shape[-1:] == (23,) and shape[0] in (2, 2 * 7)]
    assert len(wide) == SHORT.ticks
    assert not any(12 + 7 in shape[:-1] for shape in kept.values())


def test_a_training_step_can_be_replayed():
    model, (tokens, targets) = small_conveyer(), batch()

    def step():
        loss = model(tokens, targets=targets, rollout=SHORT)
        return loss, *torch.autograd.grad(loss, list(model.parameters()))

    check_replays(step, tokens, targets)


@pytest.mark.slow
def test_the_compiler_keeps_two_draws_of_one_shape_apart():
    """In a rollout of one tick, the corruption and the first belt spawn alike."""
    with torch._dynamo.config.patch(specialize_float=True):
        check_compiles_once(
            small_conveyer(n_layers=1), [small_conveyer.tokens(3, 13)], rollout=RolloutSettings(1)
        )


def test_one_compiled_graph_serves_every_size(device):
    model = small_conveyer(n_layers=1).to(device)
    batches = [small_conveyer.tokens(*shape, device=device) for shape in [(3, 13), (4, 18)]]
    with torch._dynamo.config.patch(specialize_float=True):  # or it traces everything twice
        check_compiles_once(model, batches, rollout=RolloutSettings(ticks=2, longest_prompt=14))


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_it_compiles_with_checkpointing_and_idle_parameters(device, backend, compiler):
    model = small_conveyer(n_layers=1, grad_checkpointing=True, use_elastic_planning=False).to(
        device
    )
    batches = [small_conveyer.tokens(*shape, device=device) for shape in [(3, 13), (4, 18)]]
    check_compiles_once(model, batches, compiler, rollout=RolloutSettings(ticks=2))


@pytest.mark.parametrize("ticks", [1, 2])
@pytest.mark.parametrize("switch", ["default", "no thought", "no planning", "one slot"])
def test_parameters_outside_the_loss_do_not_break_ddp(switch, ticks):
    model = small_conveyer(n_layers=1, **SWITCHES[switch])
    check_trains_under_ddp(model, small_conveyer.tokens(2, 9), rollout=RolloutSettings(ticks=ticks))


def test_torch_func_gives_the_gradients_of_backward():
    model, (tokens, targets) = small_conveyer(grad_checkpointing=True), batch()
    expected = trained(model, tokens, targets)

    def loss(parameters):
        return torch.func.functional_call(model, parameters, (tokens, targets), {"rollout": SHORT})

    torch.manual_seed(5)
    actual, value = torch.func.grad_and_value(loss)(dict(model.named_parameters()))
    assert_all_close(actual | {"loss": value}, expected)


def test_vmap_gives_each_rows_own_gradients():
    model, (tokens, targets) = small_conveyer(n_layers=1, spawn_noise_std=0.0).eval(), batch()
    options = {"rollout": SHORT, "start_tick": 2, "prompt_lengths": torch.tensor([3])}

    def loss(parameters, *row):
        return torch.func.functional_call(model, parameters, row, options)

    each_row = torch.vmap(torch.func.grad(loss), (None, 0, 0), randomness="different")
    actual = each_row(dict(model.named_parameters()), tokens[:, None], targets[:, None])
    expected = gradients(model, model(tokens[1:], targets[1:], **options))
    assert_all_close({name: rows[1] for name, rows in actual.items()}, expected)


def test_a_loss_scale_rescues_small_float16_gradients():
    model, (tokens, targets) = small_conveyer(), batch(4)
    expected = trained(model, tokens, targets)
    # Without the scale, gradients this small would be lost in float16.
    shrink, scaler = 2.0**-20, torch.amp.GradScaler("cpu", init_scale=2.0**28)

    def loss():
        with torch.autocast("cpu", torch.float16):
            return scaler.scale(shrink * model(tokens, targets=targets, rollout=SHORT))

    actual = {name: x / 2**8 for name, x in outcome(model, loss).items()}
    assert_all_close(actual, expected, 12 * torch.finfo(torch.float16).eps)


def test_bad_arguments_are_refused():
    model, (tokens, targets) = small_conveyer(), batch()
    calls = {
        "targets must have shape": lambda: model(tokens, targets=targets[:, 1:]),
        "T must be at least 1": lambda: model(tokens[:, :0], targets=targets[:, :0]),
        "start_tick must be an int from 1 to 12": lambda: model(tokens, targets, start_tick=0),
        "prompt_lengths must have": lambda: model(tokens, targets, prompt_lengths=tokens[0]),
        "return_terms needs targets": lambda: model(tokens, return_terms=True),
        "ticks must be": lambda: RolloutSettings(ticks=0),
        "shortest_prompt must be": lambda: RolloutSettings(longest_prompt=3),
        "corrupt_slots must be": lambda: RolloutSettings(corrupt_slots=20),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.gpu
@pytest.mark.parametrize("grad_checkpointing", [False, True])
def test_a_captured_training_step_equals_eager(grad_checkpointing):
    model = small_conveyer(
        d_model=64, spawn_noise_std=0.0, grad_checkpointing=grad_checkpointing
    ).cuda()
    settings = RolloutSettings(ticks=4, corrupt_ticks=0)

    def step(tokens, targets, start, lengths):
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(
                tokens, targets, rollout=settings, start_tick=start, prompt_lengths=lengths
            )
        return loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))

    captured = CapturedStep(step, torch.device("cuda"), warmup=2)
    for start in torch.arange(1, 6, device="cuda"):
        inputs = *batch(2, 25, "cuda"), start, torch.randint(9, (2,), device="cuda")
        for actual, expected in zip(captured(*inputs), step(*inputs), strict=True):
            assert_close(actual, expected, 1e-2)
