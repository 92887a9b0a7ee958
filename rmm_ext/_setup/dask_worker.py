"""What a worker of Dask-CUDA does in place of `setup()`. It leaves importing torch to the tasks."""

from types import ModuleType
from typing import Any

from rmm_ext._compat.importing import adapt
from rmm_ext._native._resource import DeferredResource, layers
from rmm_ext._setup import process_pools
from rmm_ext._setup.libraries import share_pool


def set_up(**options: Any) -> None:
    """A worker sees its own GPU as GPU 0."""
    if isinstance(waiting := layers(0)[-1], DeferredResource):
        waiting.build()  # so that the options of `rmm-ext run` are kept
    process_pools.apply(options, 0)
    share_pool(0)
    adapt("torch", "rmm_ext.allocators.torch", _swap_allocator)


def _swap_allocator(allocators: ModuleType) -> None:
    ours = allocators.rmm_torch_allocator
    if not ours._is_active():
        allocators._torch.cuda.memory.change_current_allocator(ours)
