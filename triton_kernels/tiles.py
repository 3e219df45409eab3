"""Masked loads and stores of two-dimensional tiles. Offsets are 64-bit."""

import triton
import triton.language as tl


@triton.jit
def load_tile(
    matrix: tl.tuple, rows: tl.tensor, n_rows: tl.tensor, cols: tl.tensor, n_cols: tl.tensor
) -> tl.tensor:
    """`matrix[rows, cols]` of a (pointer, row stride, column stride), and zero outside it."""
    inside = (rows < n_rows)[:, None] & (cols < n_cols)[None, :]
    return tl.load(_pointers(matrix, rows, cols), mask=inside, other=0)


@triton.jit
def store_tile(
    matrix: tl.tuple,
    rows: tl.tensor,
    n_rows: tl.tensor,
    cols: tl.tensor,
    n_cols: tl.tensor,
    tile: tl.tensor,
) -> None:
    """The counterpart of `load_tile`. It rounds to the dtype of `matrix`."""
    inside = (rows < n_rows)[:, None] & (cols < n_cols)[None, :]
    tl.store(_pointers(matrix, rows, cols), tile.to(matrix[0].dtype.element_ty), mask=inside)


@triton.jit
def _pointers(matrix: tl.tuple, rows: tl.tensor, cols: tl.tensor) -> tl.tensor:
    row_starts = matrix[0] + rows.to(tl.int64)[:, None] * matrix[1]
    return row_starts + cols.to(tl.int64)[None, :] * matrix[2]


@triton.jit
def head_matrix(
    view: tl.tuple, sample: tl.tensor, first_row: tl.tensor, head: tl.tensor
) -> tl.tuple:
    """`view[sample, first_row:, head, :]`, as `load_tile` takes it."""
    offset = tl.cast(sample, tl.int64) * view[1] + tl.cast(first_row, tl.int64) * view[2]
    return view[0] + offset + tl.cast(head, tl.int64) * view[3], view[2], view[4]
