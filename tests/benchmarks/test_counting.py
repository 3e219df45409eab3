"""The counter of launches, bytes and memory, on work whose cost is known."""

import ctypes
import json

import pytest
import torch
import torch.nn.functional as F

import slotfuse
from bench import counts
from bench.counting import __main__ as command
from bench.counting import publish
from bench.counting.gpu import counting_as_on_a_gpu
from bench.counting.works import count
from slotfuse import extension
from slotfuse.testing import all_cases, as_tuple, case_named

MB = 2**20
SMALL_CDM = {"B": 2, "T": 8, "n_layers": 1, "vocab_size": 100, "d_model": 32, "d_ff": 32}
SMALL_CDM |= {"n_heads": 2, "n_kv_heads": 1}


def counted(work):
    with counting_as_on_a_gpu() as counting:
        work()
    return counting.count


def megabyte(dtype=torch.float32):
    return torch.empty(MB // dtype.itemsize // 256, 256, dtype=dtype)


def test_an_operator_moves_its_inputs_and_outputs_and_a_view_is_free():
    x, row = megabyte(), torch.empty(256)
    found = counted(lambda: (x.mT.mT[None] + row.expand_as(x), x[:0].exp(), torch.empty_like(x)))
    assert (+found.launches, found.total_moved) == ({"add": 1}, 2 * MB + 1024)


def test_the_peak_counts_what_was_there_and_forgets_what_is_freed():
    x, late = megabyte(), megabyte()

    def work():
        for _ in range(5):
            x.exp().exp()
        late.zero_()

    assert counted(work).peak_bytes == 4 * MB


def test_tensors_saved_for_the_backward_pass_are_in_the_peak():
    def chain(x):
        for _ in range(10):
            x = x.exp()

    assert counted(lambda: chain(megabyte())).peak_bytes == 2 * MB
    assert counted(lambda: chain(megabyte().requires_grad_())).peak_bytes == 11 * MB


def test_the_host_can_read_integers():
    with counting_as_on_a_gpu():
        assert (torch.arange(100_000) * 2).max().item() == 199_998


def test_a_derivative_scatters_in_place_as_it_does_unwatched():
    x, index = megabyte().requires_grad_(), torch.zeros(4, 1, dtype=torch.long)
    assert counted(lambda: x.gather(1, index).sum().backward()).launches["scatter_add_"] == 1


def test_autocast_casts_a_weight_once_and_widens_as_on_a_gpu():
    x, weight = megabyte(torch.bfloat16), torch.empty(256, 256, requires_grad=True)
    with counting_as_on_a_gpu() as counting, torch.autocast("cpu", torch.bfloat16):
        y = F.linear(F.linear(x, weight), weight)
        assert counting.count.launches == {"_to_copy": 1, "mm": 2}
        assert y.softmax(-1).dtype == y.pow(2).dtype == y.sum().dtype == torch.float32


def test_dropout_and_the_rms_norm_are_fused():
    x, norm = megabyte(), torch.nn.RMSNorm(256)
    found = counted(lambda: torch.nn.Dropout(0.1)(norm(x)))
    assert found.launches == {"_fused_rms_norm": 1, "native_dropout": 1}


@pytest.mark.parametrize(
    ("dtype", "masked", "kernel"),
    [
        (torch.bfloat16, False, "flash"),
        (torch.bfloat16, True, "efficient"),
        (None, False, "efficient"),
    ],
)
def test_attention_takes_the_kernel_that_a_gpu_would(dtype, masked, kernel):
    q, mask = torch.empty(2, 4, 64, 32, dtype=dtype), torch.zeros(64, 64, dtype=dtype)
    found = counted(lambda: F.scaled_dot_product_attention(q, q, q, mask if masked else None))
    assert found.launches == {f"_scaled_dot_product_{kernel}_attention": 1}


def test_every_call_of_an_op_shows_its_kernels_and_nothing_is_left_changed(device):
    x, weight = megabyte(), torch.empty(256)
    found = counted(lambda: [slotfuse.rms_norm(x, weight) for _ in range(4)])
    assert found.total_launches == 4
    assert all(name.startswith("triton norm.") for name in +found.launches)
    assert found.total_moved == pytest.approx(8 * MB, rel=0.01)

    assert x.is_cpu
    assert not x.is_cuda
    case = case_named("rms_norm")
    with slotfuse.use_backend("kernel"):
        case.check(case.inputs(device))


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs the kernels to run on the host")
@pytest.mark.parametrize(
    "case",
    [case for case in all_cases() if case.toolkit == "extension"],
    ids=lambda case: case.name,
)
def test_the_extension_launches_as_many_kernels_as_are_counted(case, cuda_sources):
    inputs = case.inputs("cpu", **case.tiny)

    def both_passes():
        for output in as_tuple(case.op(**case.leaves(inputs))):
            if output.requires_grad:
                output.sum().backward()

    launched = ctypes.c_int.in_dll(ctypes.CDLL(extension._load().__file__), "launch_count")
    launched.value = 0
    with slotfuse.use_backend("kernel"):
        both_passes()
    launches = counted(both_passes).launches
    assert sum(n for name, n in launches.items() if name.startswith("cuda ")) == launched.value > 0


def test_the_optimizer_adds_two_moments_to_the_peak():
    sizes = SMALL_CDM | {"vocab_size": 65536}
    without, full = (count("cdm-training", optimizer=each, **sizes) for each in (False, True))
    assert full.launches["_fused_adamw_"] == 1
    assert full.peak_bytes - without.peak_bytes == pytest.approx(2 * 4 * 65536 * 32, rel=0.02)


def test_a_token_costs_the_same_launches_after_any_prompt():
    short, long = (count("cdm-token", **SMALL_CDM | {"T": length}) for length in (4, 40))
    assert short.total_launches == long.total_launches > 0


@pytest.mark.slow
def test_the_originals_are_counted_within_5_percent_of_an_h100(originals):
    cdm, conveyer = (
        count(f"{name}-training", "original", optimizer=True) for name in ("cdm", "conveyer")
    )
    found = conveyer.total_launches, conveyer.peak_bytes, cdm.peak_bytes
    assert found == pytest.approx((24_905, 6.3e9, 10.7e9), rel=0.05)


def test_the_command_names_lines_and_what_it_cannot_count(capsys, monkeypatch):
    monkeypatch.delenv("SLOTFUSE_ORIGINALS", raising=False)
    sizes = ["--sizes", "B=2", "d=8", "J=8", "K=2", "vocab_size=8"]
    command.main(["n-transformer-step", "--of", "ours", "original", "--lines", *sizes])
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("n-transformer-step, ours: ")
    assert any(" heads.py:" in line for line in lines)
    assert lines[-1].endswith("original: not counted, since SLOTFUSE_ORIGINALS is not set")


def test_without_the_originals_the_tables_say_that_they_compare_with_plain(tmp_path, monkeypatch):
    monkeypatch.delenv("SLOTFUSE_ORIGINALS", raising=False)
    found = publish.counted([publish.Row("Small", "cdm-training", SMALL_CDM, headline=True)])
    (tmp_path / counts.FILE_NAME).write_text(json.dumps(found))
    ours, plain = (found["rows"][0]["counts"][name]["launches"] for name in ("ours", "plain"))
    table, note = counts.headline(tmp_path, "method.md")
    assert f"| Small | {ours:,} against {plain:,} |" in table
    assert "counted, not timed" in note
    assert "plain PyTorch" in note
    assert f"|  | plain | {plain:,} |" in counts.everything(tmp_path, "method.md")[1]
