"""`from_checkpoint` on the authors' layouts and on the files of `slotfuse train`."""

import io
import json
import os
import pickle
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_model
from small_models import TINY_RUN, byte_model

from slotfuse.models.cdm import CDMConfigV2, CDMLanguageModelV2
from slotfuse.models.checkpoint import CONFIRMED_BY_WEIGHTS, WITHOUT_EFFECT, CheckpointError
from slotfuse.models.checkpoint_files import read_contents
from slotfuse.models.n_transformer import DummyDecoderOnlyLM, NTransformersModel
from slotfuse.training.recipes import RECIPES
from slotfuse.training.run import Run
from slotfuse.training.world import World


def saved(path, model, weights=None, **config):
    """A file in the flat layout of CDM's authors."""
    contents = {
        "model_state": model.state_dict() if weights is None else weights,
        "config": {**asdict(model.cfg), "lr": 3e-4, "batch_size": 8, **config},
        "step": 30000,
    }
    torch.save(contents, path)
    return path


def assert_same_weights(loaded, model):
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def refusal(path, model_class=CDMLanguageModelV2):
    with pytest.raises(CheckpointError) as caught:
        model_class.from_checkpoint(path)
    (line,) = str(caught.value).splitlines()
    assert str(path) in line
    return line


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


def test_cdm_opens_its_authors_layout(path):
    model = byte_model("cdm")
    loaded = CDMLanguageModelV2.from_checkpoint(str(saved(path, model)))
    assert loaded.cfg == model.cfg
    assert loaded.head.weight is loaded.embed.weight
    assert not loaded.training
    assert_same_weights(loaded, model)


def test_conveyer_opens_its_authors_layout(path):
    model = byte_model("conveyer")
    config = {"model": {**asdict(model.cfg), "unknown": 1}, "train": {"d_model": 999}}
    torch.save({"model_state": model.state_dict(), "config": config}, path)
    loaded = type(model).from_checkpoint(path)
    assert loaded.cfg == model.cfg
    assert_same_weights(loaded, model)


def test_the_n_transformer_fills_the_callers_language_model(path):
    model = byte_model("n-transformer")
    model.lm = DummyDecoderOnlyLM(16, 256)
    config = {"model": asdict(model.coupler.cfg), "losses": {"lambda_coh": 0.25}}
    torch.save({"model_state": model.state_dict(), "config": config}, path)
    assert "lm=" in refusal(path, NTransformersModel)
    loaded = NTransformersModel.from_checkpoint(path, lm=DummyDecoderOnlyLM(16, 256))
    assert loaded.losses.lambda_coh == 0.25
    assert_same_weights(loaded, model)


def test_the_originals_own_weights_open(path, originals):
    from cdm_model_v2 import CDMConfigV2
    from cdm_model_v2 import CDMLanguageModelV2 as Original

    original = Original(CDMConfigV2(**asdict(byte_model("cdm").cfg))).eval()
    tokens = torch.randint(256, (2, 9))
    loaded = CDMLanguageModelV2.from_checkpoint(saved(path, original))
    torch.testing.assert_close(loaded(tokens)[0], original(tokens)[0])


@pytest.mark.parametrize("name", RECIPES)
def test_the_training_commands_checkpoints_open(name, path):
    run = Run(RECIPES[name], TINY_RUN, World(torch.device("cpu")))
    run.advance()
    torch.save(run.checkpoint(), path)
    assert_same_weights(type(run.model).from_checkpoint(path), run.model)


def test_a_checkpoint_of_format_1_still_opens():
    model = CDMLanguageModelV2.from_checkpoint(
        Path(__file__).parents[1] / "fixtures/train_format_1.pt"
    )
    text = model.generate(torch.tensor([list(b"abc")]), 9, temperature=0)
    assert bytes(text[0].tolist()) == b"abcdefg abcd"


@pytest.mark.parametrize(
    "rename",
    [
        "module.{}".format,
        "_orig_mod.{}".format,
        "_orig_mod.module.{}".format,
        "module._orig_mod.{}".format,
        lambda name: name.replace("blocks.0.", "blocks.0._orig_mod."),
    ],
)
def test_the_names_that_wrappers_add_are_removed(rename, path):
    model = byte_model("cdm")
    weights = {rename(name): value for name, value in model.state_dict().items()}
    assert_same_weights(CDMLanguageModelV2.from_checkpoint(saved(path, model, weights)), model)


def test_half_precision_weights_open_in_float32(path):
    model = byte_model("cdm").bfloat16()
    assert_same_weights(CDMLanguageModelV2.from_checkpoint(saved(path, model)), model.float())


def test_every_kind_of_misfit_is_named(path):
    model = byte_model("cdm")
    weights = model.state_dict()
    del weights["norm.weight"]
    weights["blocks.0.cdm.log_alpha"] = torch.zeros(8)
    weights["blocks.0.cdm.slot_init"] = torch.zeros(3, 16)
    weights["head.weight"] = weights["head.weight"] + 1
    assert refusal(saved(path, model, weights)).endswith(
        "missing: norm.weight; unexpected: blocks.0.cdm.log_alpha; "
        "wrong shape: blocks.0.cdm.slot_init (got [3, 16], expected [8, 16]); "
        "tied in the model but different in the file: embed.weight and head.weight"
    )


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ([1, 2], "expected a dict, got list"),
        ({"embed.weight": 1}, "under 'model_state'; the file holds embed.weight"),
        ({"model_state": {}}, "under 'config'"),
        ({"model_state": {}, "config": {"lr": 1}}, "no field of CDMConfigV2"),
        (
            {"model_state": {}, "config": {**asdict(CDMConfigV2()), "n_heads": "8"}},
            "config is not valid",
        ),
        ({"model_state": {}, "config": Namespace(K=8)}, "pickled argparse.Namespace"),
        ({"model_state": {}, "config": {}, "format_version": 3}, "format 3"),
    ],
)
def test_other_contents_get_one_line(contents, message, path):
    torch.save(contents, path)
    assert message in refusal(path)


def test_other_files_get_one_line(path):
    assert "No such file" in refusal(path)
    assert "directory" in refusal(path.parent)
    path.write_text("version 1\noid sha256:0\nsize 1\n")
    assert "damaged" in refusal(path)


@given(kept=st.floats(0, 0.99))
def test_a_file_cut_anywhere_is_called_damaged(path, kept):
    contents = saved(path, byte_model("cdm")).read_bytes()
    path.write_bytes(contents[: int(kept * len(contents))])
    assert "damaged" in refusal(path)


def test_a_flipped_bit_in_a_weight_is_noticed(path):
    model = byte_model("cdm")
    contents = bytearray(saved(path, model).read_bytes())
    contents[contents.index(model.embed.weight.detach().numpy().tobytes()) + 100] ^= 1
    path.write_bytes(contents)
    assert "damaged" in refusal(path)


# The fields that the authors' training scripts save. CDM's leave out `dropout`.
AUTHORS_FIELDS = {
    "cdm": "vocab_size d_model n_layers n_heads n_kv_heads d_ff K max_len entropy_reg",
    "conveyer": "vocab_size d_model n_heads n_layers d_ff max_seq_len dropout rope_theta belt_size "
    "front_conveyer_slots plan_horizon_stride tau_min tau_max tau_gamma gate_bias_init "
    "spawn_noise_std thought_noise_std use_thought_highway use_elastic_planning causal_belt_only "
    "grad_checkpointing",
}


def own_fields(config):
    return config.get("model", config)


def saved_with(path, name, change):
    """A tiny model, after saving it with `change` applied to the fields of its config."""
    model = byte_model(name)
    config = model.checkpoint_config()
    change(own_fields(config))
    torch.save({"model_state": model.state_dict(), "config": config}, path)
    return model


@pytest.mark.parametrize("name", AUTHORS_FIELDS)
def test_the_fields_that_the_authors_save_are_enough(name, path):
    def as_the_authors_do(fields):
        for field in fields.keys() - AUTHORS_FIELDS[name].split():
            del fields[field]
        fields.update(seq_len=256, n_params=1, architecture="CDM_V2", device="cuda", steps=9)

    model = saved_with(path, name, as_the_authors_do)
    assert_same_weights(type(model).from_checkpoint(path), model)


@pytest.mark.parametrize("name", RECIPES)
def test_no_absent_field_gives_another_model(name, path):
    harmless = " ".join(WITHOUT_EFFECT.values()).split()
    right = own_fields(byte_model(name).checkpoint_config())
    for field in right.keys() - harmless:
        model = saved_with(path, name, lambda fields, field=field: fields.pop(field))
        try:
            loaded = type(model).from_checkpoint(path)
        except CheckpointError as error:
            assert field in str(error)  # noqa: PT017
        else:
            assert own_fields(loaded.checkpoint_config()) == right


@pytest.mark.parametrize("name", RECIPES)
def test_the_weights_do_confirm_the_fields_that_are_left_to_them(name, path):
    model = byte_model(name)
    kind = type(getattr(model, "coupler", model).cfg).__name__
    for field in CONFIRMED_BY_WEIGHTS[kind].split():
        saved_with(
            path, name, lambda fields, field=field: fields.update({field: fields[field] * 2})
        )
        assert "does not fit" in refusal(path, type(model))


@pytest.mark.parametrize(
    ("name", "field", "misnamed"),
    [
        ("conveyer", "n_heads", "num_heads"),
        ("conveyer", "rope_theta", "rope-theta"),
        ("cdm", "n_heads", "num_heads"),
        ("cdm", "dropout", "dropout_p"),
        ("n-transformer", "nti_tau", "ntitau"),
    ],
)
def test_a_misnamed_field_is_refused(name, field, misnamed, path):
    model = saved_with(path, name, lambda fields: fields.update({misnamed: fields.pop(field)}))
    assert f"{field} (it has {misnamed})" in refusal(path, type(model))


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("config_in", ["metadata", "config.json"])
def test_a_safetensors_file_opens_with_its_ties(name, config_in, path):
    model = byte_model(name)
    config = json.dumps(model.checkpoint_config())
    path.with_name("config.json").write_text(config if config_in == "config.json" else "{}")
    save_model(model, str(path), {"config": config} if config_in == "metadata" else None)
    loaded = type(model).from_checkpoint(path)
    assert_same_weights(loaded, model)
    assert len(list(loaded.parameters())) == len(list(model.parameters()))


def test_an_unusable_safetensors_file_gets_one_line(path):
    save_model(byte_model("cdm"), str(path))
    assert "without a config" in refusal(path)
    path.with_name("config.json").write_text("K: 8")
    assert "not valid JSON" in refusal(path)
    path.write_bytes(path.read_bytes()[:-9])
    assert "damaged safetensors" in refusal(path)


def torch_opens_unzipped_files():
    """Torch 2.13 does so under ``weights_only=True``, and torch 2.16 refuses."""
    torch.save(True, file := io.BytesIO(), _use_new_zipfile_serialization=False)
    try:
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except pickle.UnpicklingError:
        return False


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.filterwarnings("error")
def test_every_pickle_protocol_opens_and_runs_no_code(protocol, zipped, path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(path.with_name("ran")),)

    model = byte_model("cdm")
    contents = {"model_state": model.state_dict(), "config": asdict(model.cfg)}
    contents["notes"] = ["é" * 70000, b"\xff", {1, 2}, 2**70, "torch", [str(n) for n in range(300)]]
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": zipped}
    torch.save(contents, path, **options)
    opens = zipped or torch_opens_unzipped_files()
    if opens:
        assert_same_weights(CDMLanguageModelV2.from_checkpoint(path), model)
    else:
        assert "old unzipped format" in refusal(path)
    torch.save({**contents, "extra": MakesAFolder()}, path, **options)
    assert ("mkdir, which is not safe to load" if opens else "old unzipped") in refusal(path)
    assert not path.with_name("ran").exists()


plain_values = st.recursive(
    st.none() | st.integers() | st.sampled_from(["a", "torch", "\n"]) | st.text(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
)


@given(value=plain_values)
def test_protocol_4_gives_back_what_was_saved(path, value):
    torch.save([value, torch.float16, value], path, pickle_protocol=4)
    assert read_contents(path) == [value, torch.float16, value]


def test_a_file_saved_without_checksums_opens(path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"a": torch.ones(2)}, path, pickle_protocol=4)
    finally:
        torch.serialization.set_crc32_options(True)
    assert read_contents(path)["a"].tolist() == [1, 1]
