"""`slotfuse generate`."""

import io
import shutil

import pytest
import torch
from tiny_runs import MODELS, error_line, train

from slotfuse.cli import main
from slotfuse.cli.generate import printable
from slotfuse.models import CDMLanguageModelV2
from slotfuse.training.recipes import RECIPES


def generate(path, *options):
    return main(["generate", str(path), "--device", "cpu", "--prompt", "Hé", *options])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("generate") / "run.pt"
    assert train(save=path) == 0
    return path


@pytest.mark.parametrize("name", MODELS)
def test_it_prints_what_the_model_generates_without_the_training_text(name, tmp_path, capsys):
    text, path = tmp_path / "text.txt", tmp_path / "run.pt"
    shutil.copy(__file__, text)
    assert train(name, text=(text,), save=path) == 0
    text.unlink()
    capsys.readouterr()
    options = "--max-new 20 --temperature 0.9 --top-k 30 --top-p 0.8 --seed 3"
    assert generate(path, *options.split()) == 0
    prompt = torch.tensor([list("Hé".encode())])
    tokens = RECIPES[name].load(path).generate(prompt, 20, 0.9, 30, top_p=0.8, seed=3)
    expected = bytes(tokens[0].tolist()).decode(errors="replace")
    assert capsys.readouterr().out == printable(expected) + "\n"


def test_whole_characters_appear_as_they_come_and_control_codes_do_not(saved, monkeypatch):
    shown, screen = [], io.StringIO()

    def stream(*arguments, **options):
        for byte in "ü\x1b".encode():
            yield torch.tensor([byte])
            shown.append(screen.getvalue())

    monkeypatch.setattr(CDMLanguageModelV2, "stream", stream)
    monkeypatch.setattr("sys.stdout", screen)
    assert generate(saved) == 0
    assert shown == ["Hé", "Héü", "Héü?"]


def test_it_stops_at_an_end_token(saved, capsys):
    assert generate(saved, "--end-token", *map(str, range(256))) == 0
    assert len(capsys.readouterr().out) <= len("Hé?\n")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--prompt", ""], "--prompt must hold"),
        (["--top-p", "2"], "top_p must be from 0 to 1"),
        (["--temperature", "-1"], "temperature must be"),
        (["--end-token", "256"], "end_token must be in [0, 256)"),
        (["--max-new", str(10**15)], "lower --max-new"),
    ],
)
def test_bad_options(saved, options, message, capsys):
    assert generate(saved, *options) == 1
    assert message in error_line(capsys)


def test_files_that_it_cannot_use(tmp_path, capsys):
    assert generate(tmp_path / "missing.pt") == 1
    assert "missing.pt" in error_line(capsys)
    torch.save({"model_state": {}, "config": {}}, tmp_path / "theirs.pt")
    assert generate(tmp_path / "theirs.pt") == 1
    assert "its tokenizer is unknown" in error_line(capsys)
