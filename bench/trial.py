"""What every workload hands to the runner, and how its result is checked."""

import importlib
import os
import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import NamedTuple

import torch

from bench.rows import FORWARD


class Missing(Exception):
    """Why a contender cannot take part."""


class Trial(NamedTuple):
    run: Callable  # the call that is timed
    result: Callable  # -> the tensors that are checked, by name. It also warms `run` up.
    held_bytes: int | None = 0  # counts towards peak memory; None if the peak cannot be seen
    replayable: bool = False  # whether `run` is also timed from a CUDA graph


class Unchecked(NamedTuple):
    """An output that is not compared, but returned so that a compiler cannot skip its work."""

    value: object


class Standard(NamedTuple):
    """What a workload's contenders are held to."""

    result: dict
    tolerance: float  # on the relative RMS error: it stops a wrong computation from being timed
    moved_bytes: int | None = None  # the traffic that no implementation avoids

    def error_of(self, result):
        """The largest relative RMS error in `result`. Raises if that is over the tolerance."""
        errors = []
        for name, actual in result.items():
            expected = self.result[name]
            if actual.shape != expected.shape:
                raise AssertionError(f"{name} has the wrong shape, {list(actual.shape)}")
            gap = torch.linalg.vector_norm(actual.float() - expected.float())
            error = float(gap / torch.linalg.vector_norm(expected.float()).clamp_min(1e-20))
            if not error <= (self.tolerance if expected.is_floating_point() else 0):
                raise AssertionError(f"{name} is wrong, with a relative error of {error:.2g}")
            errors.append(error)
        return max(errors, default=0.0)


def original(module):
    """A module of the original models."""
    folder = os.environ.get("SLOTFUSE_ORIGINALS")
    if not folder:
        raise Missing("SLOTFUSE_ORIGINALS is not set")
    if folder not in sys.path:
        sys.path.insert(0, folder)
    return importlib.import_module(module)


def peer(module):
    """A module of another kernel library."""
    need_gpu()
    return _installed(module)


def cpu_peer(module):
    """A module of a library that computes on NumPy's arrays."""
    if torch.cuda.is_available():
        raise Missing("runs on a CPU only")
    return _installed(module)


def _installed(module):
    if find_spec(module.partition(".")[0]) is None:
        raise Missing("not installed")
    return importlib.import_module(module)


def need_gpu():
    if not torch.cuda.is_available():
        raise Missing("needs a GPU")


def one_pass(call, leaves, passes):
    """A function that returns the outputs of `call`, then for `BOTH` the gradients of `leaves`."""
    cotangents = []

    @torch.no_grad()
    def forward():
        return _checked(call())

    def forward_and_backward():
        outputs = _checked(call())
        tracked = [output for output in outputs if output.requires_grad]
        if not cotangents:
            cotangents.extend(map(_cotangent, tracked, range(len(tracked))))
        gradients = torch.autograd.grad(tracked, leaves, cotangents, allow_unused=True)
        return *[output.detach() for output in outputs], *gradients

    return forward if passes == FORWARD else forward_and_backward


def _cotangent(output, seed):
    generator = torch.Generator(output.device).manual_seed(1 + seed)
    return torch.randn(output.shape, generator=generator, device=output.device).to(output.dtype)


def _checked(outputs):
    outputs = outputs if isinstance(outputs, tuple | list) else [outputs]
    return [output for output in outputs if not isinstance(output, Unchecked)]


def size_in_bytes(values):
    return sum(x.nbytes for x in torch.utils._pytree.tree_leaves(values) if torch.is_tensor(x))
