"""What is timed. A workload has `contenders`, and makes a `Standard` and a `Trial` for a row."""

from bench.workloads import cdm, conveyer, graphs, n_transformer, norms, slots

WORKLOADS = {
    workload.name: workload
    for family in (slots, norms, graphs, cdm, conveyer, n_transformer)
    for workload in family.WORKLOADS
}
