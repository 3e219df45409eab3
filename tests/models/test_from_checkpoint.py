"""`from_checkpoint` on the authors' layouts and on the files of `slotfuse train`."""

from argparse import Namespace
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from slotfuse.models.cdm import CDMLanguageModelV2
from slotfuse.models.checkpoint import CheckpointError
from slotfuse.models.n_transformer import DummyDecoderOnlyLM, NTransformersModel
from slotfuse.training.recipes import RECIPES
from slotfuse.training.run import Run
from slotfuse.training.world import World

TINY = {"width": 16, "layers": 1, "batch_size": 2, "seq_len": 16}


def tiny(name):
    return RECIPES[name].build(replace(RECIPES[name].small, **TINY))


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
    model = tiny("cdm")
    loaded = CDMLanguageModelV2.from_checkpoint(str(saved(path, model)))
    assert loaded.cfg == model.cfg
    assert loaded.head.weight is loaded.embed.weight
    assert not loaded.training
    assert_same_weights(loaded, model)


def test_conveyer_opens_its_authors_layout(path):
    model = tiny("conveyer")
    config = {"model": {**asdict(model.cfg), "unknown": 1}, "train": {"d_model": 999}}
    torch.save({"model_state": model.state_dict(), "config": config}, path)
    loaded = type(model).from_checkpoint(path)
    assert loaded.cfg == model.cfg
    assert_same_weights(loaded, model)


def test_the_n_transformer_fills_the_callers_language_model(path):
    model = tiny("n-transformer")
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

    original = Original(CDMConfigV2(**asdict(tiny("cdm").cfg))).eval()
    tokens = torch.randint(256, (2, 9))
    loaded = CDMLanguageModelV2.from_checkpoint(saved(path, original))
    torch.testing.assert_close(loaded(tokens)[0], original(tokens)[0])


@pytest.mark.parametrize("name", RECIPES)
def test_the_training_commands_checkpoints_open(name, path):
    run = Run(RECIPES[name], TINY, World(torch.device("cpu")))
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
    model = tiny("cdm")
    weights = {rename(name): value for name, value in model.state_dict().items()}
    assert_same_weights(CDMLanguageModelV2.from_checkpoint(saved(path, model, weights)), model)


def test_half_precision_weights_open_in_float32(path):
    model = tiny("cdm").bfloat16()
    assert_same_weights(CDMLanguageModelV2.from_checkpoint(saved(path, model)), model.float())


def test_every_kind_of_misfit_is_named(path):
    model = tiny("cdm")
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
        ({"model_state": {}, "config": {"n_heads": "8"}}, "config is not valid"),
        ({"model_state": {}, "config": Namespace(K=8)}, "pickled argparse.Namespace"),
        ({"model_state": {}, "config": {}, "format_version": 2}, "format 2"),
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
    contents = saved(path, tiny("cdm")).read_bytes()
    path.write_bytes(contents[: int(kept * len(contents))])
    assert "damaged" in refusal(path)


def test_a_flipped_bit_in_a_weight_is_noticed(path):
    model = tiny("cdm")
    contents = bytearray(saved(path, model).read_bytes())
    contents[contents.index(model.embed.weight.detach().numpy().tobytes()) + 100] ^= 1
    path.write_bytes(contents)
    assert "damaged" in refusal(path)
