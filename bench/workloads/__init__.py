"""What is timed. A workload has `contenders`, and makes a `Standard` and a `Trial` for a row."""

from bench.workloads import (
    cdm,
    conveyer,
    graphs,
    losses,
    n_transformer,
    norms,
    qwen,
    slots,
    unlisted,
)
from slotfuse.testing import all_cases

WORKLOADS = {
    workload.name: workload
    for family in (slots, norms, losses, graphs, cdm, conveyer, n_transformer, qwen)
    for workload in family.WORKLOADS
}
UNLISTED = {
    case.name: unlisted.workload_of(case) for case in all_cases() if case.name not in WORKLOADS
}
WORKLOADS |= UNLISTED


def rows_of(selection, device_type):
    rows = list(selection.rows[device_type]())
    if selection.unlisted:
        tiny = selection.unlisted == "tiny"
        compiled = device_type == "cuda" and not tiny  # for a CPU, compiling takes seconds a graph
        rows += [unlisted.row_of(name, tiny, compiled) for name in UNLISTED]
    return rows
