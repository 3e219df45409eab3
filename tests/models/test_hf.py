"""slotfuse's models under transformers' `Trainer`, Auto classes and pipelines."""

import copy
import re
import subprocess
import sys
from dataclasses import replace
from unittest.mock import Mock

import pytest
import safetensors.torch
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from small_models import byte_model
from test_from_checkpoint import assert_same_weights

from slotfuse import hf, models
from slotfuse.testing import assert_close
from slotfuse.training.recipes import RECIPES

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")
each_model = pytest.mark.parametrize("name", RECIPES)


def wrapped(name):
    rollout = models.RolloutSettings(2, 1, 2) if name == "conveyer" else None
    return hf.wrap(byte_model(name), rollout=rollout)


def rows(unscored=3):
    """Four rows of uneven length, one with a prompt that is not scored and one padded left."""
    tokens = torch.randint(256, (4, 8))
    mask = (torch.arange(8) < torch.tensor([8, 7, 3, 2])[:, None]).long()
    mask[1] = mask[1].flip(0)
    labels = tokens.masked_fill(mask == 0, -100)
    labels[:2, :unscored] = -100
    columns = {"input_ids": tokens, "attention_mask": mask, "labels": labels}
    return [{key: x[row] for key, x in columns.items()} for row in range(4)]


def trainer(model, data, folder, kind=transformers.Trainer, **settings):
    defaults = {"per_device_train_batch_size": 2, "max_steps": 1, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(
        folder, use_cpu=True, report_to=[], disable_tqdm=True, **defaults | settings
    )
    return kind(model, arguments, train_dataset=data, eval_dataset=data)


@each_model
def test_trainer_trains_saves_and_resumes(name, tmp_path):
    data, model = rows(), wrapped(name)
    start, resumed = copy.deepcopy(model), wrapped(name)
    settings = {"max_steps": 3, "save_strategy": "steps", "save_steps": 2, "learning_rate": 0.01}
    first = trainer(model, data, tmp_path, **settings)
    before = first.evaluate()["eval_loss"]
    first.train()
    assert first.evaluate()["eval_loss"] < before - 0.1
    trainer(resumed, data, tmp_path, **settings).train(str(tmp_path / "checkpoint-2"))
    assert_same_weights(resumed, model)
    assert len(list(resumed.parameters())) == len(list(start.parameters()))


def test_evaluation_gives_the_logits_and_their_cross_entropy(tmp_path):
    data, model = rows(), wrapped("cdm")
    result = trainer(model, data, tmp_path, per_device_eval_batch_size=4).predict(data)
    logits, labels = torch.tensor(result.predictions), torch.tensor(result.label_ids)
    expected = F.cross_entropy(logits[:, :-1].mT, labels[:, 1:])
    assert result.metrics["test_loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert_close(logits[2, :3], model.model(data[2]["input_ids"][None, :3])[0][0], 1e-5)


def test_a_label_that_follows_padding_does_not_shrink_the_loss(tmp_path):
    data, model = rows(unscored=0), wrapped("cdm")
    batch, sizes = transformers.default_data_collator(data), {"per_device_eval_batch_size": 4}
    whole = trainer(model, data, tmp_path, per_device_train_batch_size=4, learning_rate=0, **sizes)
    assert whole.evaluate()["eval_loss"] == pytest.approx(model(**batch).loss.item(), rel=1e-5)
    assert whole.train().training_loss == pytest.approx(model(**batch).loss.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("name", "kind", "changes"),
    [
        ("cdm", transformers.Trainer, {"entropy_reg": 0}),
        ("cdm", hf.Trainer, {"entropy_reg": 1}),
        ("cdm-v3", hf.Trainer, {"entropy_reg": 1, "lbl_coeff": 1}),
        ("conveyer", hf.Trainer, {"spawn_noise_std": 0}),
        ("n-transformer", hf.Trainer, {"noise_eps": 0}),
    ],
)
def test_accumulated_gradients_are_those_of_one_batch(name, kind, changes, tmp_path):
    data, model = rows(unscored=1 if kind is hf.Trainer else 3), wrapped(name)
    inner, options = model.model, {}
    if name == "conveyer":  # with nothing left to draw
        options["rollout"] = models.RolloutSettings(4, 2, 2, corrupt_ticks=0)
        model = hf.wrap(inner, **options)
    if name == "n-transformer":
        inner.coupler = models.NTransformerCoupler(replace(inner.coupler.cfg, **changes))
        inner.coupler.initial_state = same_field_for_every_row(inner.coupler)
    else:
        inner.cfg = replace(inner.cfg, **changes)
    model.double()
    batch = transformers.default_data_collator(data)
    targets = F.pad(batch["labels"][:, 1:], (0, 1), value=-100)
    loss = inner(
        batch["input_ids"], targets=targets, attention_mask=batch["attention_mask"], **options
    )
    gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    expected = [(p - d).detach() for p, d in zip(model.parameters(), gradients, strict=True)]

    settings = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
    plain_descent = {"optim": "sgd", "learning_rate": 1, "max_grad_norm": 0}
    settings["eval_on_start"] = True  # which leaves the model in eval mode
    result = trainer(model, data, tmp_path, kind, **settings, **plain_descent).train()
    assert result.training_loss == pytest.approx(loss.item(), rel=1e-6)
    torch.testing.assert_close(list(model.parameters()), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ["cdm-v3", "conveyer"])
def test_data_parallel_hands_every_gpu_the_whole_totals(name):
    model = wrapped(name)
    (batch,) = models.as_one_batch(model, [transformers.default_data_collator(rows())])
    for_gpus = hf._unsplittable(batch)
    assert not any(map(torch.is_tensor, for_gpus["totals"].values()))
    losses = []
    for inputs in batch, for_gpus:
        torch.manual_seed(0)
        losses.append(model(**inputs).loss)
    assert torch.equal(*losses)


def same_field_for_every_row(coupler):
    first = coupler.initial_state

    def initial_state(batch, **options):
        torch.manual_seed(0)
        state = first(1, **options)
        rows = {k: x for k, x in state.items() if torch.is_tensor(x) and x.shape[:1] == (1,)}
        return state | {k: x.repeat_interleave(batch, 0) for k, x in rows.items()}

    return initial_state


def test_label_smoothing_scores_the_next_token(tmp_path):
    data, model = rows(), wrapped("cdm")
    torch.nn.init.normal_(model.model.embed.weight)  # which makes it predict its input
    losses = [
        trainer(model, data, tmp_path, label_smoothing_factor=factor).evaluate()["eval_loss"]
        for factor in (0, 1e-6)
    ]
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)


def tiny_llama():
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    return models.HuggingFaceLM(transformers.LlamaForCausalLM(config))


def around(lm):
    model = byte_model("n-transformer")
    model.lm = lm
    return hf.wrap(model)


@pytest.mark.parametrize(
    "build",
    [
        *(pytest.param(lambda name=name: wrapped(name), id=name) for name in RECIPES),
        pytest.param(lambda: around(tiny_llama()), id="llama"),
        pytest.param(lambda: around(models.DummyDecoderOnlyLM(16, 256)), id="dummy"),
    ],
)
def test_auto_model_loads_what_was_saved(build, tmp_path, nan_filled_allocations):
    model, tokens = build().eval(), torch.randint(256, (2, 5))
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same_weights(loaded, model)
    assert len(list(loaded.parameters())) == len(list(model.parameters()))
    assert loaded.config.rollout == model.config.rollout
    logits = []
    for each in (model, loaded):
        torch.manual_seed(0)
        logits.append(each(tokens).logits)
    assert torch.equal(*logits)


def test_an_unknown_language_model_is_passed_again(tmp_path):
    class Own(models.DummyDecoderOnlyLM):
        pass

    model = around(Own(16, 256))
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="pass one as lm="):
        hf.SlotfuseForCausalLM.from_pretrained(tmp_path)
    assert_same_weights(hf.SlotfuseForCausalLM.from_pretrained(tmp_path, lm=Own(16, 256)), model)


def test_a_missing_weight_is_refused(tmp_path):
    wrapped("cdm").save_pretrained(tmp_path)
    weights = safetensors.torch.load_file(file := tmp_path / "model.safetensors")
    del weights["model.blocks.0.cdm.slot_init"]
    safetensors.torch.save_file(weights, file, {"format": "pt"})
    with pytest.raises(ValueError, match=r"lacks model\.blocks\.0\.cdm\.slot_init"):
        hf.SlotfuseForCausalLM.from_pretrained(tmp_path)


@each_model
def test_wrapping_changes_no_weight(name):
    model = byte_model(name).eval()
    before = copy.deepcopy(model)
    wrapper = hf.wrap(model)
    assert wrapper.model is model
    assert not wrapper.training
    assert_same_weights(model, before)


def test_lora_trains_under_mixed_precision(tmp_path):
    import peft

    model = peft.get_peft_model(wrapped("cdm"), peft.LoraConfig("CAUSAL_LM", target_modules=["up"]))
    trainer(model, rows(), tmp_path, hf.Trainer, bf16=True).train()
    assert all(p.any() for name, p in model.named_parameters() if "lora_B" in name)


def test_bad_arguments_are_refused():
    model, tokens = wrapped("cdm"), torch.randint(256, (2, 5))
    with pytest.raises(TypeError, match="unsupported options: position_ids"):
        model(tokens, position_ids=tokens)
    with pytest.raises(ValueError, match="labels must have shape"):
        model(tokens, labels=tokens[:, 1:])
    with pytest.raises(TypeError, match="got Linear"):
        hf.wrap(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="only Conveyer takes rollout"):
        hf.wrap(model.model, rollout=models.RolloutSettings())
    with pytest.raises(ValueError, match="architecture must be one of"):
        hf.SlotfuseForCausalLM(hf.SlotfuseConfig("gpt"))


def test_slotfuse_does_not_import_transformers():
    code = "import slotfuse, sys, torch; slotfuse.patch(torch.nn.Linear(1, 1)); "
    subprocess.run(
        [sys.executable, "-c", code + "assert 'transformers' not in sys.modules"], check=True
    )


def talkative(name):
    """A model whose next token depends on all of its prompt, and on no noise."""
    model = byte_model(name)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5 if parameter.dim() > 1 else 1)
    if name == "n-transformer":  # its field starts at random
        model.coupler.apply(lambda part: [p.data.zero_() for p in part.parameters()])
    return hf.wrap(model.eval())


def tokenizer():
    words = tokenizers.models.WordLevel({f"w{token}": token for token in range(256)}, "w0")
    core = tokenizers.Tokenizer(words)
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="w0")


@each_model
def test_a_pipeline_continues_uneven_prompts_as_the_model_does(name, tmp_path):
    model = talkative(name)
    model.save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    pipeline = transformers.pipeline("text-generation", str(tmp_path), device="cpu")
    texts = pipeline(["w5 w6 w7", "w9"], max_new_tokens=4, do_sample=False, batch_size=2)
    for (text,), prompt in zip(texts, ([5, 6, 7], [9]), strict=True):
        expected = model.model.generate(torch.tensor([prompt]), 4, temperature=0)[0]
        assert re.findall(r"\d+", text["generated_text"]) == list(map(str, expected.tolist()))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 3.0, "no_repeat_ngram_size": 2},
        {"eos_token_id": list(range(100)), "min_new_tokens": 2, "num_return_sequences": 1},
    ],
    ids=["plain", "penalties", "end tokens"],
)
def test_generate_agrees_with_the_loop_of_transformers(options, monkeypatch):
    model, tokens = talkative("cdm"), torch.randint(1, 256, (2, 5))
    mask = (torch.arange(5) >= torch.tensor([[1], [3]])).long()
    recorded = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    options = {"max_new_tokens": 8, "pad_token_id": 0, "attention_mask": mask, **options}
    streamer = Mock()
    ours = model.generate(tokens, **options, **recorded)
    assert torch.equal(model.generate(tokens, **options, streamer=streamer), ours.sequences)
    assert (streamer.put.call_count, streamer.end.call_count) == (1 + len(ours.scores), 1)
    monkeypatch.delattr(hf.SlotfuseForCausalLM, "_sample")
    theirs = model.generate(tokens, **options, **recorded)
    assert torch.equal(ours.sequences, theirs.sequences)
    assert (len(ours.scores), len(ours.logits)) == (len(theirs.scores),) * 2
    torch.testing.assert_close(ours.scores[:3], theirs.scores[:3], rtol=1e-3, atol=1e-3)


def test_sampling_is_the_models_own():
    model, tokens = talkative("cdm"), torch.randint(256, (2, 5))
    options = {"temperature": 3.0, "top_k": 20, "top_p": 0.8}
    torch.manual_seed(1)
    ours = model.generate(tokens, max_new_tokens=6, do_sample=True, **options)
    torch.manual_seed(1)
    assert torch.equal(ours, model.model.generate(tokens, 6, **options))


def test_beam_search_finds_a_text_at_least_as_likely_as_the_greedy_one():
    model, tokens = talkative("cdm"), torch.randint(256, (1, 3))
    greedy, searched = (model.generate(tokens, max_new_tokens=2, num_beams=n) for n in (1, 3))
    assert model(searched, labels=searched).loss <= model(greedy, labels=greedy).loss
