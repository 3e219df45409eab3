"""What can be counted: the benchmarks' models at full size, with their dropout and noise on."""

from contextlib import nullcontext
from typing import NamedTuple

import torch

from bench.counting.gpu import counting_as_on_a_gpu
from bench.counting.operators import tensors_in
from bench.workloads import WORKLOADS
from slotfuse.models.cdm import CDMConfigV2
from slotfuse.models.conveyer import ConveyerConfig
from slotfuse.models.n_transformer import NTCfg

CONTENDERS = {
    "ours": "slotfuse",
    "patched": "slotfuse.patch",
    "original": "original",
    "plain": "plain",
}
TRAINING, FORWARD, TOKEN = "forward + backward", "forward", "one more token"
_NEW_TOKENS = 2  # a token's cost is the difference between this many and twice as many


class Work(NamedTuple):
    workload: str
    kind: str
    sizes: dict
    dtype: str = "bfloat16"  # by autocast in training, and otherwise that of the weights


_CDM = {"dropout": CDMConfigV2.dropout}
_CONVEYER = {"spawn_noise_std": ConveyerConfig.spawn_noise_std}
_FIELD = {"noise_eps": NTCfg.noise_eps}
WORKS = {
    "cdm-training": Work("CDM training", TRAINING, {"B": 32, "T": 256, **_CDM}),
    "cdm-token": Work("CDM generation", TOKEN, {"B": 1, "T": 32}),
    "conveyer-training": Work(
        "Conveyer training", TRAINING, {"B": 16, "T": 160, "ticks": 16, **_CONVEYER}
    ),
    "conveyer-token": Work("Conveyer generation", TOKEN, {"B": 1, "T": 32}),
    "qwen3-training": Work("Qwen3 training", TRAINING, {"B": 4, "T": 1024}),
    "n-transformer-step": Work("N-Transformer step", FORWARD, {"B": 32, **_FIELD}, "float32"),
    "n-transformer-training": Work(
        "N-Transformer training", TRAINING, {"B": 32, "T": 128, **_FIELD}
    ),
}


def count(
    name, contender="ours", *, dtype=None, optimizer=False, sampled=False, label=str, **sizes
):
    """The `Count` of one step of the work `name`, after a step that warms it up.

    Args:
        contender: One of `CONTENDERS`.
        dtype: The name of a dtype, in place of the work's own.
        optimizer: Whether a training step ends with fused AdamW.
        sampled: Whether a token comes from the default sampler of `generate`, and not greedily.
        label: As for `Counting`.
        sizes: In place of the work's own, such as ``B=8`` or ``n_layers=2``.
    """
    work = WORKS[name]
    workload, dtype = WORKLOADS[work.workload], getattr(torch, dtype or work.dtype)
    sizes = work.sizes | sizes | ({"new": _NEW_TOKENS} if work.kind == TOKEN else {})
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model, inputs = workload.make(**sizes)
        model, call = workload.variant(CONTENDERS[contender], model)
    if work.kind != TRAINING:
        model = model.to(dtype)
        inputs = {key: _cast(value, dtype) for key, value in inputs.items()}

    with counting_as_on_a_gpu(label) as counting:
        counting.hold([*model.parameters(), *tensors_in(inputs)])
        if work.kind == TRAINING:
            step = _training_step(lambda: call(model, **inputs), model, dtype, optimizer)
            return _second_of_two(counting, step)
        with torch.no_grad():
            if work.kind == FORWARD:
                return _second_of_two(counting, lambda: call(model, **inputs))
            return _one_token(counting, _sample if sampled else call, model, inputs["prompt"])


def _cast(value, dtype):
    return value.to(dtype) if torch.is_tensor(value) and value.is_floating_point() else value


def _training_step(loss, model, dtype, with_optimizer):
    optimizer = torch.optim.AdamW(model.parameters(), fused=True) if with_optimizer else None

    def step():
        with nullcontext() if dtype == torch.float32 else torch.autocast("cpu", dtype):
            value = loss()
        value.backward()
        if optimizer is not None:
            optimizer.step()
        model.zero_grad()

    return step


def _second_of_two(counting, step):
    step()
    counting.restart()
    step()
    return counting.count


def _sample(model, prompt, new):
    return getattr(model, "generate_fast", model.generate)(prompt, new)


def _one_token(counting, generate, model, prompt):
    counts = []
    for new in (2 * _NEW_TOKENS, _NEW_TOKENS, 2 * _NEW_TOKENS):  # the first run warms up
        counting.restart()
        generate(model, prompt=prompt, new=new)
        counts.append(counting.count)
    return counts[2].each_of(_NEW_TOKENS, counts[1])
