"""`linear_cross_entropy` and `swiglu`."""

import torch
import torch.nn.functional as F

import slotfuse
from bench.trial import Missing, peer
from bench.workloads.inputs import from_table
from bench.workloads.norms import liger
from bench.workloads.op import Entry, Op, baselines


def make_head(dtype, N, **sizes):
    """Every token is scored, since a contender may do less for one that is ignored."""
    names = "hidden weight targets"
    inputs = from_table("linear_cross_entropy", names, dtype, B=1, T=N, biased=False, **sizes)
    return inputs | {"hidden": inputs["hidden"][0], "targets": inputs["targets"][0].clamp_min(0)}


def plain_loss(hidden, weight, targets):
    return F.cross_entropy(F.linear(hidden, weight).float(), targets)


def torch_chunked_loss():
    if not hasattr(F, "linear_cross_entropy"):
        raise Missing("needs torch 2.13")
    options = torch.nn.LinearCrossEntropyOptions()
    return Entry(lambda *inputs: F.linear_cross_entropy(*inputs, options=options).float())


def liger_loss():
    """It sums the weight's gradient in float32 only when asked, which ours always does."""
    loss = liger().liger_fused_linear_cross_entropy
    return Entry(lambda *inputs: loss(*inputs, accum_dtype=torch.float32))


def make_halves(dtype, N, D):
    return from_table("swiglu", "gate up", dtype, B=1, T=N, D=D)


def make_product(dtype, N, D):
    return from_table("packed_swiglu", "product", dtype, B=1, T=N, D=D, padding=0)


def plain_swiglu(gate, up):
    return F.silu(gate) * up


def liger_packed():
    return Entry(peer("liger_kernel.ops").LigerFusedGateUpSiLUMulFunction.apply)


WORKLOADS = [
    Op(
        "linear_cross_entropy",
        make_head,
        Entry(slotfuse.linear_cross_entropy),
        baselines(Entry(plain_loss))
        | {"F.linear_cross_entropy": torch_chunked_loss, "Liger": liger_loss},
    ),
    Op(
        "swiglu",
        make_halves,
        Entry(slotfuse.swiglu),
        baselines(Entry(plain_swiglu)) | {"Liger": lambda: Entry(liger().liger_swiglu)},
    ),
    Op(
        "packed_swiglu",
        make_product,
        Entry(slotfuse.packed_swiglu),
        baselines(Entry(lambda product: plain_swiglu(*product.chunk(2, -1))))
        | {"Liger": liger_packed},
    ),
]
