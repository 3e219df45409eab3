"""How many launches one of PyTorch's operators takes on a GPU, and how many bytes it moves.

A launch is a kernel, a copy or a memset. An operator is one launch unless this file says otherwise.
The exceptions are a model of PyTorch's CUDA code, and were not profiled. Left out are the launches
that a library adds for some shapes, such as the second kernel of a product that cuBLAS splits.
"""

from math import ceil, prod

import torch

ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
NO_LAUNCH = {  # besides views
    *("_unsafe_view", "as_strided_", "detach_", "resize_", "set_", "squeeze_", "t_"),
    *("transpose_", "unsafe_split", "unsafe_split_with_sizes", "unsqueeze_", "is_same_size"),
    *("can_cast", "promote_types", "result_type"),
}
# They fill a new tensor, and then write a part of it.
FILL_FIRST = {
    *("constant_pad_nd", "diagonal_backward", "eye", "nll_loss_backward", "select_backward"),
    "slice_backward",
}
# They copy their first argument, and then change the copy in place.
COPY_FIRST = {
    *("diagonal_scatter", "index_add", "index_copy", "index_fill", "index_put", "masked_fill"),
    *("scatter", "scatter_add", "scatter_reduce", "select_scatter", "slice_scatter"),
}
# They take contiguous tensors, and copy any other.
CONTIGUOUS_ONLY = {
    *("_log_softmax", "_log_softmax_backward_data", "_softmax", "_softmax_backward_data"),
    "native_layer_norm",
}
PRODUCTS = {"addmm", "addmm_", "baddbmm", "baddbmm_", "bmm", "mm"}
# The number of these launches depends on the sizes. Each figure stands for a typical case.
SEVERAL = {
    "_linalg_eigh": 1,  # in truth a great many, inside cuSOLVER
    "_scaled_dot_product_efficient_attention_backward": 3,
    "_scaled_dot_product_flash_attention_backward": 3,
    "logsumexp": 9,
    "native_layer_norm_backward": 2,
    "nonzero": 4,
    "randperm": 5,
    "sort": 3,
}
SORTED_ACCUMULATION = 15  # a radix sort of the indices, and sums over the runs of equal ones
LONG_TOPK = 10  # the radix selection that several blocks share

_LONGEST_UNSORTED_EMBEDDING, _LONGEST_ONE_BLOCK_TOPK = 3072, 20_000
_TENSORS_PER_CAT, _TENSORS_PER_FOREACH, _ELEMENTS_PER_FOREACH = 128, 36, 320 * 65536
_GATHERS = {"embedding", "gather", "index", "index_select", "nll_loss_forward"}
_SCATTERS = {
    *("_index_put_impl_", "index_add_", "index_copy_", "index_put_", "scatter_", "scatter_add_"),
}
_OVERWRITES = {"bernoulli_", "copy_", "exponential_", "fill_", "normal_", "uniform_", "zero_"}


def tensors_in(value):
    """The tensors in nested tuples, lists and dicts."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def bytes_in(value):
    """The bytes of the tensors in `value`. A broadcast dimension counts once."""
    return sum(
        x.element_size() * prod(n for n, s in zip(x.shape, x.stride(), strict=True) if s or not n)
        for x in tensors_in(value)
    )


def cost(name, args, kwargs, result):
    """The launches and the bytes of the operator ``aten::<name>``."""
    outputs = tensors_in(result)
    if outputs and not any(x.numel() for x in outputs):
        return 0, 0
    copied = _copied_operands(name, args)
    moved = _bytes_moved(name, args, kwargs, outputs) + sum(2 * x.nbytes for x in copied)
    return _launches(name, args, kwargs) + len(copied), moved


def _launches(name, args, kwargs):
    if name.startswith(("_foreach_", "_fused_adam")):
        elements = sum(x.numel() for x in args[0])
        return ceil(max(len(args[0]) / _TENSORS_PER_FOREACH, elements / _ELEMENTS_PER_FOREACH))
    if name in ("cat", "stack"):
        mixed = len({x.dtype for x in args[0]}) > 1
        return len(args[0]) if mixed else ceil(len(args[0]) / _TENSORS_PER_CAT)
    if name in ("addmm", "baddbmm"):  # cuBLAS adds a bias vector itself; any other is copied in
        is_bias = name == "addmm" and args[0].dim() == 1
        return 1 if is_bias or kwargs.get("out") is args[0] or kwargs.get("beta") == 0 else 2
    if name == "embedding_dense_backward":
        return 1 + (1 if args[1].numel() <= _LONGEST_UNSORTED_EMBEDDING else SORTED_ACCUMULATION)
    if "index_put" in name and len(args) > 3 and args[3]:
        return SORTED_ACCUMULATION + (name in COPY_FIRST)
    if name == "topk":
        is_sorted = args[1] > 1 and (len(args) < 5 or args[4])
        return (LONG_TOPK if args[0].shape[-1] > _LONGEST_ONE_BLOCK_TOPK else 1) + is_sorted
    if name == "_scaled_dot_product_flash_attention_backward":
        return SEVERAL[name] + 2 * (args[1].shape[1] != args[2].shape[1])  # sums over each group
    return 2 if name in FILL_FIRST or name in COPY_FIRST else SEVERAL.get(name, 1)


def _copied_operands(name, args):
    if name in CONTIGUOUS_ONLY:
        return [x for x in tensors_in(args) if not x.is_contiguous()]
    if name in PRODUCTS:
        return [x for x in tensors_in(args)[-2:] if not _suits_cublas(x)]
    return []


def _suits_cublas(matrix):
    (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride()[-2:]
    row_major = (across == 1 or columns == 1) and (down >= columns or rows == 1)
    return row_major or ((down == 1 or rows == 1) and (across >= rows or columns == 1))


def _bytes_moved(name, args, kwargs, outputs):
    """Each input is read once and each output is written once, as far as the operator needs it."""
    if name.startswith("_fused_adam"):  # it reads four lists, and writes all but the gradients
        return 7 * bytes_in(args[0])
    if name.startswith("_foreach_") and not outputs:
        return bytes_in(args) + bytes_in(args[0])
    if name in _GATHERS:
        return bytes_in(args[1:]) + 2 * bytes_in(outputs)
    if name in _SCATTERS:
        return bytes_in(args[1:]) + bytes_in(tensors_in(args[1:])[-1:])
    if name in _OVERWRITES or name.endswith("_like") or name.startswith("new_"):
        return bytes_in(args[1:]) + bytes_in(outputs)
    if name == "nll_loss_backward":
        return bytes_in(outputs)
    inputs = [args, {key: value for key, value in kwargs.items() if key != "out"}]
    return bytes_in(inputs) + bytes_in(outputs)
