"""The ops' inputs. They come from `slotfuse.testing`, at the sizes that a row names.

Each maker takes a dtype and a row's sizes, and returns the inputs in the order that the
contenders take them, on the default device.
"""

from dataclasses import replace

import torch

import slotfuse
from slotfuse.testing import case_named


def from_table(case_name, names, dtype, *, also_in_dtype=(), **sizes):
    """The case's inputs called `names`, with None for those that these sizes leave out."""
    case = case_named(case_name)
    case = replace(case, activations=(*case.activations, *also_in_dtype))
    inputs = case.inputs(torch.get_default_device(), dtype, **sizes)
    return {name: inputs.get(name) for name in names.split()}


def make_logits(dtype, **sizes):
    return from_table("slot_gates", "route_logits eta_logits", dtype, spread=1, **sizes)


def _sequences(T, packed):
    """The sizes of a scan from no state, over `packed` sequences of random lengths if given."""
    sizes = {"T": T, "state": None, "routed": True}
    if packed is not None:
        cuts = (1 + torch.randperm(T - 1)[: packed - 1]).sort().values
        sizes["offsets"] = (0, *cuts.tolist(), T)
    return sizes


def make_scan(dtype, T, packed=None, **sizes):
    sizes |= _sequences(T, packed)
    return from_table("gated_scan", "gates values cu_seqlens", dtype, **sizes)


def make_attention(dtype, B, T, D, **sizes):
    return from_table("slot_attention", "q k v", dtype, B=B * T, Dk=D, Dv=D, **sizes)


def make_gated_attention(dtype, T, D, packed=None, **sizes):
    sizes |= _sequences(T, packed) | {"Dk": D, "Dv": D}
    return from_table("gated_slot_attention", "q k v write log_keep cu_seqlens", dtype, **sizes)


def _rows(case_name, names, dtype, N, D):
    inputs = from_table(case_name, names, dtype, also_in_dtype=names.split(), B=1, T=N, D=D)
    return {name: x.flatten(0, 1) if x.dim() == 3 else x for name, x in inputs.items()}


def make_norm(dtype, N, D):
    return _rows("rms_norm", "x weight", dtype, N, D)


def make_add_norm(dtype, N, D):
    return _rows("add_rms_norm", "x residual weight", dtype, N, D)


def _rotated(case_name, weights, dtype, T, **sizes):
    names = " ".join(["q k cos sin", *weights])
    inputs = from_table(case_name, names, dtype, also_in_dtype=weights, T=T, **sizes)
    return inputs | {table: inputs[table][:T] for table in ("cos", "sin")}


def make_rope(dtype, **sizes):
    return _rotated("rope", (), dtype, **sizes)


def make_norm_rope(dtype, **sizes):
    return _rotated("rms_norm_rope", ("q_weight", "k_weight"), dtype, **sizes)


def make_belt(dtype, B, S, D):
    """The dtypes are those that autocast gives the original's belt."""
    names = "e m shift_prob expand e_spawn m_spawn front_slots"
    return from_table("belt_shift", names, dtype, B=B, S=S, D=D, F=S // 4, clamp=False)


def make_features(dtype, **sizes):
    return from_table("knn", "features k", dtype, ties=True, **sizes)


def make_graph(**sizes):
    return {"graph": slotfuse.knn_graph(**make_features(**sizes))}


def make_field(**sizes):
    inputs = make_features(**sizes)
    return {"graph": slotfuse.knn_graph(**inputs), "x": inputs["features"]}


def make_weighted(**sizes):
    adjacency = make_graph(**sizes)["graph"].adjacency()
    return {"adjacency": adjacency * torch.rand_like(adjacency)}
