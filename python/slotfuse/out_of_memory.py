"""Recognising that memory ran out, which PyTorch reports in several ways."""

import re

import torch

# Only the GPU's caching allocator has an error class. These come as plain RuntimeErrors.
_MESSAGES = re.compile(
    "DefaultCPUAllocator|bad_alloc|out of memory|_ALLOC_FAILED|size calculation overflowed"
)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and _MESSAGES.search(str(error)) is not None
    )
