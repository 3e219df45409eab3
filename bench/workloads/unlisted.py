"""A workload and a row for each op of `slotfuse.testing` that has no workload of its own."""

from functools import partial

import torch

from bench.rows import BOTH, COMPILED_FALLBACK, FORWARD, UNTUNED, Row
from bench.workloads.op import Entry, Op, compiled_fallback, on_reference
from slotfuse.testing import case_named


def workload_of(case):
    def call(names, *values):
        return case.op(**dict(zip(names, values, strict=True)))

    def prepare(**inputs):
        return tuple(inputs), *inputs.values()

    return Op(
        case.name,
        lambda dtype, **sizes: case.inputs(torch.get_default_device(), dtype, **sizes),
        Entry(call, prepare),
        {
            "our fallback": partial(Entry, on_reference(call), prepare),
            COMPILED_FALLBACK: partial(compiled_fallback, call, prepare=prepare),
        },
        constants=case.constants,
        half_precision=case.toolkit == "triton",
    )


def row_of(name, tiny, compiled):
    case = case_named(name)
    passes = BOTH if set(case.activations) - set(case.constants) else FORWARD
    sizes = case.tiny if tiny else case.tiles[0]
    return Row(UNTUNED, name, dict(sizes), passes, without=() if compiled else (COMPILED_FALLBACK,))
