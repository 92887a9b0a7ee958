"""Lets cudf.pandas have its managed memory, with which data can be larger than the GPU.

It sets that up only over RMM's default resource. PyTorch stays on the pool, since managed memory
can be neither paused nor sent to another process. Tried on cuDF 26.10.
"""

import os
import sys
from collections.abc import Callable
from types import ModuleType

from rmm_ext._compat.patching import wrap
from rmm_ext._native import _cuda
from rmm_ext._native._resource import (
    SplitResource,
    draws_on_ours,
    resource_of,
    set_resource,
    upstreams,
)

# isort: split
# After our extension modules, whose import explains a missing or mismatched RMM.
from rmm import mr


def patch(module: ModuleType) -> None:
    wrap(module, "install", _install)


def _install(original: Callable[[], None]) -> None:
    sets_no_resource = {"RAPIDS_NO_INITIALIZE", "CUDF_NO_INITIALIZE"} & os.environ.keys()
    if sets_no_resource or "managed" not in os.environ.get("CUDF_PANDAS_RMM_MODE", "managed"):
        return original()
    device = _cuda.current_device() or 0
    ours = resource_of(device)
    if not draws_on_ours(ours) or _managed_part(ours):
        return original()
    set_resource(device, mr.CudaMemoryResource())
    try:
        original()
    finally:
        set_resource(device, beside_managed_memory(device, ours))


def beside_managed_memory(device: int, new: mr.DeviceMemoryResource) -> mr.DeviceMemoryResource:
    """What to install in place of `new`, so that cudf.pandas keeps the managed memory it has."""
    is_on = getattr(sys.modules.get("cudf.pandas"), "LOADED", False)
    managed = _managed_part(resource_of(device)) if is_on else None
    return SplitResource(device, new, managed) if managed else new


def _managed_part(resource: mr.DeviceMemoryResource) -> mr.DeviceMemoryResource | None:
    for layer in upstreams(resource):
        if isinstance(layer, SplitResource) and (managed := _managed_part(layer.others)):
            return managed
    return resource if isinstance(upstreams(resource)[-1], mr.ManagedMemoryResource) else None
