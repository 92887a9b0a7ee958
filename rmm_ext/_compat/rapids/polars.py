"""Has Polars' GPU engine draw on the pool, unless the program names a resource for it.

Otherwise the engine makes one of its own, which knows nothing of our cap. Its streaming executor
also installs an adaptor that hides what it wraps, so PyTorch is led past that, to the pool.
Tried on cudf-polars 26.10.
"""

import inspect
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from rmm_ext._compat.patching import wrap
from rmm_ext._native import _cuda
from rmm_ext._native._resource import SplitResource, draws_on_ours, resource_of

# isort: split
# After our extension modules, whose import explains a missing or mismatched RMM.
from rmm import mr

_engine_is_on_ours = False  # the streaming engine that was made last


def patch(package: ModuleType) -> None:
    wrap(sys.modules.get("cudf_polars.callback"), "set_memory_resource", _for_a_query)
    config = getattr(sys.modules.get("cudf_polars.utils.config"), "MemoryResourceConfig", None)
    if hasattr(config, "default") and hasattr(config, "create_memory_resource"):
        wrap(config, "default", lambda original: _default(original, config))
        wrap(config, "create_memory_resource", _create)
        wrap(mr, "set_current_device_resource", _set_current)


def current_resource() -> mr.DeviceMemoryResource:
    return resource_of(_cuda.current_device() or 0)


def _for_a_query(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    call = inspect.signature(original).bind(*arguments, **keywords)
    given = call.arguments
    is_left_open = given.get("mr", ...) is None and given.get("memory_resource_config") is None
    wants_managed = os.environ.get("POLARS_GPU_ENABLE_CUDA_MANAGED_MEMORY", "0") != "0"
    if is_left_open and not wants_managed and draws_on_ours(current_resource()):
        given["mr"] = current_resource()
    return original(*call.args, **call.kwargs)


def _default(original: Callable[[], Any], config: Any) -> Any:
    if not draws_on_ours(current_resource()):
        return original()
    return config(qualname=f"{__name__}.current_resource", options={})


def _create(original: Callable[[Any], mr.DeviceMemoryResource], config: Any) -> Any:
    global _engine_is_on_ours
    resource = original(config)
    _engine_is_on_ours = resource is current_resource() and draws_on_ours(resource)
    return resource


def _set_current(original: Callable[..., None], mr: mr.DeviceMemoryResource) -> None:
    if _engine_is_on_ours and type(mr).__module__.startswith("rapidsmpf."):
        pool = current_resource()
        if isinstance(pool, SplitResource):
            pool = pool.upstream_mr
        mr = SplitResource(_cuda.current_device() or 0, pool, mr)
    original(mr)
