"""Gives each of Dask-CUDA's workers the pool, with the sizes that its options ask for.

The plugin that sets up RMM is made where the cluster is started and pickled to each worker, so the
patch travels in it. Left alone, it would replace the pool, and give PyTorch RMM's own allocator,
which has no statistics. Tried on Dask-CUDA 26.10.
"""

import copy
import functools
import pkgutil
from collections.abc import Callable
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

from rmm_ext._compat.patching import wrap

_OPTIONS = {
    *("initial_pool_size", "maximum_pool_size", "managed_memory", "async_alloc"),
    *("logging", "log_directory", "external_lib_list"),
}


@functools.cache
def install(set_up_worker: str) -> None:
    """Each worker imports the function that is named, and calls it with the pool's options."""

    def construct(original: Callable[..., None], plugin: Any, *given: Any, **named: Any) -> None:
        original(plugin, *given, **named)
        if vars(plugin).keys() >= _OPTIONS:
            plugin.setup = functools.partial(_set_up, set_up_worker, copy.copy(plugin))

    def patch(plugins: ModuleType) -> None:
        if hasattr(plugins, "RMMSetup"):
            wrap(plugins.RMMSetup, "__init__", construct)

    register_post_import_hook(patch, "dask_cuda.plugins")


def _set_up(set_up_worker: str, plugin: Any, worker: Any = None) -> None:
    from dask_cuda.utils import get_rmm_log_file_name, parse_device_bytes

    rest = copy.copy(plugin)  # what is left for Dask-CUDA to do
    rest.external_lib_list = [name for name in plugin.external_lib_list or () if name != "torch"]
    options = {}
    if not plugin.managed_memory and not plugin.async_alloc:  # those name another resource
        rest.initial_pool_size = None
        for name in ("initial_pool_size", "maximum_pool_size"):
            if (size := parse_device_bytes(getattr(plugin, name))) is not None:
                options[name] = size
        if plugin.logging:
            log = get_rmm_log_file_name(worker, plugin.logging, plugin.log_directory)
            options |= {"logging": True, "log_file_name": log}
    pkgutil.resolve_name(set_up_worker)(**options)
    rest.setup(worker)
