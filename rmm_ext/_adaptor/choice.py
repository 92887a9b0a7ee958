"""Which allocator this process got: the adaptor, or the fallback. Importing this loads no torch."""

import dataclasses
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch._C import _cuda_CUDAAllocator


@dataclasses.dataclass(frozen=True)
class Choice:
    allocator: "_cuda_CUDAAllocator"
    is_adaptor: bool


made: Choice | None = None


def serves_torch() -> bool:
    """Whether torch allocates through it, and not only a MemPool."""
    if made is None:
        return False
    import torch

    return torch._C._cuda_getAllocator() is made.allocator
