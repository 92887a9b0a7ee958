"""torch's own plug-in allocator over the hooks, for when the adaptor cannot be had."""

import contextlib
from typing import Any

import torch

from rmm_ext._adaptor import core
from rmm_ext._base.errors import CudaError

UNAVAILABLE = (
    "snapshots, memory profiling, cudnn.benchmark, "
    'torch.compile(mode="reduce-overhead"), MemPool, and sending CUDA tensors to other processes'
)

# Without these, torch silently ignores recorded streams, graph pools, limits and empty_cache().
_SETTERS = {
    "set_record_stream_fn": "rmm_ext_plain_record_stream",
    "set_reset_fn": "rmm_ext_empty_cache",
    "set_memory_fraction_fn": "rmm_ext_plain_memory_fraction",
    "set_begin_allocate_to_pool": "rmm_ext_plain_begin_pool",
    "set_end_allocate_to_pool_fn": "rmm_ext_end_route",
    "set_release_pool": "rmm_ext_release_pool",
}


def plain_allocator(allocate: int) -> "torch._C._cuda_CUDAAllocator":
    from rmm_ext._native import _cuda

    allocator: Any = torch._C._cuda_customAllocator(allocate, core.address("deallocate"))
    for setter, function in _SETTERS.items():
        getattr(allocator, setter)(core.address(function))
    # torch tells a plain allocator nothing of peer access, and copies as if from cudaMalloc.
    with contextlib.suppress(CudaError):  # the first allocation says what is missing
        for device in range(_cuda.device_count()):
            core.symbols().rmm_ext_expect_plain_copies(device)
    return allocator  # type: ignore[no-any-return]
