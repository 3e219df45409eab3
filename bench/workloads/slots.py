"""The slot memory's ops."""

from itertools import pairwise

import torch
import torch.nn.functional as F

import slotfuse
from bench.rows import COMPILED_FALLBACK
from bench.trial import Missing, original, peer
from bench.workloads.inputs import make_attention, make_gated_attention, make_logits, make_scan
from bench.workloads.op import Entry, Op, baselines, compiled, compiled_fallback

_LONGEST_ORIGINAL_SCAN = 4096


def plain_gates(route, eta):
    write = route.float().softmax(-1) * eta.float().sigmoid()
    return write, torch.log1p(-write)


def _unpacked(cu_seqlens):
    if cu_seqlens is not None:
        raise Missing("takes no packed sequences")


def scan(gates, values, cu_seqlens):
    return slotfuse.gated_scan(gates, values, cu_seqlens=cu_seqlens)[0]


def _spans(length, cu_seqlens):
    return pairwise([0, length] if cu_seqlens is None else cu_seqlens.tolist())


def plain_scan(gates, values, cu_seqlens):
    written = gates[..., None] * values[:, :, None]  # [B, T, M, D]
    written, keep, states = written.unbind(1), (1 - gates[..., None]).unbind(1), []
    for start, end in _spans(len(written), cu_seqlens):
        state = torch.zeros_like(written[0])
        for t in range(start, end):
            states.append(state)
            state = keep[t] * state + written[t]
    return torch.stack(states, 1).to(values.dtype)


def original_scan():
    loop = original("cdm_model_v2").CompetitiveDockingMemory._sequential_scan

    def prepare(gates, values, cu_seqlens):
        _unpacked(cu_seqlens)
        if values.shape[1] > _LONGEST_ORIGINAL_SCAN:
            raise Missing("not run at this length: its backward pass is quadratic in T")
        return gates, values

    def function(gates, values):
        written = gates[..., None] * values[:, :, None]
        keep = (1 - gates[..., None]).expand_as(written)
        return loop(keep, written, written.new_zeros(written[:, 0].shape))

    return Entry(function, prepare)


def _expanded(gates, values):
    """The gates and what they write as ``[B, T, M * D]``: the scan peers have no slots."""
    gates = gates[..., None].expand(-1, -1, -1, values.shape[-1])
    return gates.flatten(2), (gates * values[:, :, None]).flatten(2).to(values.dtype)


def _states_before(states_after, inputs):
    before = F.pad(states_after[:, :-1], (0, 0, 1, 0))
    if inputs["cu_seqlens"] is not None:
        before = before.index_fill(1, inputs["cu_seqlens"][:-1], 0)
    return before.unflatten(2, (inputs["gates"].shape[-1], -1))


def fla_scan(name, packs):
    hgrn = getattr(peer("fla.ops.hgrn"), name)

    def prepare(gates, values, cu_seqlens):
        if not packs:
            _unpacked(cu_seqlens)
        gates, written = _expanded(gates, values)
        packing = {"cu_seqlens": cu_seqlens} if packs else {}
        return written, torch.log1p(-gates).to(values.dtype), packing

    return Entry(lambda x, g, packing: hgrn(x, g, **packing)[0], prepare, _states_before)


def accelerated_scan():
    def prepare(gates, values, cu_seqlens):
        _unpacked(cu_seqlens)
        if values.shape[1] not in [2**power for power in range(5, 17)]:
            raise Missing("needs T to be a power of two from 32 to 65,536")
        gates, written = _expanded(gates, values)
        return (1 - gates).to(values.dtype).mT.contiguous(), written.mT.contiguous()

    # Its CUDA kernel, because its Triton backward reads out of bounds at these shapes.
    function = peer("accelerated_scan.warp").scan
    return Entry(function, prepare, lambda states, inputs: _states_before(states.mT, inputs))


def plain_attention(q, k, v):
    """As CDM does it: one query per token, with the grouped heads repeated."""
    k, v = (x.transpose(1, 2).repeat_interleave(q.shape[1] // x.shape[2], 1) for x in (k, v))
    return F.scaled_dot_product_attention(q[:, :, None], k, v)[:, :, 0]


def fusible_attention(q, k, v):
    """Products and sums alone, which the compiler can fuse."""
    grouped = q.unflatten(1, (k.shape[2], -1))[:, None].float()  # [N, 1, G, H / G, D]
    weights = ((grouped * k[:, :, :, None]).sum(-1, keepdim=True) * q.shape[-1] ** -0.5).softmax(1)
    return (weights * v[:, :, :, None]).sum(1).flatten(1, 2).to(q.dtype)


def gated_attention(q, k, v, write, log_keep, cu_seqlens):
    # FLA can only read after the write, so all contenders do.
    return slotfuse.gated_slot_attention(
        q, k, v, write, log_keep, read_before_write=False, cu_seqlens=cu_seqlens
    )[0]


def _per_head(gates, heads):
    return gates if gates.dim() == 4 else gates[:, :, None].expand(-1, -1, heads, -1)


def plain_gated_attention(q, k, v, write, log_keep, cu_seqlens):
    """Builds every token's slots in a loop, as CDM does, though from projected keys and values."""
    batch, length = q.shape[:2]
    write, keep = (_per_head(x, k.shape[2]).mT[..., None] for x in (write, log_keep.exp()))
    written = write * torch.cat([k, v], -1)[:, :, None]  # [B, T, M, G, 2 D]
    written, keep, slots = written.unbind(1), keep.unbind(1), []
    for start, end in _spans(length, cu_seqlens):
        state = 0
        for t in range(start, end):
            state = keep[t] * state + written[t]
            slots.append(state)
    keys, values = torch.stack(slots, 1).flatten(0, 1).to(q.dtype).chunk(2, -1)
    return plain_attention(q.flatten(0, 1), keys, values).unflatten(0, (batch, length))


def fla_gated_attention():
    chunk_gsa = peer("fla.ops.gsa").chunk_gsa

    def prepare(q, k, v, write, log_keep, cu_seqlens):
        s, g = (_per_head(x, k.shape[2]).contiguous() for x in (write.to(k.dtype), log_keep))
        return q, k, v, s, g, cu_seqlens

    return Entry(lambda *x: chunk_gsa(*x[:5], cu_seqlens=x[5])[0], prepare)


WORKLOADS = [
    Op(
        "gated_slot_attention",
        make_gated_attention,
        Entry(gated_attention),
        {
            "plain": lambda: Entry(plain_gated_attention),
            COMPILED_FALLBACK: lambda: compiled_fallback(gated_attention),
            "FLA": fla_gated_attention,
        },
    ),
    Op(
        "gated_scan",
        make_scan,
        Entry(scan),
        {
            "original": original_scan,
            "plain": lambda: Entry(plain_scan),
            COMPILED_FALLBACK: lambda: compiled_fallback(scan),
            "FLA chunk_hgrn": lambda: fla_scan("chunk_hgrn", packs=False),
            "FLA fused_recurrent_hgrn": lambda: fla_scan("fused_recurrent_hgrn", packs=True),
            "accelerated-scan": accelerated_scan,
        },
    ),
    Op(
        "slot_attention",
        make_attention,
        Entry(slotfuse.slot_attention),
        {
            "plain": lambda: Entry(plain_attention),
            "torch.compile": lambda: compiled(Entry(fusible_attention)),
        },
    ),
    Op(
        "slot_gates",
        make_logits,
        Entry(slotfuse.slot_gates),
        baselines(Entry(plain_gates)),
    ),
]
