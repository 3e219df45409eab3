"""`slotfuse train` in one process: what it prints, learns and refuses."""

import gc
import io
import math
import re
import sys
import weakref
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from replaying import ReplayedStep
from tiny_runs import MODELS, TINY, error_line, held_out_loss, train, trained

from slotfuse import use_backend
from slotfuse.cli import main
from slotfuse.training.recipes import RECIPES
from slotfuse.training.run import Run
from slotfuse.training.step import learning_rate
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
    update = run.training_step.update
    step = torch.enable_grad()(lambda: loss.copy_(update(windows)))
    replayed = torch.no_grad()(ReplayedStep(step, CPU.device, warmup=1).__call__)
    run.training_step.update = lambda batch: (windows.copy_(batch), replayed(), loss)[-1]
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


@pytest.mark.gpu
def test_a_captured_step_survives_generation():
    gpu, settings = World(torch.device("cuda", 0)), {"layers": 2}
    torch.compiler.reset()
    run, curve = Run(RECIPES["cdm"], settings, gpu, compiled=True), []
    for _ in range(3):
        curve += [run.advance() for _ in range(5)]
        run.sample(b"The ", 20)  # captures a graph of its own, and destroys it
        torch.cuda.empty_cache()
    expected = loss_curve("cdm", gpu, 15, settings)
    torch.testing.assert_close(torch.stack(curve).cpu(), expected, rtol=2e-2, atol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_runs_step_is_freed_without_the_collector(device):
    """Else its CUDA graph would be destroyed at any later moment, perhaps during a capture."""
    run = Run(RECIPES["cdm"], TINY, World(torch.device(device)), compiled=device != "cpu")
    gc.collect()  # PyTorch's first imports leave cycles of their own, which hold our frames
    for _ in range(5):
        run.advance()
    update = weakref.ref(run.training_step.update)
    gc.disable()
    try:
        del run
        assert update() is None
    finally:
        gc.enable()


def test_the_learning_rate_rises_to_its_peak_and_falls():
    assert [learning_rate(2.0, step) for step in (5, 50, 200)] == pytest.approx([0.2, 2.0, 1.0])


@pytest.mark.parametrize(
    "option", [{"batch_size": 10**15}, {"batch_size": 2**62}, {"width": 2**44}], ids=str
)
def test_running_out_of_memory_gets_one_line(option, capsys):
    assert train(**option) == 1
    assert "out of memory; lower --batch-size" in error_line(capsys)


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        torch.OutOfMemoryError("CUDA out of memory.\nTried to allocate"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
    ids=repr,
)
def test_a_checkpoint_too_large_for_memory_is_not_called_damaged(
    error, tmp_path, monkeypatch, capsys
):
    trained(tmp_path / "run.pt")
    monkeypatch.setattr(torch, "load", Mock(side_effect=error))
    assert train(resume=tmp_path / "run.pt") == 1
    assert "out of memory" in error_line(capsys)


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
        {"encoding": "utf-99"},
        {"encoding": "base64"},
        {"ticks": 2},
        {"save_every": 5},
    ],
    ids=str,
)
def test_a_bad_option_is_named_in_one_line(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        train(**option)
    assert f"--{next(iter(option)).replace('_', '-')}" in error_line(capsys)
