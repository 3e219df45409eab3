"""`patch` on the Llama, Mistral, Qwen2 and Qwen3 of transformers."""

import copy
import inspect
import io
import json
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import transformers
from torch import nn

import slotfuse
from slotfuse.patching import llama
from slotfuse.patching.families import record_path
from slotfuse.testing import assert_close

NAMES = ["Llama", "Mistral", "Qwen2", "Qwen3"]
VOCABULARY = 37
FLOAT32 = 2e-5  # transformers takes its norms and its loss in float32, whatever the model's dtype

each_model = pytest.mark.parametrize("name", NAMES)


def tiny(name="Llama", **settings):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    if name != "Llama":  # Qwen's first layer has no window
        settings = {"sliding_window": 3, "use_sliding_window": True, **settings}
    config = getattr(transformers, f"{name}Config")(
        vocab_size=VOCABULARY, max_window_layers=1, **sizes, **heads, **settings
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        nn.init.normal_(parameter, float(parameter.dim() == 1), 0.3)
    return model.train()


def pair(name="Llama", **settings):
    """A model, and a copy of which every known module is patched."""
    plain = tiny(name, **settings)
    patched = copy.deepcopy(plain)
    report = slotfuse.patch(patched)
    assert not report.left_alone, report
    assert len(report.changed) == (16 if name == "Qwen3" else 12)
    return plain, patched


def batch(device="cpu"):
    """One row is padded on the left, and one on the right."""
    tokens = torch.randint(VOCABULARY, (3, 6), device=device)
    mask = torch.ones_like(tokens)
    mask[0, :2] = mask[1, -1] = 0
    labels = tokens.masked_fill(mask == 0, -100)
    labels[0, 2] = -100
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}


def step(model, inputs, objective=lambda output: output.loss):
    torch.manual_seed(1)
    model.zero_grad()
    output = model(**inputs)
    objective(output).backward()
    real = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).bool()
    return [
        output.loss,
        output.logits[real],
        *(p.grad for p in model.parameters() if p.requires_grad),
    ]


def assert_same_step(plain, patched, inputs, tolerance=FLOAT32, **options):
    results = (step(model, inputs, **options) for model in (patched, plain))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, tolerance)


def count_calls(monkeypatch):
    names = (
        "rms_norm",
        "add_rms_norm",
        "rope",
        "rms_norm_rope",
        "gated_down",
        "linear_cross_entropy",
    )
    ops = {name: Mock(wraps=getattr(llama, name)) for name in names}
    for name, op in ops.items():
        monkeypatch.setattr(llama, name, op)
    return lambda: {name: op.call_count for name, op in ops.items() if op.called}


def test_the_newest_release_that_the_tests_allow_is_recorded():
    """To allow a later one, record it as docs/transformers.md says, and run this file with it."""
    labels = json.loads(record_path("llama").read_text("utf-8"))
    newest = max(tuple(map(int, label.split()[-1].split("."))) for label in labels)
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8")
    assert f'"transformers<={".".join(map(str, newest))}"' in project


@each_model
def test_a_padded_batch_on_the_fused_ops(name, backend, device, monkeypatch):
    plain, patched = (model.to(device) for model in pair(name))
    calls = count_calls(monkeypatch)
    assert_same_step(plain, patched, batch(device))
    rotation = "rms_norm_rope" if name == "Qwen3" else "rope"
    expected = {"rms_norm": 3, "add_rms_norm": 2, "gated_down": 2, "linear_cross_entropy": 1}
    assert calls() == {**expected, rotation: 2}


@each_model
@pytest.mark.parametrize(
    "settings",
    [
        {"attn_implementation": "eager", "attention_dropout": 0.3},
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
        {"rope_scaling": {"rope_type": "linear", "factor": 3.0}},
        {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}},
        {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}, "max_position_embeddings": 4},
    ],
    ids=["eager", "tied", "linear", "yarn", "dynamic"],
)
def test_other_settings(name, settings):
    assert_same_step(*pair(name, **copy.deepcopy(settings)), batch())


@pytest.mark.parametrize(
    "options",
    [
        {"num_items_in_batch": 29},
        {"num_items_in_batch": torch.tensor(29)},
        {"shift_labels": torch.arange(18).view(3, 6)},
        {"labels": torch.arange(18).view(3, 6), "ignore_index": 7},
        {
            "position_ids": torch.tensor(
                [[0, 0, 0, 1, 2, 3], [4, 5, 6, 7, 8, 9], [0, 2, 4, 6, 8, 9]]
            )
        },
        {"logits_to_keep": torch.arange(6)},
    ],
    ids=lambda options: list(options)[-1],
)
def test_other_arguments(options):
    assert_same_step(*pair("Qwen3"), batch() | options)


def test_positional_arguments_tuples_and_recorded_outputs():
    plain, patched = pair(attn_implementation="eager")
    tokens, mask, labels = batch().values()
    options = {"labels": labels, "output_hidden_states": True, "output_attentions": True}
    for return_dict in (True, False):
        theirs, ours = (
            model(tokens, mask, **options, use_cache=False, return_dict=return_dict)
            for model in (plain, patched)
        )
        assert isinstance(ours, type(theirs))
        torch.testing.assert_close(ours[:], theirs[:], rtol=1e-4, atol=1e-4)
    with pytest.raises(TypeError, match="input_ids"):
        patched(tokens, input_ids=tokens)


@each_model
@pytest.mark.parametrize("cache", [None, "static"])
def test_generation_with_a_cache(name, cache):
    inputs = {key: x[[0, 2]] for key, x in batch().items() if key != "labels"}
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    theirs, ours = (
        model.eval().generate(**inputs, **options, cache_implementation=cache, pad_token_id=0)
        for model in pair(name)
    )
    assert_close(torch.stack(ours.logits), torch.stack(theirs.logits), FLOAT32)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_still_recomputes(reentrant, monkeypatch):
    plain, patched = pair("Qwen3")
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    calls = count_calls(monkeypatch)
    assert_same_step(plain, patched, batch())
    assert calls()["rms_norm_rope"] == 4


@pytest.mark.parametrize("head", [[], ["lm_head"]])
@pytest.mark.parametrize("patch_first", [False, True])
def test_lora(head, patch_first):
    import peft

    def adapted(model):
        torch.manual_seed(2)
        targets = ["q_proj", "k_proj", "gate_proj", "down_proj", *head]
        config = peft.LoraConfig("CAUSAL_LM", target_modules=targets, init_lora_weights=False)
        return peft.get_peft_model(model, config)

    plain, patched = pair("Qwen3")
    if not patch_first:
        slotfuse.unpatch(patched)
    plain, patched = adapted(plain), adapted(patched)
    assert [name.split(".")[-1] for name in slotfuse.patch(patched).called] == head
    assert_same_step(plain, patched, batch())


@pytest.mark.parametrize(
    "part", ["self_attn.q_norm", "post_attention_layernorm", "mlp.act_fn"], ids=str
)
def test_a_hook_on_a_fused_part_runs(part):
    plain, patched = pair("Qwen3")
    for model in (plain, patched):
        model.model.layers[0].get_submodule(part).register_forward_hook(lambda m, x, y: y.tanh())
    assert_same_step(plain, patched, batch())
    assert list(slotfuse.patch(patched).called) == [f"model.layers.0.{part}"]


@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_as_accurate_as_the_original(autocast):
    plain, patched = pair("Qwen3")
    inputs = batch()
    exact = step(copy.deepcopy(plain), inputs)
    errors, dtypes = [], []
    for model in (plain, patched):
        with torch.autocast("cpu", enabled=autocast):
            results = step(model if autocast else model.bfloat16(), inputs)
        errors.append(sum((x - y).norm() / y.norm() for x, y in zip(results, exact, strict=True)))
        dtypes.append([x.dtype for x in results])
    assert errors[1] < 1.5 * errors[0]
    assert dtypes[0] == dtypes[1]


def test_logits_are_computed_only_when_read_and_are_those_of_the_forward_pass():
    from accelerate.utils import convert_to_fp32

    plain, patched = pair(tie_word_embeddings=True)
    inputs = batch()
    output = convert_to_fp32(patched(**inputs))
    deferred = dict(output.items())["logits"]
    output["loss"].backward()
    assert output[0] is output.loss
    assert "logits" not in vars(deferred)
    torch.optim.AdamW(patched.parameters(), lr=1, fused=True).step()
    for logits in (output.logits, output["logits"], output[1], output.to_tuple()[1]):
        assert_close(logits, plain(**inputs).logits, FLOAT32)
    assert dict(output)["logits"] is output.get("logits") is output.logits


def test_a_loss_of_the_logits_reaches_the_weights():
    def objective(output):
        return output.loss + output.logits[2].logsumexp(-1).square().mean()

    assert_same_step(*pair(), batch(), objective=objective)


def test_a_loss_function_of_the_users_is_called():
    plain, patched = pair()
    for model in (plain, patched):
        model.loss_function = lambda logits, labels, vocab_size, **_: logits[2].square().mean()
    assert_same_step(plain, patched, batch())
    assert "loss_function is not the usual" in slotfuse.patch(plain).left_alone[""]


def test_unknown_code_is_left_alone_with_the_reason(monkeypatch):
    source = inspect.getmodule(transformers.LlamaForCausalLM)
    monkeypatch.setattr(source, "rotate_half", lambda x: x.flip(-1))
    plain = tiny(hidden_act="gelu")
    patched = copy.deepcopy(plain)
    reasons = slotfuse.patch(patched, force=True).left_alone
    assert len(reasons) == 4
    assert "uses rotate_half, which differs" in reasons["model.layers.0.self_attn"]
    assert "knows no transformers release" in reasons["model.layers.0.self_attn"]
    assert "activation is not SiLU" in reasons["model.layers.0.mlp"]
    assert_same_step(plain, patched, batch())


def test_only_the_instance_changes_and_unpatch_undoes_it(tmp_path):
    plain, patched = pair()
    assert inspect.signature(patched.forward) == inspect.signature(plain.forward)
    patched.set_attn_implementation("eager")
    assert patched.config._attn_implementation == "eager"
    patched.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(loaded) is type(plain) is transformers.LlamaForCausalLM
    torch.save(patched, file := io.BytesIO())
    file.seek(0)
    assert_same_step(loaded.train(), torch.load(file, weights_only=False), batch())
    assert len(slotfuse.unpatch(patched)) == 12
    assert [type(part) for part in patched.modules()] == [type(part) for part in plain.modules()]


def test_trainer_takes_the_same_steps(tmp_path):
    rows = [dict(zip(batch(), row, strict=True)) for row in zip(*batch().values(), strict=True)]
    plain, patched = pair()
    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=3,
        max_steps=2,
        optim="sgd",
        learning_rate=0.5,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
    )
    trainers = [transformers.Trainer(m, arguments, train_dataset=rows) for m in (plain, patched)]
    losses = [(t.train().training_loss, t.evaluate(rows)["eval_loss"]) for t in trainers]
    assert losses[1] == pytest.approx(losses[0], rel=FLOAT32)


@pytest.mark.parametrize("patch_first", [False, True])
def test_fsdp(patch_first, group_of_one, monkeypatch):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    plain, patched = pair("Qwen3")
    if not patch_first:
        slotfuse.unpatch(patched)
    for module in (*patched.model.layers, patched):
        fully_shard(module, mesh=init_device_mesh("cpu", (1,)), reshard_after_forward=True)
    slotfuse.patch(patched)
    calls, inputs = count_calls(monkeypatch), batch()
    for _ in ("patched", "unpatched"):
        for actual, expected in zip(step(patched, inputs), step(plain, inputs), strict=True):
            assert_close(getattr(actual, "to_local", actual.clone)(), expected, FLOAT32)
        assert (calls()["add_rms_norm"], calls()["linear_cross_entropy"]) == (2, 1)
        slotfuse.unpatch(patched)


def test_compilation_into_one_graph():
    plain, patched = pair("Qwen3")
    compiled = torch.compile(patched, backend="eager", fullgraph=True)
    assert_same_step(plain, compiled, batch() | {"use_cache": False})


@pytest.mark.slow
def test_a_real_model_follows_the_same_loss(device):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokens = transformers.AutoTokenizer.from_pretrained(name)(inspect.getdoc(inspect)).input_ids
    batches = torch.tensor(tokens[:128], device=device).view(4, 1, 32)
    curves = []
    for patching in (False, True):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        if patching:
            assert not slotfuse.patch(model).left_alone
        optimizer = torch.optim.SGD(model.to(device).train().parameters(), lr=0.01)
        curves.append([])
        for tokens in (*batches, batches[0]):
            loss = model(tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            curves[-1].append(loss.item())
    assert curves[1] == pytest.approx(curves[0], rel=1e-4)
    assert curves[1][-1] < 0.9 * curves[1][0]


def test_a_second_derivative_on_the_fallbacks():
    found, inputs = [], batch()
    for model in pair("Qwen3", attn_implementation="eager"):
        with slotfuse.use_backend("reference"):
            parameters = list(model.parameters())
            first = torch.autograd.grad(model(**inputs).loss, parameters, create_graph=True)
            found.append(torch.autograd.grad(sum(x.square().sum() for x in first), parameters))
    for expected, actual in zip(*found, strict=True):
        assert_close(actual, expected, 5 * FLOAT32)


def test_the_report_promises_no_speed_without_kernels(monkeypatch):
    with slotfuse.use_backend("kernel"):
        assert not slotfuse.patch(tiny()).notes
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "expect no speed-up" in str(slotfuse.patch(tiny()))
