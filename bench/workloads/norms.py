"""The norms and the rotary embedding. Their originals are Conveyer's."""

from types import SimpleNamespace

import torch.nn.functional as F

import slotfuse
from bench.plain import ops as plain
from bench.plain.ops import EPS
from bench.trial import original, peer
from bench.workloads.inputs import make_add_norm, make_norm, make_norm_rope, make_rope
from bench.workloads.op import Entry, Op, baselines


def original_norm():
    forward = original("conveyer.model").RMSNorm.forward
    return lambda x, weight: forward(SimpleNamespace(weight=weight, eps=EPS), x)


def torch_norm(x, weight):
    return F.rms_norm(x, x.shape[-1:], weight, EPS)


def liger():
    return peer("liger_kernel.transformers.functional")


def liger_norm():
    norm = liger().liger_rms_norm
    return lambda x, weight: norm(x, weight, EPS)


def liger_add_norm():
    add_norm = liger().liger_fused_add_rms_norm
    return Entry(lambda x, residual, weight: add_norm(x, residual, weight, EPS, in_place=False))


def after_adding(norm):
    def function(x, residual, weight):
        total = x + residual
        return norm(total, weight), total

    return Entry(function)


def heads_first(rotate):
    """`rotate`, which takes and returns ``[B, H, T, D]``, on views of our layout."""

    def function(q, k, cos, sin):
        q, k = rotate(q.transpose(1, 2), k.transpose(1, 2), cos, sin)
        return q.transpose(1, 2), k.transpose(1, 2)

    return function


def one_by_one(rotate):
    return heads_first(lambda q, k, cos, sin: (rotate(q, cos, sin), rotate(k, cos, sin)))


def original_rope():
    return one_by_one(original("conveyer.model").apply_rope)


def liger_rope():
    return heads_first(liger().liger_rope)


def doubled_tables(q, k, cos, sin, **weights):
    return q, k, cos.repeat(1, 2)[None], sin.repeat(1, 2)[None], *weights.values()


def in_turn(norm, rope):
    def function(q, k, cos, sin, q_weight, k_weight):
        return rope(norm(q, q_weight), norm(k, k_weight), cos, sin)

    return function


def norm_rope(q, k, cos, sin, q_weight, k_weight):
    return slotfuse.rms_norm_rope(q, k, q_weight, k_weight, cos, sin, eps=EPS)


WORKLOADS = [
    Op(
        "rms_norm",
        make_norm,
        Entry(lambda x, weight: slotfuse.rms_norm(x, weight, EPS)),
        baselines(Entry(plain.rms_norm), lambda: Entry(original_norm()))
        | {"F.rms_norm": lambda: Entry(torch_norm), "Liger": lambda: Entry(liger_norm())},
    ),
    Op(
        "add_rms_norm",
        make_add_norm,
        Entry(lambda x, residual, weight: slotfuse.add_rms_norm(x, residual, weight, EPS)),
        baselines(after_adding(plain.rms_norm), lambda: after_adding(original_norm()))
        | {"F.rms_norm": lambda: after_adding(torch_norm), "Liger": liger_add_norm},
        rereads=("residual", "weight"),
    ),
    Op(
        "rope",
        make_rope,
        Entry(slotfuse.rope),
        baselines(Entry(one_by_one(plain.rotate)), lambda: Entry(original_rope()))
        | {"Liger": lambda: Entry(liger_rope(), doubled_tables)},
        constants=("cos", "sin"),
        rereads=("cos", "sin"),
    ),
    Op(
        "rms_norm_rope",
        make_norm_rope,
        Entry(norm_rope),
        baselines(
            Entry(in_turn(plain.rms_norm, one_by_one(plain.rotate))),
            lambda: Entry(in_turn(original_norm(), original_rope())),
        )
        | {"Liger": lambda: Entry(in_turn(liger_norm(), liger_rope()), doubled_tables)},
        constants=("cos", "sin"),
    ),
]
