"""Dropout inside another kernel. The backward pass makes the mask again from the same seed."""

import triton
import triton.language as tl
from torch import Tensor

Dropout = tuple[Tensor, int]
"""A seed on the device, and for how many of 2^30 equally likely draws an element is kept."""


def dropout_of(seed: Tensor | None, rate: float) -> Dropout | None:
    return None if seed is None else (seed, round((1 - rate) * 2**30))


@triton.jit
def dropped(
    tile: tl.tensor, dropout: tl.tuple | None, rows: tl.tensor, cols: tl.tensor
) -> tl.tensor:
    """`tile` with some elements zeroed, and the rest scaled to make up for them.

    An element's fate depends on its row, its column and the seed, and not on the tiling.
    """
    if dropout is not None:
        rows, cols = tl.broadcast(rows.to(tl.int64)[:, None], cols.to(tl.uint32)[None, :])
        # One draw serves four neighbouring columns, and the compiler makes it once for them.
        low, high = rows.to(tl.uint32), (rows >> 32).to(tl.uint32)
        a, b, c, d = tl.philox(tl.load(dropout[0]), cols >> 2, low, high, tl.zeros_like(low))
        odd = (cols & 1) != 0
        draw = tl.where((cols & 2) != 0, tl.where(odd, d, c), tl.where(odd, b, a))
        kept = tl.cast(dropout[1], tl.int32)
        scale = 2.0**30 / tl.maximum(kept, 1).to(tile.dtype)
        tile *= tl.where((draw >> 2).to(tl.int32) < kept, scale, 0)
    return tile
