"""Both scans, split along T over gloo processes on this machine, against the definition."""

import os
from datetime import timedelta
from functools import partial

import pytest
import torch
from torch import distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

from slotfuse import use_backend
from slotfuse.testing import seeded_cotangents
from slotfuse.testing.slots import GSA, SCAN


def check_split(case, lengths, device, wrap=lambda op: op, **sizes):
    rank = dist.get_rank()
    mine = slice(sum(lengths[:rank]), sum(lengths[: rank + 1]))
    torch.manual_seed(0)
    inputs = case.inputs(device, T=sum(lengths), M=3, **sizes)
    if case is SCAN:
        inputs["gates"][:, -2, 0] = 1
    states = {"initial_state"} if case is SCAN else {"keys", "values"}
    tokens = [name for name in case.batched if name not in states]
    expected = case.expected(inputs)
    whole = seeded_cotangents([x for name, x in expected.items() if name.startswith("output")])

    def cotangents(outputs):  # every rank returns the final state, so they share its gradient
        parts = [whole[0][:, mine], *(x / len(lengths) for x in whole[1:])]
        return [part.to(output) for part, output in zip(parts, outputs, strict=True)]

    local = inputs | {name: inputs[name][:, mine] for name in tokens}
    actual = case.run(local, wrap(partial(case.op, group=dist.group.WORLD)), cotangents)
    for name in sorted(states & inputs.keys()):
        dist.all_reduce(actual[f"d_{name}"])
    for name in ("output 0", *(f"d_{name}" for name in tokens)):
        expected[name] = expected[name][:, mine]
    case.judge(local, actual, expected)


def check_refusals(ranks):
    inputs = SCAN.inputs("cpu", B=1, T=2 * ranks)
    with pytest.raises(ValueError, match="cu_seqlens or group, got both"):
        SCAN.op(**inputs, cu_seqlens=torch.tensor([0, 2]), group=dist.group.WORLD)
    sharded = distribute_tensor(inputs["values"], init_device_mesh("cpu", (ranks,)), [Shard(1)])
    with pytest.raises(TypeError, match="values must be a local tensor, got a DTensor"):
        SCAN.op(**inputs | {"values": sharded})


def run_rank(rank, splits, store, device, compiled):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    torch.set_num_threads(1)
    ranks, timeout = len(splits[0]), timedelta(minutes=3)
    dist.init_process_group("gloo", f"file://{store}", timeout, ranks, rank)
    wrap = (
        partial(torch.compile, fullgraph=True, backend="aot_eager") if compiled else lambda op: op
    )
    with use_backend("reference"):
        for lengths in splits:
            for state in ("each", "shared", None)[: 1 if compiled else 3]:
                check_split(SCAN, lengths, device, wrap, state=state)
                check_split(GSA, lengths, device, wrap, state=state)
            check_split(GSA, lengths, device, wrap, H=4, G=2, per_head=True, before=False)
    with use_backend("kernel"):
        check_split(SCAN, splits[-1], device, wrap)
        check_split(GSA, splits[-1], device, wrap)
    check_refusals(ranks)
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("splits", "compiled"),
    [
        pytest.param([(20, 37), (0, 5), (4, 1)], False, id="two ranks"),
        pytest.param([(17, 0, 18), (2, 1, 3)], False, id="three ranks", marks=pytest.mark.slow),
        pytest.param([(3, 3)], True, id="compiled", marks=pytest.mark.slow),
    ],
)
def test_a_split_scan_equals_the_whole(splits, compiled, device, tmp_path):
    arguments = (splits, tmp_path / "store", device, compiled)
    torch.multiprocessing.spawn(run_rank, arguments, nprocs=len(splits[0]))
