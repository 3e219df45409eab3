"""`slotfuse train` in one process: what it prints, learns and refuses."""

import io
import math
import re
import sys
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from replaying import ReplayedStep
from tiny_runs import MODELS, TINY, error_line, held_out_loss, train, trained

from slotfuse import use_backend
from slotfuse.cli import main
from slotfuse.training.recipes import RECIPES
from slotfuse.training.run import Run
from slotfuse.training.step import learning_rate
from slotfuse.training.text import Text
from slotfuse.training.world import World

CPU = World(torch.device("cpu"))
STEPS = {"cdm": 50, "conveyer": 200, "n-transformer": 100}


def loss_curve(model, world, steps, settings=TINY, **options):
    run = Run(RECIPES[model], settings, world, **options)
    return torch.stack([run.advance() for _ in range(steps)]).cpu()


@pytest.mark.parametrize("model", MODELS)
def test_learns_a_text_and_continues_it(model, tmp_path, capsys):
    (tmp_path / "text").write_text("abcdefg " * 200)
    options = {"width": 32, "batch_size": 16, "seq_len": 8, "lr": 0.01, "steps": STEPS[model]}
    options |= {"prompt": "abcdefg abc", "sample_bytes": 9}
    assert train(model, text=tmp_path / "text", **options) == 0
    out, err = capsys.readouterr()
    assert re.search(r"^device +cpu .*float32$", out, re.M)
    assert re.search(r"^backend +PyTorch reference \(the tensors are on cpu", out, re.M)
    losses = re.findall(r"^step \d+/\d+, loss (\S+), [\d,]+ tokens/s$", out, re.M)
    assert float(losses[-1]) < float(losses[0]) / 4
    assert held_out_loss(out) < 0.2
    assert out.endswith("sample:\nabcdefg abcdefg abcd\n")
    assert err == ""


@pytest.mark.parametrize("model", MODELS)
def test_an_untrained_model_scores_as_a_guess_and_prints_no_control_codes(model, capsys):
    assert train(model, steps=1, seq_len=2, text=None, sample_bytes=40, prompt="é\x1b[2J") == 0
    out = capsys.readouterr().out
    assert held_out_loss(out) == pytest.approx(math.log(256), abs=0.1)
    assert "sample:\né?[2J" in out
    assert all(character.isprintable() or character in "\n\t" for character in out)


@pytest.mark.parametrize("model", MODELS)
def test_the_full_size_has_the_authors_settings(model):
    recipe = RECIPES[model]
    with torch.device("meta"):
        built = recipe.build(recipe.full)
    config = built.coupler.cfg if model == "n-transformer" else built.cfg
    differing = {
        name for name, value in vars(type(config)()).items() if vars(config)[name] != value
    }
    assert differing - {"max_len", "max_seq_len", "d"} == {"vocab_size"}


@pytest.mark.parametrize("model", MODELS)
def test_the_full_size_runs_under_bf16_autocast(model, tmp_path, monkeypatch, capsys):
    options = {"size": "full", "batch_size": 1, "seq_len": 4, "sample_bytes": 3}
    options["text"] = tmp_path / "text"
    options["text"].write_text("abcdefg " * 8)
    assert train(model, **options) == 0
    in_float32 = held_out_loss(capsys.readouterr().out)
    monkeypatch.setattr("slotfuse.training.step.gpu_obstacle", lambda device: None)
    assert train(model, **options) == 0
    assert held_out_loss(capsys.readouterr().out) == pytest.approx(in_float32, abs=0.02)


def test_a_terminal_gets_a_bar(monkeypatch, capsys):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    assert train() == 0
    assert re.search(r"\rstep 2/2 \|.+\| .*loss \d\.\d+, [\d,]+ tokens/s", terminal.getvalue())
    assert "step 2/2" not in capsys.readouterr().out


def test_the_seed_decides_the_run(tmp_path):
    first, again, other = (
        trained(tmp_path / "run.pt", seed=seed)["model_state"]["embed.weight"] for seed in (1, 1, 2)
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_the_kernels_follow_the_fallback():
    with use_backend("kernel"):
        device = torch.device("cuda", 0) if torch.cuda.is_available() else CPU.device
        settings = {**TINY, "batch_size": 1, "lr": 0.5}
        on_kernels = loss_curve("cdm", World(device), 2, settings)
    tolerance = 1e-2 if device.type == "cuda" else 1e-5
    torch.testing.assert_close(
        on_kernels, loss_curve("cdm", CPU, 2, settings), rtol=tolerance, atol=0
    )


@pytest.mark.parametrize("model", MODELS)
def test_a_step_can_be_replayed_without_python(model):
    """As under capture: no host reads, and new batches, rates and noise still take effect."""
    settings = {**TINY, "lr": 0.1, "ticks": 2}
    run = Run(RECIPES[model], settings, CPU)
    windows, loss = torch.zeros(4, 17, dtype=torch.long), torch.zeros(())
    update = run.training_step._update
    step = torch.enable_grad()(lambda: loss.copy_(update(windows)))
    replayed = torch.no_grad()(ReplayedStep(step, CPU.device, warmup=1).__call__)
    run.training_step._take = lambda batch: (windows.copy_(batch), replayed(), loss)[-1]
    curve = torch.stack([run.advance() for _ in range(5)])
    torch.testing.assert_close(curve, loss_curve(model, CPU, 5, settings), rtol=1e-5, atol=0)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_compiling_keeps_the_loss_curve(model, compiler, monkeypatch):
    if compiler == "aot_eager":
        whole_compile = partial(torch.compile, backend=compiler)
        monkeypatch.setattr(torch, "compile", lambda f, options, **kw: whole_compile(f, **kw))
    settings = {**TINY, "lr": 0.1, "ticks": 2}
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        compiled = loss_curve(model, CPU, 6, settings, compiled=True)
    torch.testing.assert_close(compiled, loss_curve(model, CPU, 6, settings), rtol=1e-4, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("model", MODELS)
def test_a_captured_step_keeps_the_loss_curve(model):
    gpu, settings = World(torch.device("cuda", 0)), {"layers": 2, "ticks": 3}
    torch.compiler.reset()
    captured = loss_curve(model, gpu, 30, settings, compiled=True)
    torch.testing.assert_close(captured, loss_curve(model, gpu, 30, settings), rtol=2e-2, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("model", MODELS)
def test_a_gpu_gets_the_full_model_and_never_waits_in_a_step(model, capsys):
    assert main(["train", model, "--steps", "20", "--sample-bytes", "20"]) == 0
    out = capsys.readouterr().out
    assert f"width {RECIPES[model].full.width}," in out
    assert "bf16 autocast" in out
    assert "Triton kernels" in out
    assert held_out_loss(out) < 4.5

    run = Run(RECIPES[model], {}, World(torch.device("cuda", 0)))
    run.advance()
    torch.cuda.set_sync_debug_mode("error")
    try:
        run.advance()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_the_learning_rate_rises_to_its_peak_and_falls():
    assert [learning_rate(2.0, step) for step in (5, 50, 200)] == pytest.approx([0.2, 2.0, 1.0])


@given(seq_len=st.integers(2, 40), spare=st.integers(0, 170), step=st.integers(1, 10**6))
def test_batches_never_touch_the_held_out_text(tmp_path, seq_len, spare, step):
    (tmp_path / "text").write_bytes(bytes(range(2 * (seq_len + 1) + spare)))
    text = Text(str(tmp_path / "text"), seq_len)
    batch, held_out = text.batch(0, step, 500), text.held_out()
    assert batch.shape == (500, seq_len + 1)
    assert (batch.diff() == 1).all()
    assert (held_out.diff() == 1).all()
    assert batch.max() < held_out.min()


@pytest.mark.parametrize(
    ("contents", "message"),
    [(None, "No such file"), (b"", "is empty"), (b"x" * 33, "has 33 bytes.*needs 34")],
)
def test_an_unusable_text_gets_one_line(contents, message, tmp_path, capsys):
    if contents is not None:
        (tmp_path / "story.txt").write_bytes(contents)
    assert train(text=tmp_path / "story.txt") == 1
    assert re.search(f"story.txt.*{message}", error_line(capsys))


def test_an_impossible_setup_gets_one_line(capsys):
    assert train(fsdp=True) == 1
    assert "--fsdp needs torchrun" in error_line(capsys)
    assert train(device="cuda:99") == 1
    assert "no device cuda:99" in error_line(capsys)


@pytest.mark.parametrize(
    "option",
    [
        {"steps": 0},
        {"steps": "1e3"},
        {"batch_size": -1},
        {"seq_len": 1},
        {"width": 24},
        {"lr": "nan"},
        {"lr": "0,001"},
        {"seed": 2**64},
        {"device": "tpu"},
        {"text": ""},
        {"ticks": 2},
        {"save_every": 5},
    ],
    ids=str,
)
def test_a_bad_option_is_named_in_one_line(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        train(**option)
    assert f"--{next(iter(option)).replace('_', '-')}" in error_line(capsys)
