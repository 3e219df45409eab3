"""The buffers that an original computes in ``__init__``, and that no checkpoint holds."""

import torch
from torch import Tensor, nn

from slotfuse.patching.kind import Kind
from slotfuse.torch_internals import unsaved_buffers


def holds_table(table: Tensor, expected: Tensor) -> bool:
    """Whether `table` is `expected`, but for rounding or an earlier cast to half precision."""
    if table.is_meta or table.shape != expected.shape:
        return False
    table, expected = table.cpu().double(), expected.double()
    formats = (torch.float32, torch.float16, torch.bfloat16)
    steps = [torch.finfo(dtype).eps for dtype in formats if table.equal(table.to(dtype).double())]
    return torch.allclose(table, expected, rtol=max([1e-5, *steps]), atol=1e-4)


def hide_tables(module: nn.Module, kind: Kind) -> None:
    """Fill them, as plain attributes like ours, since loaders leave such buffers without values."""
    for name, fresh in kind.tables(module).items():
        if name in unsaved_buffers(module):
            delattr(module, name)
            setattr(module, name, fresh)


def restore_tables(module: nn.Module, kind: Kind, model: nn.Module) -> None:
    """Make them buffers again, with values, and where the model has been moved or cast to."""
    own_weight, any_weight = (next(owner.parameters(), None) for owner in (module, model))
    for name, fresh in kind.tables(module).items():
        table = getattr(module, name)
        maintained = name in getattr(kind.ours, "table_names", ()) and not table.is_meta
        table = table if maintained or holds_table(table, fresh) else fresh
        if own_weight is not None and table.is_floating_point():
            table = table.to(own_weight.dtype)
        table = table if any_weight is None else table.to(any_weight.device)
        if vars(module).pop(name, None) is None:
            setattr(module, name, table)
        else:
            module.register_buffer(name, table, persistent=False)
