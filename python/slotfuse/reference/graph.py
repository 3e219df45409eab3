"""References for `Graph`, and the tiling that keeps the graph references' memory bounded."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from slotfuse.backend import can_branch_on, can_read
from slotfuse.precision import as_dtype, wide_dtype, without_autocast
from slotfuse.reference.on_host import (
    NUMPY_DTYPES,
    ROUNDED_PRODUCTS,
    array_of,
    pack_flags,
    unpack_numbers,
)
from slotfuse.torch_internals import (
    always_recomputed,
    constant_under_compile,
    float32_matmul_precision,
    in_function_transform,
)

WORD_BITS = 32
_WORD_SHIFT = 5
DEGREE_EPS = 1e-8
NORM_EPS = 1e-8
_SAFE_TO_SQUARE = 2.0**12
_ALL = slice(None)

# Elements in a tile's largest temporary: about a cache's worth, or enough to keep a GPU busy.
_CPU_TILE = 2**19
_ACCELERATOR_TILE = 2**25


def word_count(nodes: int) -> int:
    """Words in one row of the bit matrix."""
    return (nodes + WORD_BITS - 1) // WORD_BITS


def widened(x: Tensor) -> Tensor:
    return as_dtype(x, wide_dtype(x))


def pack(edges: Tensor) -> Tensor:
    """Boolean ``[..., J]`` to int32 ``[..., W]``, lowest bit first."""
    nodes = edges.shape[-1]
    words = word_count(nodes)
    # Widened first: Inductor's C++ for padding a boolean tensor does not compile.
    padded = torch.nn.functional.pad(edges.int(), (0, words * WORD_BITS - nodes))
    shifts = torch.arange(WORD_BITS, dtype=torch.int32, device=edges.device)
    return (padded.unflatten(-1, (words, WORD_BITS)) << shifts).sum(-1, dtype=torch.int32)


def unpack(bits: Tensor, nodes: int, dtype: torch.dtype) -> Tensor:
    """int32 ``[..., W]`` to zeros and ones ``[..., J]``."""
    if can_read(bits):
        return unpack_numbers(array_of(bits), nodes, dtype).contiguous()
    shifts = torch.arange(WORD_BITS, dtype=torch.int32, device=bits.device)
    return ((bits[..., None] >> shifts).flatten(-2)[..., :nodes] & 1).to(dtype).contiguous()


def identity(nodes: int, device: torch.device) -> Tensor:
    """Boolean ``[J, J]``. Unlike `torch.eye`, it leaves J symbolic under tracing."""
    index = torch.arange(nodes, device=device)
    return index[:, None] == index


def from_dense(adjacency: Tensor) -> tuple[Tensor, Tensor]:
    index = torch.arange(adjacency.shape[1], device=adjacency.device)

    def tile(graphs: slice, rows: slice) -> Tensor:
        edges = (adjacency[graphs, rows] | adjacency.mT[graphs, rows]) & (
            index[rows, None] != index
        )
        return torch.cat([pack(edges), edges.sum(-1, keepdim=True, dtype=torch.int32)], -1)

    both = by_rows(tile, adjacency, adjacency.shape[1])
    return both[..., :-1].contiguous(), both[..., -1].contiguous()


def from_edges(graphs: Tensor, ends: Tensor, batch: int, nodes: int) -> tuple[Tensor, Tensor]:
    """Bits and degrees from each edge's graph ``[E]`` and its ``ends [2, E]`` within that graph."""
    pairs = (graphs * nodes + ends) * nodes + ends.flip(0)  # in both directions
    pairs = pairs[:, ends[0] != ends[1]].unique()
    rows, columns = pairs // nodes, pairs % nodes
    bits = ends.new_zeros((batch, nodes, word_count(nodes)), dtype=torch.int32)
    bits.view(-1).scatter_add_(0, rows * bits.shape[2] + columns // WORD_BITS, _bit_of(columns))
    return bits, rows.bincount(minlength=batch * nodes).int().view(batch, nodes)


@always_recomputed
def from_choices(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """Bits and degrees that join each node to its ``chosen [B, J, k]``, except to itself.

    The bits are added up, so each must come once: j gets the bit of i only if it did not choose i.
    """
    batch, nodes, _ = chosen.shape
    words = word_count(nodes)
    if can_read(chosen) and 0 < batch * nodes * words * WORD_BITS <= _CPU_TILE:
        return _from_few_choices(chosen.numpy(), words * WORD_BITS)
    own = torch.arange(nodes, device=chosen.device)[:, None]
    is_edge = (chosen != own).int()
    bits = is_edge.new_zeros((batch, nodes, words))
    bits.scatter_add_(2, chosen >> _WORD_SHIFT, _bit_of(chosen) * is_edge)

    flat, mirrors = bits.flatten(1), (chosen * words + (own >> _WORD_SHIFT)).flatten(1)
    is_mutual = flat.gather(1, mirrors).view(chosen.shape) >> (own.int() % WORD_BITS) & 1
    is_new = is_edge - is_mutual
    flat.scatter_add_(1, mirrors, (is_new * _bit_of(own)).flatten(1))
    degrees = is_edge.sum(-1, dtype=torch.int32)
    return bits, degrees.scatter_add_(1, chosen.flatten(1), is_new.flatten(1))


def _from_few_choices(chosen: np.ndarray, columns: int) -> tuple[Tensor, Tensor]:
    """Through a dense matrix, which takes fewer calls."""
    batch, nodes, _ = chosen.shape
    flags = np.zeros((batch, nodes, columns), np.uint8)
    flags.reshape(-1)[chosen + np.arange(0, flags.size, columns).reshape(batch, nodes, 1)] = 1
    flags[..., :nodes] |= flags[..., :nodes].swapaxes(1, 2)
    flags.reshape(batch, -1)[:, :: columns + 1] = 0
    return torch.from_numpy(pack_flags(flags)), torch.from_numpy(flags.sum(-1, np.int32))


def _bit_of(columns: Tensor) -> Tensor:
    return 1 << (columns.int() & WORD_BITS - 1)


def degree_scale(degrees: Tensor, dtype: torch.dtype) -> Tensor:
    """The diagonal of ``D^-1/2`` as ``[B, J, 1]``, in float32 or float64."""
    if can_read(degrees) and not degrees.is_floating_point():
        padded = np.add(array_of(degrees)[..., None], DEGREE_EPS, dtype=NUMPY_DTYPES[dtype])
        return torch.from_numpy(np.reciprocal(np.sqrt(padded)))
    # The gradient of `rsqrt` would cube the result, and underflow.
    return (as_dtype(degrees, dtype) + DEGREE_EPS).sqrt().reciprocal()[..., None]


def unit_rows(x: Tensor, eps: float = NORM_EPS) -> Tensor:
    """``x / max(|x|, eps)``. Large rows are scaled down first, or their squares would overflow."""
    if x.shape[-1] == 0:
        return x
    if can_branch_on(x) and x.numel():
        lengths = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        least, most = (lengths.detach() if lengths.requires_grad else lengths).aminmax()
        if most.item() <= _SAFE_TO_SQUARE:
            return x / (lengths if least.item() > eps else lengths.clamp_min(eps))
    peak = x.detach().abs().amax(-1, keepdim=True)
    x = x / peak.where(peak > _SAFE_TO_SQUARE, 1)
    return torch.nn.functional.normalize(x, dim=-1, eps=eps)


def exact_matmul(a: Tensor, b: Tensor) -> Tensor:
    """``a @ b`` at the full precision of their dtype, whatever autocast and the TF32 flags say.

    The flags are shared by all threads, so they are not switched off but avoided, through float64.
    """
    with without_autocast(a):
        if a.dtype == torch.float32 and _rounds_float32_products(a.device.type):
            return (a.double() @ b.double()).float()
        return a @ b


def add_exact_matmul_(total: Tensor, a: Tensor, b: Tensor, alpha: float) -> Tensor:
    """``total + alpha * exact_matmul(a, b)`` for batches of matrices. It may overwrite `total`."""
    if in_function_transform() or _rounds_float32_products(a.device.type):
        return total.add(exact_matmul(a, b), alpha=alpha)
    return total.baddbmm_(a, b, alpha=alpha)  # autocast leaves a product in place alone


@constant_under_compile
def _rounds_float32_products(device_type: str) -> bool:
    library = {"cuda": "cuda", "cpu": "mkldnn"}.get(device_type)
    return library is not None and float32_matmul_precision(library) in ROUNDED_PRODUCTS


def part(x: Tensor, graphs: slice, rows: slice = _ALL) -> Tensor:
    """``x[graphs, rows]`` for a tile. If there is only one, this saves the call."""
    return x if graphs.stop is None and rows.stop is None else x[graphs, rows]


def by_graphs(compute: Callable[[slice], Tensor], like: Tensor, cost: int) -> Tensor:
    """Concatenate ``compute(graphs)`` over the batch of `like`, at `cost` elements a graph."""
    return _in_steps(compute, like, 0, cost)


def by_rows(compute: Callable[[slice, slice], Tensor], like: Tensor, cost: int) -> Tensor:
    """Assemble ``compute(graphs, rows)`` over ``like [B, J, ...]``, at `cost` elements a row."""
    batch, nodes = like.shape[:2]
    if torch.compiler.is_compiling() or like.is_meta or batch * nodes * cost <= _CPU_TILE:
        return compute(_ALL, _ALL)

    def whole_graphs(graphs: slice) -> Tensor:
        return _in_steps(lambda rows: compute(graphs, rows), like, 1, cost)

    return by_graphs(whole_graphs, like, nodes * cost)


@always_recomputed
def _in_steps(compute: Callable[[slice], Tensor], like: Tensor, dim: int, cost: int) -> Tensor:
    # A loop would fix the sizes of a compiled graph.
    if torch.compiler.is_compiling() or like.is_meta:
        return compute(_ALL)
    step = max(1, (_CPU_TILE if like.is_cpu else _ACCELERATOR_TILE) // max(1, cost))
    if like.shape[dim] <= step:
        return compute(_ALL)
    # Small parts that were kept between the large temporaries would fragment the heap, until it
    # held as much as the untiled computation.
    first = compute(slice(step))
    whole = first.new_empty((*first.shape[:dim], like.shape[dim], *first.shape[dim + 1 :]))
    for start in range(0, like.shape[dim], step):
        piece = compute(slice(start, start + step)) if start else first
        whole.narrow(dim, start, piece.shape[dim]).copy_(piece)
    return whole
