"""Points CuPy at RMM, since CuPy otherwise keeps a pool of its own.

Tried on CuPy 14.2.
"""

import contextlib
import sys
from types import ModuleType

from rmm_ext._compat.importing import adapt


def install() -> None:
    adapt("cupy", "rmm.allocators.cupy", _share)


def _share(adaptor: ModuleType) -> None:
    if cupy := sys.modules.get("cupy"):  # the adaptor can be imported where CuPy is not installed
        cupy.cuda.set_allocator(adaptor.rmm_cupy_allocator)


def release_cache() -> None:
    if (cupy := sys.modules.get("cupy")) is not None:
        # A CuPy that is half imported, or whose CUDA runtime cannot start, has cached nothing.
        with contextlib.suppress(AttributeError, RuntimeError):
            cupy.get_default_memory_pool().free_all_blocks()
