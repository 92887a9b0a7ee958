"""Points Numba at RMM. Its own call does not reach a context that it has already met.

Tried on numba-cuda 0.30.
"""

import os
import sys
from types import ModuleType

from rmm_ext._compat.importing import adapt

_ADAPTOR = "rmm.allocators.numba"

# Arrays that Numba made earlier are only weak references into their manager.
_replaced_managers: list[object] = []


def install(device: int | None) -> None:
    if os.environ.get("NUMBA_CUDA_MEMORY_MANAGER", "default") in ("default", _ADAPTOR):
        adapt("numba.cuda", _ADAPTOR, lambda adaptor: _share(adaptor, device))


def _share(adaptor: ModuleType, device: int | None) -> None:
    cuda = sys.modules["numba.cuda"]
    cuda.set_memory_manager(adaptor.RMMNumbaManager)
    if device is None or not cuda.cudadrv.driver.driver.is_initialized:
        return
    context = cuda.gpus[device].primary_context
    if context is not None and not isinstance(context.memory_manager, adaptor.RMMNumbaManager):
        context.memory_manager.deallocations.clear()
        _replaced_managers.append(context.memory_manager)
        context.memory_manager = adaptor.RMMNumbaManager(context=context)
        context.memory_manager.initialize()
