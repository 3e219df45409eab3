"""`save_checkpoint` writes what `from_checkpoint` reads, and never damages an earlier file."""

import json
import os
from dataclasses import asdict

import pytest
import torch
from safetensors import safe_open
from small_models import byte_model
from test_from_checkpoint import assert_same_weights, refusal

from slotfuse.models import DummyDecoderOnlyLM, NTransformersModel
from slotfuse.training.recipes import RECIPES

each_format = pytest.mark.parametrize("file", ["model.pt", "model.safetensors"])


@each_format
@pytest.mark.parametrize("name", RECIPES)
def test_every_model_comes_back(name, file, tmp_path):
    model = byte_model(name)
    model.save_checkpoint(str(tmp_path / file))
    loaded = type(model).from_checkpoint(tmp_path / file)
    assert_same_weights(loaded, model)
    assert loaded.checkpoint_config() == model.checkpoint_config()
    assert len(list(loaded.parameters())) == len(list(model.parameters()))
    assert [path.name for path in tmp_path.iterdir()] == [file]


def test_the_layouts_are_the_authors_and_plain_safetensors(tmp_path):
    model = byte_model("cdm")
    model.save_checkpoint(tmp_path / "model.pt")
    contents = torch.load(tmp_path / "model.pt")
    assert contents["config"] == asdict(model.cfg)
    assert contents["model_state"].keys() == model.state_dict().keys()
    model.save_checkpoint(tmp_path / "model.safetensors")
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        assert json.loads(file.metadata()["config"]) == asdict(model.cfg)


@each_format
def test_another_language_model_is_passed_again(file, tmp_path):
    model = byte_model("n-transformer")
    model.lm = DummyDecoderOnlyLM(16, 256)
    model.save_checkpoint(tmp_path / file)
    loaded = NTransformersModel.from_checkpoint(tmp_path / file, DummyDecoderOnlyLM(16, 256))
    assert_same_weights(loaded, model)
    assert "holds a n-transformer model, not a cdm model" in refusal(tmp_path / file)


@each_format
@pytest.mark.parametrize("failure", [OSError("No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_earlier_file(file, failure, tmp_path, monkeypatch):
    def fail(descriptor):
        raise failure

    byte_model("cdm").save_checkpoint(tmp_path / file)
    before = (tmp_path / file).read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(failure)):
        byte_model("cdm").save_checkpoint(tmp_path / file)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_a_link_and_the_permissions_of_its_file_stay(tmp_path):
    target, link, model = tmp_path / "private.pt", tmp_path / "latest.pt", byte_model("cdm")
    target.touch(0o600)
    link.symlink_to(target)
    model.save_checkpoint(link)
    assert link.is_symlink()
    assert target.stat().st_mode & 0o777 == 0o600
    assert_same_weights(type(model).from_checkpoint(target), model)


def test_what_cannot_be_saved_is_refused(tmp_path):
    for path in (tmp_path, tmp_path / "absent" / "model.pt"):
        with pytest.raises(ValueError, match="must name a file in an existing folder"):
            byte_model("cdm").save_checkpoint(path)
    with pytest.raises(ValueError, match="sharded or on the meta device"):
        byte_model("cdm").to("meta").save_checkpoint(tmp_path / "model.pt")
    assert not list(tmp_path.iterdir())
