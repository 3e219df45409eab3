"""`--text` and `--encoding`: which bytes a run trains on."""

import hashlib
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny_runs import arguments, assert_same_state, error_line, train, trained

from slotfuse.cli import main
from slotfuse.training.corpus import Corpus

STORY = "The café closed.\n“Never mind,” she said.\n" * 4


@pytest.mark.parametrize(
    ("saved_as", "encoding", "line_end"),
    [
        ("utf-8", "utf-8", "\r\n"),
        ("utf-8", "utf-8", "\r"),
        ("utf-8-sig", "utf-8", "\n"),
        ("utf-16", "utf-16", "\r\n"),
        ("utf-16-be", "utf-16-be", "\n"),
        ("cp1252", "cp1252", "\r\n"),
    ],
)
def test_a_text_gives_the_same_bytes_however_it_was_saved(saved_as, encoding, line_end, tmp_path):
    (tmp_path / "text").write_text(STORY, saved_as, newline=line_end)
    text = Corpus([str(tmp_path / "text")], encoding, 8)
    assert text.sha256 == hashlib.sha256(STORY.encode()).hexdigest()


@pytest.mark.parametrize(
    ("contents", "encoding", "message"),
    [
        (None, None, "No such file"),
        (b"", None, "is empty"),
        (b"x" * 33, None, "has 33 bytes.*needs 34"),
        (STORY.encode("utf-16"), None, "is not utf-8.*--encoding"),
        (STORY.encode("cp1252"), None, "is not utf-8.*--encoding"),
        (("plain " * 20).encode("utf-16-le"), None, "null characters.*--encoding"),
        (STORY.encode(), "utf-16", "is not utf-16.*--encoding"),
    ],
    ids=range(7),
)
def test_an_unusable_text_gets_one_line(contents, encoding, message, tmp_path, capsys):
    if contents is not None:
        (tmp_path / "story.txt").write_bytes(contents)
    assert train(text=tmp_path / "story.txt", encoding=encoding) == 1
    assert re.search(f"story.txt.*{message}", error_line(capsys))


def test_several_files_are_all_read_and_resumed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        (tmp_path / name).write_text(name + STORY, "utf-16")
    unbroken = trained("unbroken.pt", text=("a", "b"), encoding="utf-16", steps=3)
    assert unbroken["text_sha256"] == hashlib.sha256(f"a{STORY}b{STORY}".encode()).hexdigest()
    assert main([*arguments(text="a", encoding="utf-16", save="run.pt"), "--text", "b"]) == 0
    assert_same_state(trained("run.pt", resume="run.pt", text=None, steps=3), unbroken)
    assert train(text=("a", "b"), encoding="utf-16", save="b") == 1


def test_a_small_last_file_is_trained_on_too(tmp_path):
    (tmp_path / "a").write_text("a" * 1000)
    (tmp_path / "b").write_text("b" * 50)
    text = Corpus([str(tmp_path / "a"), str(tmp_path / "b")], "utf-8", 4)
    for windows in (text.batch(0, 1, 500), text.held_out()):
        assert set(bytes(windows.flatten().tolist())) == set(b"ab")


@given(seq_len=st.integers(2, 40), spare=st.integers(0, 170), files=st.integers(1, 6))
def test_batches_never_touch_the_held_out_text(tmp_path, seq_len, spare, files):
    parts = torch.arange(2 * (seq_len + 1) + spare).tensor_split(files)
    for number, part in enumerate(parts):
        (tmp_path / str(number)).write_bytes(bytes(part.tolist()))
    text = Corpus([str(tmp_path / str(number)) for number in range(files)], "bytes", seq_len)
    batch, held_out = text.batch(0, 1, 500), text.held_out()
    assert batch.shape == (500, seq_len + 1)
    assert not torch.isin(batch, held_out).any()
    if files == 1:
        assert (batch.diff() == 1).all()
        assert (held_out.diff() == 1).all()
        assert batch.max() < held_out.min()
