"""Points CuPy and Numba at RMM, whenever they are imported. RAPIDS libraries use it already."""

from rmm_ext._compat import cupy_allocator, numba_manager


def share_pool(device: int | None = None) -> None:
    """Makes CuPy and Numba allocate from RMM's current resource. Imports neither.

    Both work on the thread's current CUDA context, so they follow the device that the caller has
    selected. If they have already used that `device`, they give back what they had cached on it.
    """
    if device is not None:
        cupy_allocator.release_cache()
    cupy_allocator.install()
    numba_manager.install(device)
