"""Has other libraries use the pool, whenever they are imported. This imports none of them."""

from rmm_ext._compat import cupy_allocator, numba_manager, rapids
from rmm_ext._compat.importing import patch_after_import
from rmm_ext._compat.rapids import dask_cuda


def share_pool(device: int | None = None) -> None:
    """Makes CuPy and Numba allocate from RMM's current resource, and others leave it in place.

    The first two work on the thread's current CUDA context, so they follow the device that the
    caller has selected. If they have already used that `device`, they give back their cache.
    """
    if device is not None:
        cupy_allocator.release_cache()
    cupy_allocator.install()
    numba_manager.install(device)
    rapids.install()
    dask_cuda.install("rmm_ext._setup.dask_worker:set_up")
    patch_after_import("torch_memory_saver", "rmm_ext._compat.memory_saver")
