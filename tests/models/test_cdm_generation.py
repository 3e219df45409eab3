import pytest
import torch
from cdm_samples import hook, lora, override, parametrize, uncached, wrap
from hypothesis import given
from hypothesis import strategies as st
from parity import recorded
from replaying import replaying
from serving_samples import logits_of
from small_models import small_cdm

from slotfuse.models import cdm, decoding
from slotfuse.testing import assert_close


def lively_model():
    """With a tied head, a random model would mostly repeat its last token."""
    model = small_cdm().double().eval()
    model.head.weight = torch.nn.Parameter(torch.randn_like(model.head.weight))
    return model


class Tokenizer:
    def decode(self, ids, skip_special_tokens=False):
        return "".join(f" <{token}>" for token in ids)


@pytest.mark.parametrize("method", ["generate", "generate_fast"])
def test_greedy_equals_the_recording(device, method):
    recording = recorded("cdm")
    model = cdm.CDMLanguageModelV2(cdm.CDMConfigV2(**recording["config"]))
    model.load_state_dict(recording["model_state"])
    tokens = getattr(model.to(device), method)(recording["tokens"][:, :28].to(device), 16, top_k=1)
    assert_close(tokens, recording["greedy"])
    assert not model.training


def test_cached_steps_on_either_backend(backend, device):
    model, prompts = lively_model().float().to(device), small_cdm.tokens(2, 4, device=device)
    tokens = model.generate(prompts, 3, temperature=0, prompt_lengths=[4, 2])
    assert torch.equal(model(tokens[:1, :6])[0].argmax(-1)[0, 3:], tokens[0, 4:])
    assert torch.equal(model(tokens[1:, :4])[0].argmax(-1)[0, 1:], tokens[1, 2:5])


@given(st.lists(st.integers(1, 14), min_size=1, max_size=3), st.integers(0, 14))
def test_ragged_prompts_equal_the_uncached_path(device, lengths, max_new):
    model = lively_model().to(device)
    prompts = small_cdm.tokens(len(lengths), max(lengths), device=device)
    tokens = model.generate(prompts, max_new, temperature=0, prompt_lengths=lengths)
    assert tokens.shape == (len(lengths), max(lengths) + max_new)
    for row, prompt, length in zip(tokens, prompts, lengths, strict=True):
        assert torch.equal(row[: length + max_new], uncached(model, prompt[:length], max_new))


@pytest.mark.parametrize("lengths", [[1, 1], [4, 2]])
def test_steps_can_be_replayed(lengths):
    model, prompts = lively_model(), small_cdm.tokens(2, 4)
    options = {"prompt_lengths": lengths, "seed": 3, "top_k": 5}
    expected = model.generate(prompts, 18, **options)
    text, snapshots = model.generate_with_slots(prompts, 18, Tokenizer(), seed=3)
    decoding.release(model)
    with replaying() as counts:
        assert torch.equal(model.generate(prompts, 18, **options), expected)
        assert (counts.captures, counts.replays) == (2, 14)  # a cached step, and a whole window's
        replayed_text, replayed = model.generate_with_slots(prompts, 18, Tokenizer(), seed=3)
    assert replayed_text == text
    assert_close(*(torch.tensor([x.gates for x in each]) for each in (replayed, snapshots)))


def test_each_call_sees_the_weights_and_shapes_of_that_moment(device):
    model = lively_model().to(device)
    for shape in (1, 2), (1, 2), (3, 2), (3, 5):
        prompts = small_cdm.tokens(*shape, device=device)
        for parameter in model.parameters():
            parameter.data += 0.2 * torch.randn_like(parameter)
        tokens = model.generate(prompts, 7, temperature=0)
        assert torch.equal(tokens[-1], uncached(model, prompts[-1], 7))


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lora, "blocks.0.slot_xattn.v_proj"),
        (lora, "blocks.0.self_attn.k_proj"),
        (lora, "head"),
        (parametrize, "blocks.0.cdm.write_proj"),
        (wrap, "blocks.0.self_attn"),
        (wrap, "blocks.0.slot_xattn.k_proj"),
        (override, "blocks.0.self_attn.rope"),
        (override, "blocks.1"),
        (hook, "blocks.0"),
        (hook, "blocks.0.cdm"),
    ],
)
def test_changes_take_effect(device, change, name):
    model, prompts = lively_model().to(device), small_cdm.tokens(2, 4, device=device)
    change(model, name)
    tokens = model.generate(prompts, 10, temperature=0, prompt_lengths=[4, 2])
    assert torch.equal(tokens[0], uncached(model, prompts[0], 10))
    assert torch.equal(tokens[1, :12], uncached(model, prompts[1, :2], 10))


def test_hooks_see_whole_sequences():
    model, lengths = lively_model(), []
    model.blocks[1].register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    model.generate(small_cdm.tokens(1, 10), 4)
    assert lengths == [10, 11, 12, 12]
    model.register_forward_hook(lambda _, args, out: (out[0] + 99 * (torch.arange(29) == 7), 0))
    assert model.generate(small_cdm.tokens(1, 3), 2)[0, 3:].tolist() == [7, 7]


@pytest.mark.parametrize("context", [torch.inference_mode, "autocast"])
def test_under_other_modes(device, context):
    model, prompts = lively_model().float().to(device), small_cdm.tokens(2, 3, device=device)
    with torch.autocast(device.type, torch.bfloat16) if context == "autocast" else context():
        tokens = model.generate(prompts, 6, temperature=0)
        logits = model(tokens[:, :-1])[0][:, 2:].float()
    chosen = logits.gather(-1, tokens[:, 3:, None])[..., 0]
    assert_close(chosen, logits.amax(-1), 1e-2)


def test_sampling_and_snapshots_equal_the_originals(originals):
    import cdm_model_v2

    ours, theirs = small_cdm(), small_cdm(cdm_model_v2)
    prompts, results = small_cdm.tokens(2, 5), []
    for model in ours, theirs:
        torch.manual_seed(1)
        tokens = model.generate(prompts, 11, 1.5, 9)
        results.append((tokens, *model.generate_with_slots(prompts, 11, Tokenizer(), 1.5, 9)))
    (tokens, text, snapshots), (their_tokens, their_text, their_snapshots) = results
    assert torch.equal(tokens, their_tokens)
    assert text == their_text
    for mine, other in zip(snapshots, their_snapshots, strict=True):
        assert mine[::2] == other[::2]
        assert_close(torch.tensor(mine[1]), torch.tensor(other[1]))


def test_snapshots_hold_the_gates_of_the_step(device):
    model, prompt = lively_model().to(device), small_cdm.tokens(1, 3, device=device)
    text, snapshots = model.generate_with_slots(prompt, 6, Tokenizer(), temperature=0)
    tokens = uncached(model, prompt[0], 6)
    layers = [routing.gates for routing in model.run_blocks(tokens[None])[1]]
    gates = torch.stack(layers, 2)[0, 2:-1]  # [6, n_layers, K]
    assert text == Tokenizer().decode(tokens.tolist())
    assert [name for name, _, _ in snapshots] == [f"<{token}>" for token in tokens[3:].tolist()]
    assert_close(torch.tensor([layers for _, layers, _ in snapshots]), gates)
    assert [winner for _, _, winner in snapshots] == gates[:, -1].argmax(-1).tolist()


def test_a_block_of_full_width_gives_the_logits_of_a_whole_pass(device):
    """On a CPU, matrices of this size take another library."""
    model = cdm.CDMLanguageModelV2(cdm.CDMConfigV2(vocab_size=400, n_layers=1)).to(device).eval()
    prompts = small_cdm.tokens(2, 3, device=device)
    found = logits_of(model, prompts, 3).transpose(0, 1)
    assert_close(found, model(torch.cat([prompts, found[:, :2].argmax(-1)], 1))[0][:, 2:])
