"""Conveyer's public methods, against the original."""

import copy
import dataclasses
import inspect

import pytest
import torch
from conveyer_samples import SWITCHES, original_of, run_ticks
from parity import assert_all_close, recorded
from replaying import ReplayedStep
from small_models import small_conveyer
from torch.nn.attention import SDPBackend, sdpa_kernel

import slotfuse
from slotfuse.models import conveyer
from slotfuse.models.conveyer import BeltState, ConveyerConfig, ConveyerDiffusionLM
from slotfuse.testing import assert_close


def assert_same_ticks(model, other, tokens, **options):
    for ours, theirs in zip(
        *(run_ticks(m, tokens, **options) for m in (model, other)), strict=True
    ):
        assert_all_close(ours, theirs)


def first_tick(model, batch=2):
    return model.forward_belt(model.init_empty_belt(batch, 0, model.m_init.device))


@pytest.mark.parametrize("switch", SWITCHES)
def test_ticks_equal_the_originals(originals, device, switch):
    model = small_conveyer(**SWITCHES[switch]).to(device)
    assert_same_ticks(model, original_of(model), small_conveyer.tokens(2, 9, device=device))


@pytest.mark.parametrize("active_slots", [1, 3, 4, 5])
def test_ticks_on_part_of_the_belt_equal_the_originals(originals, active_slots):
    model = small_conveyer(causal_belt_only=active_slots == 5)
    options = {"active_slots": active_slots, "deterministic": True}
    assert_same_ticks(model, original_of(model), small_conveyer.tokens(2, 9), **options)


def test_ticks_under_autocast_have_the_originals_dtypes(originals):
    model, tokens = small_conveyer(), small_conveyer.tokens(2, 9)
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = (run_ticks(each, tokens)[0] for each in (model, original_of(model)))
    assert {n: x.dtype for n, x in ours.items()} == {n: x.dtype for n, x in theirs.items()}
    assert_all_close(ours, theirs, 0.05)


def test_ticks_equal_the_recording(device, backend):
    recording = recorded("conveyer")
    model = ConveyerDiffusionLM(ConveyerConfig(**recording["config"])).to(device)
    model.load_state_dict(recording["model_state"])
    outputs, gradients = run_ticks(model, recording["tokens"][:1].to(device))
    assert_all_close({name: outputs[name] for name in recording["outputs"]}, recording["outputs"])
    assert_all_close(gradients, recording["tick_gradients"])


def test_the_same_seed_gives_the_originals_weights_and_schedules(originals):
    from conveyer.config import ModelConfig
    from conveyer.model import ConveyerDiffusionLM as Original

    assert vars(ConveyerConfig()) == vars(ModelConfig())
    torch.manual_seed(3)
    model = ConveyerDiffusionLM(ConveyerConfig(**small_conveyer.sizes))
    torch.manual_seed(3)
    original = Original(ModelConfig(**small_conveyer.sizes))
    assert list(model.state_dict()) == list(original.state_dict())
    assert_all_close(model.state_dict(), original.state_dict(), 0)
    schedules = {name: getattr(model, name) for name in model.table_names}
    assert_all_close(schedules, dict(original.named_buffers(recurse=False)), 1e-6)
    for each in model, original:
        each.m_init.requires_grad_(False)
    for trainable_only in True, False:
        assert model.num_parameters(trainable_only) == original.num_parameters(trainable_only)


def test_every_public_method_takes_the_originals_arguments(originals):
    from conveyer import model as theirs

    for name in set(conveyer.__all__) & set(vars(theirs)) - {"apply_rope"}:
        for method, function in vars(getattr(theirs, name)).items():
            if inspect.isfunction(function) and (method == "__init__" or method[0] != "_"):
                ours = getattr(getattr(conveyer, name), method)
                expected, actual = (
                    [(p.name, p.default) for p in inspect.signature(f).parameters.values()]
                    for f in (function, ours)
                )
                assert actual == expected, f"{name}.{method}"


@pytest.mark.parametrize("rows", [(), (1,), (2,)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_block_alone_equals_the_originals(originals, rows, is_causal):
    from conveyer.model import apply_rope

    model = small_conveyer()
    original = original_of(model)
    positions, x = torch.randint(300, (*rows, 4)), torch.randn(2, 4, 16)
    phases = model.rope.get_cos_sin(positions)
    assert_close(torch.stack(phases), torch.stack(original.rope.get_cos_sin(positions)), 1e-6)
    heads = torch.randn(2, 2, 4, 8)
    assert_close(conveyer.apply_rope(heads, *phases), apply_rope(heads, *phases))
    arguments = (x, *phases, torch.randn(2, 2, 4, 8), (heads, heads.flip(0)), True, is_causal)
    for part in "blocks.0", "blocks.1.attn":
        (out, kv), (expected, expected_kv) = (
            m.get_submodule(part)(*arguments) for m in (model, original)
        )
        assert_close(out, expected)
        assert_close(torch.stack(kv), torch.stack(expected_kv))
    assert model.blocks[0](x, *phases)[1] is None


def test_states_pass_between_the_original_and_ours(originals):
    model = small_conveyer(spawn_noise_std=0.0)
    original, tokens = original_of(model), small_conveyer.tokens(2, 4)

    def logits(first, second):
        cache = second.append_committed_token(tokens[:, 3], first.prefill_prefix(tokens[:, :3]))
        out = first.forward_belt(second.init_empty_belt(2, 4, "cpu"), cache.clone())
        return first.forward_belt(second.shift_belt_left(out, 4).detach(), cache.detach()).logits

    expected = logits(original, original)
    assert_close(logits(model, original), expected)
    assert_close(logits(original, model), expected)


def test_the_originals_own_blocks_still_run_inside_ours(originals):
    model = small_conveyer()
    original = original_of(model)
    mixed = copy.deepcopy(model)
    mixed.blocks[0], mixed.final_norm = original.blocks[0], original.final_norm
    mixed.blocks[1].attn, mixed.blocks[1].ffn = original.blocks[1].attn, original.blocks[1].ffn
    assert_same_ticks(mixed, model, small_conveyer.tokens(2, 9))


def test_a_tick_reads_nothing_on_the_host_and_shifts_nothing_vocabulary_wide():
    model = small_conveyer()
    out, tokens = first_tick(model), small_conveyer.tokens(2, 7)
    cache = model.prefill_prefix(tokens)

    def tick():
        belt = model.shift_belt_left(out, 0, False, tokens, tokens > 9).detach()
        results = [result for *_, result in recorder.recording if torch.is_tensor(result)]
        assert results
        assert all(result.shape[-1] != small_conveyer.sizes["vocab_size"] for result in results)
        model.forward_belt(belt, model.append_committed_token(tokens[:, 0], cache))

    recorder = ReplayedStep(tick, None, warmup=0)
    recorder()


def test_the_methods_have_a_second_derivative_after_the_chosen_backends_have_ended():
    model = small_conveyer(n_layers=1, d_model=4, belt_size=4).double()
    cache = model.prefill_prefix(small_conveyer.tokens(1, 2)).detach()

    def logits(e):
        with slotfuse.use_backend("reference"), sdpa_kernel(SDPBackend.MATH):
            return model.forward_belt(BeltState(e, e, 2), cache).logits

    e = torch.randn(1, 4, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(logits, e, fast_mode=True)


def test_lazy_fields_behave_as_a_dataclasss():
    model = small_conveyer()
    out = first_tick(model)
    belt = model.shift_belt_left(out, 0)
    detached = copy.deepcopy(belt.detach())
    with torch.no_grad():
        assert belt.probs.requires_grad
        without_gradients = model.shift_belt_left(out, 0)
    assert belt.probs is belt.probs
    assert not detached.probs.requires_grad
    assert not without_gradients.logits.requires_grad
    assert torch.equal(detached.logits[:, :-1], out.logits[:, 1:])
    assert torch.equal(dataclasses.replace(belt, tick=9).gates, belt.gates)
    belt.logits = None
    assert belt.detach().logits is None
    assert BeltState(out.e_soft, out.m_updated, 0).probs is None


def test_a_tick_compiles_whole():
    model = small_conveyer(n_layers=1, spawn_noise_std=0.0)

    def tick(belt, tokens):
        return model.shift_belt_left(model.forward_belt(belt, model.prefill_prefix(tokens)), 3)

    arguments = model.init_empty_belt(2, 3, "cpu").detach(), small_conveyer.tokens(2, 3)
    actual, expected = (
        torch.compile(tick, fullgraph=True, backend="eager")(*arguments),
        tick(*arguments),
    )
    assert_close(actual.e_soft, expected.e_soft)
    assert_close(actual.probs, expected.probs)


def test_far_positions_keep_their_phases_in_bfloat16():
    model = small_conveyer().bfloat16()
    cos, _ = model.rope.get_cos_sin(torch.tensor([5000]))
    assert_close(cos[0], (5000 * 10000 ** -(torch.arange(4.0).double() / 4)).cos(), 1e-3)
    belt = model.shift_belt_left(first_tick(model), 0)
    assert belt.e_soft.dtype == belt.m_thought.dtype == belt.probs.dtype == torch.bfloat16


@pytest.mark.parametrize("assign", [False, True])
def test_a_model_built_on_the_meta_device_loads_and_runs(assign):
    model, tokens = small_conveyer(), small_conveyer.tokens(2, 9)
    with torch.device("meta"):
        late = ConveyerDiffusionLM(model.cfg)
    assert late(tokens.to("meta"), targets=tokens.to("meta")).shape == ()
    if not assign:
        late.to_empty(device="cpu")
    late.load_state_dict(copy.deepcopy(model.state_dict()), assign=assign)
    assert late.lm_head.weight is late.tok_emb.weight
    assert_same_ticks(late, model, tokens)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"front_conveyer_slots": 0}, "front_conveyer_slots must be an int of at least 1, got 0"),
        ({"belt_size": 0}, "belt_size"),
        ({"n_heads": 3}, "even integer, got 16 / 3"),
        ({"n_heads": 16}, "even integer, got 16 / 16"),
        ({"tau_min": 0}, "tau_min must be positive"),
        ({"dropout": 2}, "dropout"),
    ],
)
def test_a_bad_config_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        small_conveyer(**change)


def test_bad_arguments_are_refused():
    model, tokens = small_conveyer(), small_conveyer.tokens(2, 7)
    out = first_tick(model)
    belt = model.shift_belt_left(out, 0)
    calls = {
        "got only clamp_tokens": lambda: model.shift_belt_left(out, 0, clamp_tokens=tokens),
        "got only clamp_mask": lambda: model.shift_belt_left(out, 0, clamp_mask=tokens > 0),
        "active_slots must be an int from 1 to 7": lambda: model.forward_belt(belt, None, 8),
        "prefix_len must be an int from 0 to 7": lambda: model.forward_causal_and_cache(tokens, 8),
        "channels must be": lambda: model.forward_belt(BeltState(out.e_soft[:, :2], out.gate, 0)),
        "prefix_tokens must have shape": lambda: model.prefill_prefix(tokens[0]),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()
